"""Making a run's folder stand at the checkpoint that it goes on from. Other results move to a subfolder."""

import filecmp
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.discovery import peek
from dali_imagenet.checkpoint.saver import State, best_record, keep_snapshot, replace_latest
from dali_imagenet.distributed.world import World
from dali_imagenet.run_dir.logs import log_contents
from dali_imagenet.run_dir.paths import snapshot_name, snapshots
from dali_imagenet.utils.checkpoint import Checkpoint, dump, is_intact
from dali_imagenet.utils.files import explain_os_errors, remove_partial_files, write_atomic
from dali_imagenet.utils.run_files import (
    BAD_FILES,
    BEST,
    CONFIG,
    CONFUSIONS,
    CURVES,
    EARLIER_RUN,
    EVALUATION,
    FINAL,
    FINAL_EMA,
    LATEST,
    OPEN_SET_METRICS,
    OPEN_SET_MODEL,
    OPEN_SET_PLOT,
    PER_CLASS,
    PREVIOUS,
    TENSORBOARD,
)

log = logging.getLogger(__name__)

_FINAL_FILES = [stem + ending for stem in (FINAL, FINAL_EMA) for ending in (".pth", ".json")]
_EVALUATIONS = (EVALUATION, PER_CLASS, CONFUSIONS, OPEN_SET_METRICS, OPEN_SET_PLOT, OPEN_SET_MODEL)
_ALONGSIDE = (CONFIG, *_EVALUATIONS, BAD_FILES, CURVES, TENSORBOARD, *_FINAL_FILES)


def prepare_folder(
    folder: Path, resumed: Checkpoint | None, start: State, keep: int, world: World, is_writer: bool
) -> None:
    """For every rank. `start` is where training takes up: its `history`, `step`, `progress` and so on."""
    with explain_os_errors(f"prepare the run's folder {folder}"):
        best = _best_for_those_without(folder, resumed, start, world, is_writer) if resumed else None
        if not is_writer:
            return
        remove_partial_files(folder)
        logs = log_contents(start)
        verify = cache(is_intact)  # it reads the whole file, and LATEST is usually the resumed file too
        strangers = _strangers(folder, resumed, start, logs, verify)
        if resumed is None:
            _move_aside(folder, strangers)
        else:
            _put_in_place(folder, resumed, strangers, verify)
            if best is not None:
                write_atomic(folder / BEST, best)
            is_epochs_end = _leads_to(resumed, start) and resumed.content["progress"] is None
            if is_epochs_end and not (folder / snapshot_name(resumed.content["epoch"])).exists():
                keep_snapshot(folder, resumed.content["epoch"], keep)  # a kill came first
    for name, text in logs.items():
        write_atomic(folder / name, text)


def _strangers(
    folder: Path,
    resumed: Checkpoint | None,
    start: State,
    logs: Mapping[str, str],
    verify: Callable[[Path], bool],
) -> list[Path]:
    """The files that do not lead up to `start`. A killed run's logs may lag behind its checkpoint."""
    latest = folder / LATEST
    saved = [latest, folder / PREVIOUS, folder / BEST, *(path for _, path in snapshots(folder))]
    found = [path for path in saved if path.exists() and not (resumed and _leads_to(peek(path), start))]
    if resumed and start["earlier"]:  # the run began with an older script, whose files these may still be
        found = [path for path in found if path.name not in (BEST, PREVIOUS) or not _holds(path, None)]
    if latest.exists() and latest not in found and not verify(latest.resolve()):
        found.append(latest)
    for name, text in logs.items():
        if (folder / name).exists() and not text.encode().startswith((folder / name).read_bytes()):
            found.append(folder / name)
    if resumed is None and (found or (folder / EVALUATION).exists()):
        return list({*found, *(folder / name for name in (*logs, *_ALONGSIDE) if (folder / name).exists())})
    return [*found, *(folder / name for name in _ALONGSIDE if found and (folder / name).exists())]


def _leads_to(checkpoint: Checkpoint | None, start: State) -> bool:
    if checkpoint is None or not checkpoint.is_ours:
        return False
    content, epochs = checkpoint.content, len(checkpoint.content["history"])
    is_same_run = content["run"] == start["run"] or (content["run"] is None and epochs > 0)
    is_earlier = content["step"] <= start["step"] and content["epoch"] <= start["epoch"]
    return is_same_run and is_earlier and _same(content["history"], start["history"][:epochs])


def _same(first: object, second: object) -> bool:
    return repr(first) == repr(second)  # by repr, since a NaN equals nothing


def _put_in_place(
    folder: Path, resumed: Checkpoint, strangers: Sequence[Path], verify: Callable[[Path], bool]
) -> None:
    origin, latest = Path(resumed.origin), folder / LATEST
    # Another node may have read the checkpoint, so this node's file can be missing or different.
    is_here = _is_copy(peek(origin), resumed) and verify(origin.resolve())

    def write(scratch: Path) -> None:
        # The copy is made before anything moves, since its source may be among the files that do.
        shutil.copyfile(origin, scratch) if is_here else dump(resumed.content, scratch)
        _move_aside(folder, strangers)

    if latest not in strangers and is_here and _has_same_bytes(origin, latest):
        _move_aside(folder, strangers)
    else:
        replace_latest(folder, write)


def _has_same_bytes(origin: Path, other: Path) -> bool:
    return other.exists() and (origin.samefile(other) or filecmp.cmp(origin, other, shallow=False))


def _is_copy(glance: Checkpoint | None, resumed: Checkpoint) -> bool:
    keys = ("saved_at", "epoch", "step", "history")
    return glance is not None and all(
        _same(glance.content.get(key), resumed.content.get(key)) for key in keys
    )


def _holds(path: Path, record: Mapping[str, Any] | None) -> bool:
    """Whether it is the best epoch's file. Without a record, that is an older script's."""
    if (glance := peek(path)) is None or not glance.is_ours:
        return glance is not None and record is None
    return _same(glance.content["history"][-1:], [record]) and glance.content["progress"] is None


def _best_for_those_without(
    folder: Path, resumed: Checkpoint, start: State, world: World, is_writer: bool
) -> bytes | None:
    """The best epoch's file, from whichever node still has it."""
    record = best_record(start)
    if record is None and not start["earlier"]:
        return None
    places = [folder / BEST, Path(resumed.origin).with_name(BEST), Path(resumed.origin)][: 3 if record else 2]
    own = next((path for path in places if _holds(path, record)), None) if is_writer else None
    lacks = is_writer and own != folder / BEST
    having, lacking = zip(*world.gather((own is not None, lacks)), strict=True)
    if not any(having) or not any(lacking):
        return None
    content = world.from_rank(having.index(True), lambda: own.read_bytes() if own else None)
    return content if lacks else None


def _move_aside(folder: Path, paths: Sequence[Path]) -> None:
    if not paths:
        return
    earlier = next(
        path for number in count(1) if not (path := folder / EARLIER_RUN.format(number=number)).exists()
    )
    earlier.mkdir()
    for path in paths:
        path.rename(earlier / path.name)
    log.info("Moved the earlier run's files to %s.", earlier)
