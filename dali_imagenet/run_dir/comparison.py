"""Groups of runs side by side: their scores, the settings that differ, and whether a gain is real.

A group's score is the mean over its seeds, and its spread is their standard deviation. Each group is compared
with the first one that was validated on the same images. The difference of the means gets Welch's 95%
interval, which lets the two spreads differ. It covers the chance in training, on this validation set.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dali_imagenet.config.options import OPTIONS
from dali_imagenet.config.secrets import without_secrets
from dali_imagenet.run_dir.groups import OWN_SETTINGS, Group, Run, have_same_data

CONFIDENCE = 0.95
WEIGHTS = ("best", "last")  # of a run, as `Run` names them


class Spread(NamedTuple):
    """A figure over the seeds of a group."""

    mean: float
    std: float | None  # None for one seed
    seeds: int


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None if either group has one seed

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def spread(values: Sequence[Any]) -> Spread | None:
    """None unless every run has the figure. A mean of the others would flatter the group."""
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        return None
    std = float(statistics.stdev(values)) if len(values) > 1 else None
    return Spread(float(statistics.mean(values)), std, len(values))


def difference(own: Spread, baseline: Spread) -> Difference:
    from scipy.special import stdtrit

    mean = own.mean - baseline.mean
    if own.std is None or baseline.std is None:
        return Difference(mean, None)
    first, second = own.std**2 / own.seeds, baseline.std**2 / baseline.seeds
    if first + second == 0:
        return Difference(mean, (mean, mean))
    freedom = (first + second) ** 2 / (first**2 / (own.seeds - 1) + second**2 / (baseline.seeds - 1))
    margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(first + second)
    return Difference(mean, (mean - margin, mean + margin))


@dataclass(frozen=True)
class Comparison:
    """Groups that were validated on the same images, or of which that is not known."""

    groups: Sequence[Group]

    @property
    def is_comparable(self) -> bool:
        return bool(self.groups[0].runs[0].settings)

    @property
    def metric(self) -> str:
        """What the groups are compared by: the metric that chose the first one's best epochs."""
        best = next((run.best for group in self.groups for run in group.runs if run.best), None)
        if best is None:
            return "top1"
        # Perplexity ranks the epochs as the loss does.
        return "perplexity" if best.metric == "loss" and best.figure("perplexity") else best.metric

    def score(self, group: Group, weights: str, metric: str | None = None) -> Spread | None:
        """`weights` is one of WEIGHTS."""
        epochs = [getattr(run, weights) for run in group.runs]
        return spread([epoch and epoch.figure(metric or self.metric) for epoch in epochs])

    def difference(self, group: Group, weights: str) -> Difference | None:
        """From the first group. None for that itself."""
        own, baseline = self.score(group, weights), self.score(self.groups[0], weights)
        if group is self.groups[0] or not (own and baseline and self.is_comparable):
            return None
        return difference(own, baseline)

    def differing_settings(self) -> dict[str, list[Any]]:
        """Each group's value, by the setting's name."""
        if not self.is_comparable:
            return {}
        firsts = [group.runs[0] for group in self.groups]
        return {
            name: [without_secrets(name, run.settings[name]) for run in firsts]
            for name in OPTIONS
            if name not in OWN_SETTINGS and len({run.settings[name] for run in firsts}) > 1
        }

    def other_differences(self) -> dict[str, list[Any]]:
        """What else keeps runs out of one group."""
        firsts = [group.runs[0] for group in self.groups]
        found: dict[str, list[Any]] = {}
        if len({run.ranks for run in firsts} - {None}) > 1:
            found["ranks"] = [run.ranks or "unknown" for run in firsts]
        if self.is_comparable and len(firsts) > 1:
            are_same = [have_same_data(firsts[0], run, "training") for run in firsts]
            if not all(are_same):
                found["training data"] = ["the first's" if is_same else "other" for is_same in are_same]
        return found


def training_seconds(run: Run) -> float | None:
    """Without validation and saving. A legacy log has no times."""
    if not all(record.get("train_samples") and record.get("images_per_s") for record in run.history):
        return None
    return sum(record["train_samples"] / record["images_per_s"] for record in run.history)
