"""Precedence: defaults < recipe < YAML file < the resumed checkpoint's settings < flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dali_imagenet.config.declaration import Scope
from dali_imagenet.config.displacing import displaced_by
from dali_imagenet.config.options import OPTIONS, Config

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Layers:
    """What the user gave. Each layer holds only the settings that it names."""

    flags: Settings = field(default_factory=dict)
    file: Settings = field(default_factory=dict)

    def merge(self, stored: Settings | None = None, beneath: Settings | None = None) -> Config:
        """`stored` is the resumed checkpoint's settings; `beneath` overrides only the defaults."""
        inherited = {
            name: value
            for name, value in (stored or {}).items()
            if name in OPTIONS and OPTIONS[name].scope is Scope.RUN
        }
        merged: dict[str, Any] = {}
        for layer in (beneath or {}, self.file, inherited, self.flags):
            changed = [(name, value) for name, value in layer.items() if value != merged.get(name)]
            merged |= {other: OPTIONS[other].default for given in changed for other in displaced_by(*given)}
            merged.update(layer)
        return Config(**merged)  # which fills in the recipe
