"""A Hub model or a model's folder, where -a or --weights names one.

Its name is replaced by the settings that its config.json gives. So from here on, and in every checkpoint,
it is an ordinary model that starts from --weights.
"""

import logging
from dataclasses import replace

from dali_imagenet.checkpoint.hub import LOCAL, UnavailableError, read_repository, repository_name
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.layers import ConfigLayers, Settings
from dali_imagenet.distributed.world import World
from dali_imagenet.models.registry import check_names_no_code, repository_of_arch
from dali_imagenet.utils.keywords import merged_words

log = logging.getLogger(__name__)


def as_weights(layers: ConfigLayers, world: World) -> ConfigLayers:
    """`-a REPOSITORY --pretrained` is `--weights REPOSITORY`."""
    name = _repository(layers, world)
    return _replaced(layers, {"weights": name}) if name and layers.given.pretrained else layers


def for_random_weights(layers: ConfigLayers, world: World) -> ConfigLayers:
    name = _repository(layers, world)
    if name is None:
        return layers
    source = world.from_main(lambda: read_repository(name, with_weights=False))
    log.info("The model of %s starts from random weights. --pretrained takes its own.", name)
    return _with_model_of(source, layers, {"crop_size": source.crop_size})


def for_trained(layers: ConfigLayers, trained: Checkpoint, world: World) -> ConfigLayers:
    """To resume or use `trained`. If it records its model, the repository that it began from may be gone."""
    name = _repository(layers, world)
    # The name of a folder that is gone no longer looks like one.
    as_folder = world.from_main(lambda: repository_name(LOCAL + layers.given.arch))
    if trained.settings.get("weights") in (name or as_folder, as_folder):
        return _replaced(layers, {})
    if name is None:
        return layers
    source = world.from_main(lambda: _unless_gone(name, may_be_gone=trained.is_described))
    if source is None:
        log.info("%s cannot be had, so the model is the one that %s records.", name, trained.origin)
        return _replaced(layers, {})
    validation = {} if trained.crop_size else dict(source.layout.validation)
    if "crop_fraction" in validation:
        validation["crop_pct"] = min(validation.pop("crop_fraction"), 1)
    return _with_model_of(source, layers, validation)  # if it is another model, the weights refuse it


def _repository(layers: ConfigLayers, world: World) -> str | None:
    """Rank 0 decides, since the others may not have the folder."""
    return world.from_main(lambda: repository_of_arch(layers.given.arch))


def _unless_gone(name: str, may_be_gone: bool) -> Checkpoint | None:
    try:
        return read_repository(name, with_weights=False)
    except UnavailableError:
        if may_be_gone:
            return None
        raise


def _with_model_of(source: Checkpoint, layers: ConfigLayers, sizes: Settings) -> ConfigLayers:
    """The repository's `sizes` and statistics are defaults, below even a recipe's."""
    check_names_no_code(source)
    given, recorded = layers.given, source.settings
    defaults = {**sizes, "mean": recorded.get("mean"), "std": recorded.get("std")}
    defaults = {name: value for name, value in defaults.items() if value and not getattr(given, name)}
    words = merged_words(recorded["model_kwargs"], given.model_kwargs)
    layers = _replaced(layers, {"arch": recorded["arch"], "model_kwargs": words})
    return replace(layers, defaults={**defaults, **layers.defaults})


def _replaced(layers: ConfigLayers, settings: Settings) -> ConfigLayers:
    """With `settings` in the place of -a and --pretrained."""
    flags, file = (
        {name: value for name, value in layer.items() if name not in ("arch", "pretrained")}
        for layer in (layers.flags, layers.file)
    )
    return replace(layers, flags={**flags, "pretrained": False, **settings}, file=file)
