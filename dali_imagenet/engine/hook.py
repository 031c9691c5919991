"""The Hook base class, and how the state of hooks is saved and restored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dali_imagenet.utils.device import host_copy
from dali_imagenet.utils.errors import UserError

if TYPE_CHECKING:
    from dali_imagenet.engine.metrics import Phase
    from dali_imagenet.engine.trainer import Trainer


class Hook:
    """The base class for callbacks of a `Trainer`. Override the methods that you need.

    Hooks run on every rank, in the order given. To act only once, check `trainer.world.rank == 0`.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Called before the first step of a run, but not when the run is resumed.

        Args:
            trainer: The trainer that calls the hook.
        """

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        """Called before a pass over the training set or the validation set.

        Args:
            trainer: The trainer that calls the hook.
            phase: The pass. `phase.name` is "train" or "val".
        """

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        """Called after each optimizer step and after each validation batch.

        Ranks may have different numbers of validation batches, so make no collective call in validation.

        Args:
            trainer: The trainer that calls the hook.
            phase: The pass. `phase.batch` is the latest batch, and `phase.result` is its `StepResult`.
        """

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        """Called after a pass over the training set or the validation set.

        Args:
            trainer: The trainer that calls the hook.
            phase: The pass. `phase.figures` holds its metrics over all ranks.
        """

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """Called after an epoch's training and validation.

        With `val_every`, a record may have no `val_` metrics. If the run then stops after that epoch, it is
        validated after all, and this is called again with the full record.

        Args:
            trainer: The trainer that calls the hook.
            record: The epoch's metrics, such as `train_loss` and `val_top1`, as in metrics.jsonl.
        """

    def on_end(self, trainer: Trainer) -> None:
        """Called after the last epoch.

        Args:
            trainer: The trainer that calls the hook.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep of this hook, for this rank.

        The state may hold tensors, numbers, strings, None, and lists, tuples and dicts of those.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the hook when a run is resumed, if the hook saved a state.

        In the middle of an epoch, this is called a second time, after `on_phase_start`.

        Args:
            state: What `state_dict` returned.
        """


def hook_states(hooks: Sequence[Hook]) -> dict[str, Any]:
    states = {name: hook.state_dict() for name, hook in _by_name(hooks).items()}
    return {name: state for name, state in states.items() if state}


def restore_hooks(hooks: Sequence[Hook], ranks: Mapping[int, Any], rank: int) -> None:
    """Load this rank's saved hook states. A rank that the saved run did not have gets those of rank 0."""
    saved = ranks.get(rank, ranks[min(ranks)])["hooks"] if ranks else {}
    for name, hook in _by_name(hooks).items():
        if name in saved:
            hook.load_state_dict(host_copy(saved[name]))


def check_plain(value: Any, owner: str) -> None:
    """Refuse hook state that `torch.load(weights_only=True)` could not read back."""
    if type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else value
        for item in items:
            check_plain(item, owner)
    elif type(value) not in (Tensor, str, int, float, bool, type(None)):
        raise UserError(
            f"The state of the hook {owner} holds a {type(value).__module__}.{type(value).__name__}. "
            "A checkpoint takes only tensors, Python's numbers and text, and lists and dicts of them."
        )


def _by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Name hooks by class, not by position: the list of hooks differs between ranks and between runs."""
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        if hasattr(hook, "load_state_dict"):
            named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return named
