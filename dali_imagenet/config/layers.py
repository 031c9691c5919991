"""Which value of a setting wins: defaults < recipe < a resumed checkpoint's < YAML file < flags.

So what the user gives applies, and the rest of a resumed run stays. Another trainer's defaults, if its
command line was typed, lie just above the recipe.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dali_imagenet.config.declaration import Scope
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.recipe_files import reset_by, scaled_sizes
from dali_imagenet.utils.urls import is_url

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class ConfigLayers:
    """What the user gave. Each layer holds only the settings that it names."""

    flags: Settings = field(default_factory=dict)
    file: Settings = field(default_factory=dict)
    defaults: Settings = field(default_factory=dict)
    foreign_flags: Collection[str] = ()  # other trainers' flags as typed, without dashes

    @cached_property
    def given(self) -> Config:
        """The settings before any checkpoint has been read."""
        return self.merge()

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that the user has named."""
        return {**self.file, **self.flags}

    def merge(self, stored: Settings | None = None, defaults: Settings | None = None) -> Config:
        """`stored` is the resumed checkpoint's settings; `defaults` replaces the declared defaults."""
        inherited = {
            name: value
            for name, value in (stored or {}).items()
            if name in OPTIONS and OPTIONS[name].scope is Scope.RUN
        }
        # An empty value in a file leaves the choice to the run, and a resumed run has made it.
        file = {
            name: value for name, value in self.file.items() if value is not None or name not in inherited
        }
        merged: dict[str, Any] = {}
        for layer in (self.defaults, defaults or {}, inherited, file, self.flags):
            merged |= scaled_sizes(merged, layer.get("crop_size"))
            changed = [(name, value) for name, value in layer.items() if _differs(value, merged.get(name))]
            for name, value in changed:
                merged |= {other: OPTIONS[other].default for other in reset_by(name, value)}
            merged.update(layer)
        return Config(**merged)  # which fills in the recipe


def _differs(value: Any, other: Any) -> bool:
    """A checkpoint stores a tuple as a list."""
    return value != (tuple(other) if isinstance(other, list) and isinstance(value, tuple) else other)


def data_place(given: str | None, stored: str | None = None) -> str:
    """-d, else a resumed run's `stored` URL or existing folder, else $IMAGENET_DIR, else data/imagenet."""
    if not given and stored and (is_url(stored) or Path(stored).is_dir()):
        return stored
    return given or os.environ.get("IMAGENET_DIR") or "data/imagenet"
