"""Which epoch of a run is its best, and whether its plain or its EMA weights are.

The history decides, so there is no state to save. Of equal scores, the first epoch's wins, and the plain
weights. A record's `best_since` is the number of epochs that had other validation images. Those are left out,
as are the epochs that --val-every did not validate.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

BEST_SINCE = "best_since"

Record = Mapping[str, Any]

_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(^|_)(wer|cer|mse|rmse|mae|ece|nll)($|_)")


def is_scored(record: Record) -> bool:
    """Whether the epoch was validated. Every task has a loss."""
    return "val_loss" in record


def metric_name(name: str) -> str:
    """--best-metric takes top1 and val_top1 alike."""
    return name.removeprefix("val_")


class Best(NamedTuple):
    record: Record
    metric: str
    is_ema: bool

    def figure(self, name: str) -> Any:
        """A validation metric of these weights, such as "top1". None if the record lacks it."""
        return self.record.get(f"{'ema' if self.is_ema else 'val'}_{name}")

    def figures(self) -> dict[str, Any]:
        """All of them, by name."""
        names = [metric_name(key) for key in self.record if key.startswith("val_")]
        return {name: self.figure(name) for name in names}


@dataclass(frozen=True)
class Ranking:
    metrics: tuple[str, ...]  # the first that a run reports is taken

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """`settings` are a run's, by name."""
        if metric := settings.get("best_metric"):
            return cls((metric_name(metric), "loss"))
        balanced = () if settings.get("class_balance", "none") == "none" else ("balanced_top1",)
        return cls((*balanced, "top1", "map", "wer", "loss"))

    def best(self, history: Sequence[Record]) -> Best | None:
        """None until an epoch has been validated on the run's present images."""
        last = self.last(history)
        if last is None:
            return None
        candidates = (
            Best(record, last.metric, is_ema) for record in _competing(history) for is_ema in (False, True)
        )
        return max(candidates, key=_score)

    def last(self, history: Sequence[Record]) -> Best | None:
        """The plain weights of the last epoch that was validated."""
        records = _competing(history)
        if not records:
            return None
        metric = next((name for name in self.metrics if f"val_{name}" in records[-1]), "loss")
        return Best(records[-1], metric, is_ema=False)

    def validations_without_gain(self, history: Sequence[Record], frozen_epochs: int = 0) -> int:
        """How many have followed the best one, not counting those of the first `frozen_epochs` epochs."""
        best = self.best(history)
        if best is None:
            return 0
        since = max(best.record["epoch"], frozen_epochs)
        return sum(record["epoch"] > since for record in _competing(history))


def _competing(history: Sequence[Record]) -> list[Record]:
    if not history:
        return []
    since = history[-1].get(BEST_SINCE, 0)
    records = [record for record in history if record["epoch"] > since] or [history[-1]]
    return list(filter(is_scored, records))


def _score(best: Best) -> float:
    value = best.figure(best.metric)
    if not isinstance(value, int | float) or math.isnan(value):
        return -math.inf
    return -value if _LOWER_IS_BETTER.search(best.metric) else value
