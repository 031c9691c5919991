"""Which runs repeat one experiment, and which were validated on the same images.

Runs form a group if they differ only in their seed. So they have the same other settings, the same images
and as many ranks, and either all have finished or all have come equally far. A seed counts once in a group:
a second run with it tells nothing new about the spread, or was made with other code, so it starts another.

A checkpoint identifies its run's images. Where a folder has only the logs and config.yaml, the settings that
choose the images are compared instead. Of a log alone, nothing is known, and it forms a group of its own.
"""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dali_imagenet.checkpoint.ranking import Ranking
from dali_imagenet.config.options import DATA, OPTIONS
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.run_dir.logs import History, read_history
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import BEST, CONFIG, FINAL, LATEST

Item = TypeVar("Item")

OWN_SETTINGS = ("seed", "checkpoint")  # the runs of a group may differ in these


class Run:
    """`name` is a run's folder or one of its logs, as it was typed."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name, self.history = name, read_history(path)
        self.folder = path if path.is_dir() else path.parent
        self.settings = _read_settings(self.folder / CONFIG)
        ranking = Ranking.of(self.settings)
        self.best, self.last = ranking.best(self.history), ranking.last(self.history)

    @property
    def ranks(self) -> int | None:
        return self.history[-1].get("world_size")

    @cached_property
    def unfinished_at(self) -> int | None:
        """The number of its epochs, if it has more to do."""
        epochs, settings = self.history[-1]["epoch"], self.settings
        if not settings or epochs >= settings["epochs"]:
            return None
        stalled_for = Ranking.of(settings).validations_without_gain(self.history, settings["freeze_epochs"])
        if settings["early_stopping"] and stalled_for >= settings["early_stopping"]:
            return None
        # A hook may have stopped it. The final weights may also be from before the run was extended.
        final = _peek(self.folder / f"{FINAL}.pth")
        return None if final.get("settings", {}).get("epochs") == settings["epochs"] else epochs

    @cached_property
    def splits(self) -> Mapping[str, Any]:
        """What its checkpoint keeps of the "training" and "validation" data."""
        for name in (LATEST, BEST) if self.settings else ():
            if content := _peek(self.folder / name):
                return content.get("data") or {}
        return {}

    @property
    def val_samples(self) -> int | None:
        count = self.last.figure("samples") if self.last else None
        return round(count) if isinstance(count, int | float) else None


@dataclass(frozen=True)
class Group:
    name: str
    runs: Sequence[Run]

    @property
    def histories(self) -> list[History]:
        return [run.history for run in self.runs]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """In the order of their first runs."""
    groups = []
    for alike in _partition(runs, _differ_only_in_seed):
        repeats: dict[int, list[Run]] = {}
        seen: Counter[object] = Counter()
        for run in alike:
            seed = run.settings.get("seed")
            repeats.setdefault(seen[seed], []).append(run)
            seen[seed] += 1
        groups += [Group(_name(members, runs), members) for members in repeats.values()]
    return sorted(groups, key=lambda group: runs.index(group.runs[0]))


def by_validation_set(groups: Sequence[Group]) -> list[list[Group]]:
    """Groups whose scores can be compared. Those of which nothing is known are put together, too."""

    def belong_together(first: Group, second: Group) -> bool:
        one, other = first.runs[0], second.runs[0]
        return have_same_data(one, other, "validation") or not (one.settings or other.settings)

    return _partition(groups, belong_together)


def have_same_data(first: Run, second: Run, split: str) -> bool:
    """`split` is "training" or "validation"."""
    if not (first.settings and second.settings):
        return False
    if split in first.splits and split in second.splits:
        from dali_imagenet.pipelines.splits.identity import are_same_images  # slow to import

        one, other = first.splits[split], second.splits[split]
        return are_same_images(one, other) if "images" in one and "images" in other else one == other
    counts = [run.val_samples for run in (first, second)]
    return _data_settings(first) == _data_settings(second) and (None in counts or counts[0] == counts[1])


def _differ_only_in_seed(first: Run, second: Run) -> bool:
    names = first.settings.keys() - OWN_SETTINGS
    return (
        all(first.settings[name] == second.settings.get(name) for name in names)
        and (first.ranks, first.unfinished_at) == (second.ranks, second.unfinished_at)
        and (first.best is None) == (second.best is None)
        and all(have_same_data(first, second, split) for split in ("training", "validation"))
    )


def _data_settings(run: Run) -> list[Any]:
    names = [name for name, option in OPTIONS.items() if option.group == DATA]
    return [run.settings[name] for name in (*names, "synthetic") if name not in ("index_cache", "stage_to")]


def _partition(items: Sequence[Item], match: Callable[[Item, Item], bool]) -> list[list[Item]]:
    parts: list[list[Item]] = []
    for item in items:
        for part in parts:
            if all(match(member, item) for member in part):
                part.append(item)
                break
        else:
            parts.append([item])
    return parts


def _name(members: Sequence[Run], runs: Sequence[Run]) -> str:
    """A pattern such as runs/mixup-*, if it fits no other run."""
    names = [run.name for run in members]
    if len(names) == 1:
        return names[0]
    start = _common_start(names)
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    fitting = [run for run in runs if run.name.startswith(start) and run.name.endswith(end)]
    if (start or end) and len(fitting) == len(members):
        return f"{start}*{end}"
    return f"{names[0]} and {len(names) - 1} more"


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (by character, and not by folder)


def _read_settings(path: Path) -> dict[str, Any]:
    """Every setting. Empty if the file is missing, another program's, or private because it has a token."""
    with suppress(UserError):
        stored = read_config(path)
        if stored.get("val_split"):  # before there was --split-seed, --seed chose the held-out images
            stored.setdefault("split_seed", stored.get("seed", 0))
        return {name: stored.get(name, option.default) for name, option in OPTIONS.items()}
    return {}


def _peek(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        return {}
    from dali_imagenet.run_dir.discovery import peek  # it imports torch

    checkpoint = peek(path)
    return checkpoint.content if checkpoint else {}
