"""What a graph has built in: addresses, shapes, and every Python value that steered the step."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")


class Guards:
    """A snapshot of the attributes of `owners`, and of the modules among them. Checking takes no kernel."""

    def __init__(self, owners: Iterable[object], settings: Mapping[str, Any], tables: Iterable[Any]) -> None:
        """`tables` are further dictionaries to watch. `settings` are given anew at each check."""
        attributes = [getattr(owner, "__dict__", {}) for owner in owners]
        held = chain(owners, *(table.values() for table in attributes))
        modules = {module for root in held if isinstance(root, nn.Module) for module in root.modules()}
        self._tables = [
            *attributes,
            *tables,
            *map(vars, modules),
            *(vars(module)[name] for module in modules for name in _MODULE_TABLES),
        ]
        self._settings = dict(settings)
        self._names, self._values = list(chain.from_iterable(self._tables)), self._read()
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._storage = self._read_storage()

    def change(self, settings: Mapping[str, Any]) -> str | None:
        """What differs from the snapshot, if anything does."""
        values = self._read()
        if len(values) != len(self._values) or settings.keys() != self._settings.keys():
            return "the set of attributes, hooks or optimizer states"
        compared = list(zip(settings, settings.values(), self._settings.values(), strict=True))
        if not all(map(operator.is_, values, self._values)):  # thousands, so the usual case stays in C
            compared += zip(self._names, values, self._values, strict=True)
        for name, now, before in compared:
            if now is not before and not _is_same(now, before):
                return f"`{name}`" if isinstance(name, str) else "a hook or an optimizer state"
        return None if self._read_storage() == self._storage else "a tensor's memory or `requires_grad`"

    def _read(self) -> list[Any]:
        return list(chain.from_iterable([table.values() for table in self._tables]))

    def _read_storage(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]


def _is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, _PLAIN) and first == second


def batch_layout(batch: Any) -> tuple[Any, list[Any]] | None:
    """Equal for batches that one graph can take. None if it holds what cannot be copied or compared."""
    leaves, structure = tree_flatten(batch)
    if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
        return None
    return structure, [
        (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves
    ]
