"""A checkpoint at each epoch's end."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dali_imagenet.hooks.base import Hook
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.checkpoint import FORMAT_VERSION, save_checkpoint
from dali_imagenet.utils.errors import UserError


class Checkpoints(Hook):
    """For every rank: rank 0 writes, and all of them stop if it cannot. `description` goes in each file."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self._folder = folder
        self._description = description

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        with trainer.world.sharing_errors():
            if trainer.world.is_leader:
                self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        state = trainer.state_dict()
        # An infinite buffer may be an attention mask; a NaN never is.
        parameters = dict(trainer.model.named_parameters())
        for key, tensor in state["state_dict"].items():
            if (~tensor.isfinite() if key in parameters else tensor.isnan()).any():
                raise UserError(
                    f"Training diverged in epoch {trainer.epoch}: {key} is no longer finite. That epoch was "
                    f"not saved, and any earlier checkpoint in {self._folder} stands. Try a lower --lr."
                )
        *earlier, latest = (record["val_top1"] for record in trainer.history)
        content = {"format_version": FORMAT_VERSION, "best_prec1": max([*earlier, latest])}
        is_best = all(latest > score for score in earlier)
        save_checkpoint({**content, **self._description, **state}, is_best, self._folder)
