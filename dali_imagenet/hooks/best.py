"""Hooks that go by a run's best epoch: what marks the records that compete for it, and early stopping."""

import logging
from typing import Any

from dali_imagenet.checkpoint.ranking import BEST_SINCE, Ranking
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.run_dir.logs import History
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)


class BestSince(Hook):
    """After the validation set has changed, each record says so, for all that read the history."""

    def __init__(self, epochs: int) -> None:
        self._epochs = epochs

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        record[BEST_SINCE] = self._epochs


class KnownMetric(Hook):
    """A task's metrics show only once it has run. It goes after the hook that saves."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        last, wanted = self._ranking.last([record]), self._ranking.metrics[0]
        if last and wanted not in last.figures():
            raise unknown_metric(wanted, [name for name in last.figures() if name != "samples"])


def unknown_metric(metric: str, known: list[str]) -> UserError:
    return UserError(f"--best-metric must be one of {', '.join(known)}, not {metric!r}.")


class EarlyStopping(Hook):
    """It has no state: the history decides. The first `frozen_epochs` epochs do not count against it."""

    def __init__(self, patience: int, ranking: Ranking, frozen_epochs: int) -> None:
        self._patience, self._ranking, self._frozen_epochs = patience, ranking, frozen_epochs

    def has_stalled(self, history: History) -> bool:
        return self._ranking.validations_without_gain(history, self._frozen_epochs) >= self._patience

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        if self.has_stalled(trainer.history) and (best := self._ranking.best(trainer.history)):
            log.info(
                "Stopping early: no gain in the %d validation(s) since epoch %d.",
                self._ranking.validations_without_gain(trainer.history),
                best.record["epoch"],
            )
            trainer.request_stop()
