"""Every step from what the user gave to the Config of a job. No other module derives one Config from another.

A job has two: the requested one, which includes a checkpoint's settings, and the resolved one, which also has
what depends on the model, the data and the machine.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.hub import HUB, LOCAL, repository_name
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.declaration import Trait
from dali_imagenet.config.layers import ConfigLayers, data_place
from dali_imagenet.config.options import OPTIONS, Config, settings_with
from dali_imagenet.config.secrets import has_hidden_arguments, without_secrets
from dali_imagenet.optim.registry import OPTIMIZERS, SCHEDULES
from dali_imagenet.pipelines.index import UNSCALED
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.keywords import merged_words
from dali_imagenet.utils.plugins import TRANSFORMERS, is_import_path
from dali_imagenet.utils.preprocessing import Preprocessing
from dali_imagenet.utils.run_files import CONFIG
from dali_imagenet.utils.urls import is_url, without_credentials

_BATCH_OF_A_RANK = ("batch_size", "nsteps_update")
_NO_AVERAGING = 1e-9  # a decay of 0 would turn the EMA off


def layers_of(config: Config) -> ConfigLayers:
    """For `run(config)`, whose keywords count as flags. None overrides a recipe, but not a resumed run."""
    given = dict(vars(config)["given"])
    # After `dataclasses.replace`, a field may keep a recipe's value that the keywords alone would reset.
    while kept := dict(_settings(config) - _settings(Config(**given))):
        given |= kept
    flags = {name: value for name, value in given.items() if value is not None}
    return ConfigLayers(flags, defaults=dict.fromkeys(given.keys() - flags.keys()))


def _settings(config: Config) -> set[tuple[str, Any]]:
    return {(name, getattr(config, name)) for name in OPTIONS}


def config_for_weights(layers: ConfigLayers, source: Checkpoint | None) -> Config:
    """For a new run. The model settings of `source` replace the defaults, unless -a names another model."""
    if source is None:
        return layers.given
    stored = _for_chosen_model(source.settings, layers, source.origin)
    arch = layers.chosen.get("arch", stored.get("arch"))
    if source.is_described and stored.get("arch") != arch:  # another trainer's name may be a synonym
        stored = {}
    has_own_sizes = layers.given.recipe and not layers.given.published_preprocessing
    names = settings_with(Trait.OF_MODEL) + ([] if has_own_sizes else settings_with(Trait.OF_VALIDATION))
    config = layers.merge(defaults={name: stored[name] for name in names if stored.get(name)})
    config = _with_recorded_keywords(config, source)
    _refuse_stored_imports(config, layers.given, source.origin)
    return config


def config_for_checkpoint(
    layers: ConfigLayers, checkpoint: Checkpoint, stored: Mapping[str, Any] | None = None
) -> Config:
    """To resume or evaluate a checkpoint. `stored` replaces its settings, as a legacy file needs."""
    given, stored = layers.given, checkpoint.settings if stored is None else stored
    stored = _for_chosen_model(stored, layers, checkpoint.origin)
    if checkpoint.is_resumable:  # a setting that is newer than the run must not come from its recipe
        stored = {name: option.default for name, option in OPTIONS.items()} | stored
    if given.evaluate:  # evaluation must work without the custom code that training needed
        unused = settings_with(Trait.TRAINING_ONLY)
        unused += [
            name
            for name, known in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES))
            if str(stored.get(name)) not in known
        ]
        stored |= {name: getattr(given, name) for name in unused}
    config = _with_recorded_keywords(layers.merge(stored), checkpoint)
    _refuse_stored_imports(config, given, checkpoint.origin)
    return config


def _with_recorded_keywords(config: Config, source: Checkpoint) -> Config:
    """Keywords that come from a config.json are the model itself, so --model-kwargs adds to them."""
    stored = source.settings
    began_so = str(stored.get("weights")).startswith((HUB, LOCAL)) or config.arch.startswith(TRANSFORMERS)
    if config.arch != stored.get("arch") or not (source.layout.config_file or began_so):
        return config
    return with_model_keywords(config, merged_words(stored.get("model_kwargs", ()), config.model_kwargs))


def with_model_keywords(config: Config, words: Sequence[str]) -> Config:
    return config if tuple(words) == config.model_kwargs else replace(config, model_kwargs=tuple(words))


def dataset_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored settings that belong to the run's own dataset, and not to its weights."""
    stored = checkpoint.settings
    names = settings_with(Trait.OF_DATASET)
    if stored.get("pixel_range") == list(UNSCALED):  # they hide the pictures of any dataset that needs them
        names += ["pixel_range", "transparency"]
    return {name: stored[name] for name in names if name in stored}


def config_for_any_data(layers: ConfigLayers, checkpoint: Checkpoint) -> Config:
    """To use a checkpoint's weights on images that need not be its dataset's."""
    own = dataset_settings(checkpoint)
    stored = {name: value for name, value in checkpoint.settings.items() if name not in own}
    return config_for_checkpoint(layers, checkpoint, stored)


def config_for_own_data(config: Config, layers: ConfigLayers, checkpoint: Checkpoint) -> Config:
    """`config` is from `config_for_any_data`, and the images turn out to be the run's own."""
    own = {name: value for name, value in dataset_settings(checkpoint).items() if name not in layers.chosen}
    return replace(config, **own)


def config_for_resume(layers: ConfigLayers, checkpoint: Checkpoint, world_size: int) -> Config:
    """To go on with a run of this project. On another number of ranks, it keeps its global batch."""
    config, saved = config_for_checkpoint(layers, checkpoint), checkpoint.content
    is_resized = saved["job"] and saved["job"]["world_size"] != world_size
    is_batch_kept = all(getattr(config, name) == checkpoint.settings.get(name) for name in _BATCH_OF_A_RANK)
    if is_resized and is_batch_kept and config.global_batch_size is None:
        return replace(config, global_batch_size=saved["global_batch"])
    return config


def config_for_restart(layers: ConfigLayers, checkpoint: Checkpoint, world_size: int) -> Config:
    """For a job that its launcher has restarted."""
    return replace(config_for_resume(layers, checkpoint, world_size), start_epoch=None)


def check_same_run(config: Config, resumed: Checkpoint) -> None:
    for name in settings_with(Trait.FIXED):
        earlier = resumed.settings.get(name, OPTIONS[name].default)
        if without_secrets(name, getattr(config, name)) != without_secrets(name, earlier):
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
        elif name == "weights" and (repository := repository_name(settings[name])):
            settings[name] = repository
        elif settings[name]:
            settings[name] = Path(settings[name]).expanduser().absolute()
    if str(settings["teacher"]).startswith(LOCAL):
        settings["teacher"] = repository_name(settings["teacher"])
    elif settings["teacher"] and Path(settings["teacher"]).expanduser().exists():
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


def _for_chosen_model(stored: Mapping[str, Any], layers: ConfigLayers, origin: str) -> dict[str, Any]:
    """`stored`, for the model of -a. A factory's recorded arguments are never dropped without a word."""
    recorded, chosen = str(stored.get("arch")), layers.chosen.get("arch", "")
    factory, bracket, arguments = recorded.partition("(")
    is_same_factory = is_import_path(chosen) and re.split("[:.]", factory)[-1] == re.split("[:.]", chosen)[-1]
    if is_same_factory and bracket and arguments != ")":
        raise UserError(
            f"{origin} was trained as {recorded}. Give -a {shlex.quote(f'{chosen}({arguments}')}, or for "
            f"the model without arguments, -a {shlex.quote(f'{chosen}()')}."
        )
    if chosen and recorded.startswith("timm:") and not chosen.startswith("timm:"):
        return {**stored, "model_kwargs": []}  # they are timm's
    return dict(stored)


def _refuse_stored_imports(config: Config, given: Config, origin: str) -> None:
    """An import path in the file `origin` would let that file run code, so the user must give it too."""
    flags = []
    for name in settings_with(Trait.CODE):
        if is_import_path(path := getattr(config, name) or "") and path != getattr(given, name):
            flags += [OPTIONS[name].flag, path]
    if config.hooks and config.hooks != given.hooks:
        flags += [OPTIONS["hooks"].flag, *config.hooks]
    problem = f"{origin} names code to import, which only you may ask for."
    if any(map(has_hidden_arguments, flags)):
        raise UserError(
            f"{problem} It does not keep the text in {shlex.join(flags)}. Give that whole, or if you trust "
            f"it, add: --config {shlex.quote(str(Path(origin).with_name(CONFIG)))}"
        )
    if flags:
        raise UserError(f"{problem} If you trust it, add: {shlex.join(flags)}")
