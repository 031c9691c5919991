"""Every step from what the user gave to the Config of a job. No other module derives one Config from another.

A job has two: the requested one, which includes a checkpoint's settings, and the resolved one, which also has
what depends on the model, the data and the machine.
"""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.precedence import ConfigLayers, data_place
from dali_imagenet.optim.registry import OPTIMIZERS, SCHEDULES
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import is_import_path
from dali_imagenet.utils.preprocessing import Preprocessing
from dali_imagenet.utils.urls import is_url, without_credentials

# What --weights takes from one of our checkpoints, since the weights depend on it.
_FROM_WEIGHTS = ("arch", "modality", "model_kwargs", "blurpool", "mean", "std")
_FROM_WEIGHTS_WITHOUT_RECIPE = (
    "crop_size",
    "val_crop_size",
    "val_size",
    "crop_mode",
    "interpolation",
    "val_flip",
)
# These cannot change on resume: the saved state depends on them, or for `recipe`, the saved settings do.
_FIXED_FOR_A_RUN = (
    "optimizer",
    "no_decay",
    "blurpool",
    "momentum_correction",
    "recipe",
    "modality",
    "val_split",
    "layer_decay",
    "head_lr_scale",
)
_NO_AVERAGING = 1e-9  # a decay of 0 would turn the EMA off


def layers_of(config: Config) -> ConfigLayers:
    """For `run(config)`: settings that differ from the defaults, or from the recipe's, count as flags."""
    flags: dict[str, Any] = {"recipe": config.recipe} if config.recipe else {}
    while True:  # one setting can override others of the recipe, which then differ too
        implied = Config(**flags)
        more = {name: value for name in OPTIONS if (value := getattr(config, name)) != getattr(implied, name)}
        if not more:
            return ConfigLayers(flags)
        flags |= more


def config_for_weights(layers: ConfigLayers, source: Checkpoint | None) -> Config:
    """For a new run. The model settings of `source` replace the defaults, unless -a names another model."""
    if source is None:
        return layers.given
    stored = source.settings
    arch = {**layers.file, **layers.flags}.get("arch", stored.get("arch"))
    if source.is_described and stored.get("arch") != arch:  # another trainer's name may be a synonym
        stored = {}
    has_own_sizes = layers.given.recipe and not layers.given.published_preprocessing
    names = _FROM_WEIGHTS if has_own_sizes else _FROM_WEIGHTS + _FROM_WEIGHTS_WITHOUT_RECIPE
    config = layers.merge(defaults={name: stored[name] for name in names if stored.get(name)})
    _refuse_stored_imports(config, layers.given, source.origin)
    return config


def config_for_checkpoint(
    layers: ConfigLayers, checkpoint: Checkpoint, stored: Mapping[str, Any] | None = None
) -> Config:
    """To resume or evaluate a checkpoint. `stored` replaces its settings, as a legacy file needs."""
    given, stored = layers.given, dict(checkpoint.settings if stored is None else stored)
    if checkpoint.is_resumable:  # a setting that is newer than the run must not come from its recipe
        stored = {name: option.default for name, option in OPTIONS.items()} | stored
    if given.evaluate:  # evaluation must work without the custom code that training needed
        unused = [
            "hooks",
            "loss",
            "bce_threshold",
            "task",
            "transform",
            "teacher",
            "distill_alpha",
            "distill_temperature",
        ]
        unused += [
            name
            for name, known in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES))
            if str(stored.get(name)) not in known
        ]
        stored |= {name: getattr(given, name) for name in unused}
    config = layers.merge(stored)
    _refuse_stored_imports(config, given, checkpoint.origin)
    return config


def config_for_restart(layers: ConfigLayers, checkpoint: Checkpoint, world_size: int) -> Config:
    """For a job that its launcher has restarted, perhaps on another number of ranks."""
    config, saved = config_for_checkpoint(layers, checkpoint), checkpoint.content
    global_batch = config.global_batch_size
    if global_batch is None and saved["job"]["world_size"] != world_size:
        global_batch = saved["global_batch"]  # the restart is automatic, so nobody can adjust -b
    return replace(config, start_epoch=None, global_batch_size=global_batch)


def check_same_run(config: Config, resumed: Checkpoint) -> None:
    for name in _FIXED_FOR_A_RUN:
        earlier = resumed.settings.get(name, OPTIONS[name].default)
        if getattr(config, name) != earlier:
            raise UserError(
                f"{OPTIONS[name].flag} cannot change within a run, and {resumed.origin} has "
                f"{earlier or 'none'}. For a new run from its weights, use --weights instead of --resume."
            )


def with_data(config: Config, resumed: Checkpoint | None) -> Config:
    """The same settings, with the dataset's folder or URL even if -d was not given."""
    if config.synthetic:
        return replace(config, val_split=None)
    return replace(config, data=data_place(config.data, resumed.settings.get("data") if resumed else None))


def without_val_split(config: Config) -> Config:
    return replace(config, val_split=None)


def resolve(requested: Config, preprocessing: Preprocessing | None, **chosen: Any) -> Config:
    """The Config that a job runs with and saves. `chosen` has further settings that the job has decided."""
    settings = {**vars(requested), **(preprocessing.settings() if preprocessing else {}), **chosen}
    for name in ("data", "checkpoint", "class_map", "weights"):
        if is_url(settings[name]):
            settings[name] = without_credentials(settings[name])
        elif settings[name]:
            settings[name] = Path(settings[name]).expanduser().absolute()
    if settings["teacher"] and Path(settings["teacher"]).expanduser().exists():
        settings["teacher"] = Path(settings["teacher"]).expanduser().absolute()
    return Config(**settings)


def requested_global_batch(config: Config, world_size: int) -> int:
    return config.global_batch_size or config.batch_size * config.nsteps_update * world_size


def rescaled_ema(config: Config, world_size: int) -> dict[str, Any]:
    """For `resolve`. torchvision's rule: the EMA spans the same share of any run."""
    if not (config.ema_reference and config.ema_decay):
        return {}
    batch = requested_global_batch(config, world_size)
    rate = (1 - config.ema_decay) * batch / config.ema_reference[0] * config.ema_reference[1] / config.epochs
    return {"ema_decay": max(1 - rate, _NO_AVERAGING), "ema_reference": None}


def _refuse_stored_imports(config: Config, given: Config, origin: str) -> None:
    """An import path in the file `origin` would let that file run code, so the user must give it too."""
    flags = []
    for name in ("arch", "loss", "optimizer", "task", "transform"):
        if is_import_path(path := getattr(config, name) or "") and path != getattr(given, name):
            flags += [OPTIONS[name].flag, path]
    if config.hooks and config.hooks != given.hooks:
        flags += [OPTIONS["hooks"].flag, *config.hooks]
    if flags:
        raise UserError(
            f"{origin} names code to import, which only you may ask for. If you trust it, add: "
            f"{shlex.join(flags)}"
        )
