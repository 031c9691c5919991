"""The recipes, and how the user's own settings override them."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from dali_imagenet.utils.errors import UserError, did_you_mean

Settings = Mapping[str, Any]

RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}


# Giving a setting resets the listed ones in lower layers, which would otherwise override or contradict it.
_RESETS = {
    "arch": ("gram_stages",),
    "deterministic": ("fuse", "gram_stages"),
    "crop_size": ("val_size", "val_crop_size"),
    "start_crop_size": ("early_crop_sizes",),
    "early_crop_sizes": ("start_crop_size",),
    "val_crop_size": ("val_size",),
    "crop_area": ("crop_padding",),
    "crop_pct": ("val_size",),
    "val_size": ("crop_pct",),
    "ema_decay": ("ema_reference",),
    "lr": ("max_step_change",),
    "loss": ("bce_threshold",),
    "decay_epochs": ("lr_milestones",),
    "lr_step_size": ("lr_milestones", "decay_epochs"),
    "merge": ("threshold",),
    "threshold": ("merge",),
    "compressor": ("density", "density_warmup"),
    "static_loss_scale": ("dynamic_loss_scale",),
    "precision": ("half_batchnorm", "master_weights"),
    "freeze": ("freeze_epochs",),
    "freeze_epochs": ("freeze",),
    "val": ("val_split",),
    "val_split": ("val",),
    "pretrained": ("weights",),
    "weights": ("pretrained",),
}


# These values reset nothing.
_COMPATIBLE_VALUES = (
    ("merge", "overlapped"),
    ("compressor", "topk"),
    ("precision", "fp16"),
    ("val", "val"),
    ("freeze_epochs", 0),
    ("loss", "bce"),
    ("loss", "bce-sum"),
)


def recipe_file(name: str) -> Path:
    if name not in RECIPES:
        hint = did_you_mean(name, RECIPES) or f" There are {', '.join(RECIPES)}."
        if "." in name:
            hint += " Give a file to --config."
        raise UserError(f"There is no recipe {name!r}.{hint}")
    return RECIPES[name]


@cache
def recipe_settings(name: str | None) -> Mapping[str, Any]:
    return {} if name is None else yaml.safe_load(recipe_file(name).read_bytes())


def with_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, completed from the recipe that they name."""
    name, dataset = settings.get("recipe"), settings.get("dataset")
    if name is None and dataset in RECIPES:
        name = dataset
    reset = {other for key, value in settings.items() for other in reset_by(key, value)}
    if "lr" in settings:
        reset.add("lr_batch_size")  # the user's own learning rate is not scaled
    published = recipe_settings(None if name is None else str(name))
    published = {**published, **scaled_sizes(published, settings.get("crop_size"))}
    merged = {
        **{key: value for key, value in published.items() if key not in reset},
        **settings,
        "recipe": name,
    }
    if "warmup_epochs" in published and "warmup_epochs" not in settings:
        merged["warmup_epochs"] = _warmup_that_fits(published, merged)
    if not merged.get("momentum", True) and "nesterov" not in settings:
        merged.pop("nesterov", None)
    return merged


def scaled_sizes(lower: Settings, crop_size: int | None) -> dict[str, Any]:
    """The early training sizes of a lower layer, in proportion to a later layer's `crop_size`."""
    if not (crop_size and lower.get("crop_size")):
        return {}

    def scaled(size: int) -> int:
        return max(round(size * crop_size / lower["crop_size"]), 1)

    sizes: dict[str, Any] = {}
    if lower.get("start_crop_size"):
        sizes["start_crop_size"] = scaled(lower["start_crop_size"])
    if lower.get("early_crop_sizes"):
        sizes["early_crop_sizes"] = tuple(map(scaled, lower["early_crop_sizes"]))
    return sizes


def _warmup_that_fits(published: Settings, merged: Settings) -> float:
    """The warm-up keeps its share of the run if the run would end within it, or if the stages keep theirs."""
    epochs, warmup = merged["epochs"], published["warmup_epochs"]
    if warmup < epochs and not published.get("early_crop_sizes"):
        return warmup
    share = warmup * epochs / published["epochs"]
    return math.floor(share) if merged.get("lr_update") == "epoch" else share


def reset_by(name: str, value: object) -> tuple[str, ...]:
    is_harmless = value is None or value is False or (name, value) in _COMPATIBLE_VALUES
    return () if is_harmless else _RESETS.get(name, ())
