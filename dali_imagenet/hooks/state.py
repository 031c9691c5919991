"""The hooks' part of a checkpoint."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dali_imagenet.engine.hook import Hook
from dali_imagenet.utils.copying import host_copy
from dali_imagenet.utils.errors import UserError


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
