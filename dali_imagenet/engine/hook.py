from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_imagenet.engine.metrics import Phase
    from dali_imagenet.engine.trainer import Trainer


class Hook:
    """Override what you need. Hooks run on every rank, in the order given; see `trainer.world.rank`."""

    def on_start(self, trainer: Trainer) -> None:
        """Before a run's first step; not again when the run is resumed."""

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        """Before a pass over the training or the validation set."""

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        """After an optimizer step, or a validation batch. Ranks may have unequal numbers of the latter."""

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        """After a pass, with `phase.figures` pooled over all ranks."""

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """After an epoch's training and validation, with its line of metrics.jsonl."""

    def on_end(self, trainer: Trainer) -> None:
        """After the last epoch."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep of this hook: tensors, numbers, text, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, if there was a state; in mid-epoch, once more after `on_phase_start`."""
