"""The Hook base class, and the hooks' part of a checkpoint."""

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


def hook_states(hooks: Sequence[Hook]) -> dict[str, Any]:
    return {name: state for name, hook in _by_name(hooks).items() if (state := hook.state_dict())}


def restore_hooks(hooks: Sequence[Hook], ranks: Mapping[int, Any], rank: int) -> None:
    """A rank that the saved run did not have takes the state of the first."""
    saved = ranks.get(rank, ranks[min(ranks)])["hooks"] if ranks else {}
    for name, hook in _by_name(hooks).items():
        if name in saved:
            hook.load_state_dict(host_copy(saved[name]))


def check_plain(value: Any, owner: str) -> None:
    """Anything else would make the checkpoint unsafe to load, and so unreadable."""
    if type(value) in (dict, list, tuple):
        for item in value.items() if isinstance(value, dict) else value:
            check_plain(item, owner)
    elif type(value) not in (Tensor, str, int, float, bool, type(None)):
        raise UserError(
            f"The state of the hook {owner} holds a {type(value).__module__}.{type(value).__name__}. "
            "A checkpoint takes only tensors, Python's numbers and text, and lists and dicts of them."
        )


def _by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """By class, not by place: rank 0 has more hooks than the others, and a resumed run may have others."""
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        if hasattr(hook, "load_state_dict"):
            named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    return named
