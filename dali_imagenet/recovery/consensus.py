"""Ranks that were started with different settings must not train together."""

from typing import Any

from dali_imagenet.config.declaration import Scope
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.distributed.world import World
from dali_imagenet.utils.errors import UserError

# Nodes may keep these files in different places.
_PATHS = ("class_map", "weights", "resume", "predictions")
# Machine settings that decide which messages the ranks exchange.
_GIVEN_ON_ALL_OR_NONE = ("checkpoint", "stage_to")


def common_settings(config: Config) -> dict[str, Any]:
    """Those that must be the same on every rank, but for defaults: a later release has more of them."""
    settings = {}
    for name, option in OPTIONS.items():
        value = getattr(config, name)
        if value == option.default or name == "local_rank":
            continue
        if name in _GIVEN_ON_ALL_OR_NONE or (name in _PATHS and value != "auto"):
            settings[name] = "a path"
        elif option.scope is not Scope.MACHINE:
            settings[name] = value
    return settings


def check_consensus(given: Config, world: World) -> None:
    first, *others = world.gather(common_settings(given))
    for rank, settings in enumerate(others, start=1):
        differences = [
            f"{option.flag} is {_shown(settings, name)} on rank {rank}, but {_shown(first, name)} on rank 0"
            for name, option in OPTIONS.items()
            if settings.get(name) != first.get(name)
        ]
        if differences:
            raise UserError(f"The ranks disagree: {'; '.join(differences)}. Start them all with one command.")


def _shown(settings: dict[str, Any], name: str) -> object:
    value = settings.get(name, OPTIONS[name].default)
    return "not given" if value is None else value
