"""Published settings by name. Each file is a valid --config, whose opening comment gives its source."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from dali_imagenet.config.displacing import displaced_by
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.utils.errors import UserError, did_you_mean

FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def recipe_file(name: str) -> Path:
    if name not in FILES:
        hint = did_you_mean(name, FILES) or f" There are {', '.join(FILES)}."
        raise UserError(f"There is no recipe {name!r}.{hint}" + " Give a file to --config." * ("." in name))
    return FILES[name]


@cache
def recipe_settings(name: str | None) -> Mapping[str, Any]:
    return {} if name is None else read_config(recipe_file(name))


def with_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, over those of the recipe that they name."""
    name, dataset = settings.get("recipe"), settings.get("dataset")
    if name is None and dataset in FILES:
        name = dataset
    displaced = {other for given in settings.items() for other in displaced_by(*given)}
    displaced |= {"lr_batch_size"} if "lr" in settings else set()  # a rate of the user's own is used as given
    published = recipe_settings(None if name is None else str(name))
    return {
        **{key: value for key, value in published.items() if key not in displaced},
        **settings,
        "recipe": name,
    }
