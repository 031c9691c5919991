"""A Hub model or a model's folder, where -a or --weights names one.

Its name is replaced by the settings that its config.json gives. So from here on, and in every checkpoint,
it is an ordinary model that starts from --weights.
"""

import logging
from dataclasses import replace

from dali_imagenet.checkpoint.hub import LOCAL, UnavailableError, read_repository, repository_name
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.distributed.world import World
from dali_imagenet.models.registry import check_names_no_code, repository_of_arch
from dali_imagenet.utils.keywords import merged_words

log = logging.getLogger(__name__)


def as_weights(layers: ConfigLayers) -> ConfigLayers:
    """`-a REPOSITORY --pretrained` is `--weights REPOSITORY`."""
    given = layers.given
    name = repository_of_arch(given.arch)
    return _replaced(layers, {"weights": name}) if name and given.pretrained else layers


def as_architecture(layers: ConfigLayers, world: World) -> ConfigLayers:
    """For other weights than the repository's own, or for random ones."""
    name = repository_of_arch(layers.given.arch)
    if name is None:
        return layers
    source = world.from_main(lambda: read_repository(name, with_weights=False))
    check_names_no_code(source)
    layout = source.layout
    words = merged_words(layout.settings["model_kwargs"], layers.given.model_kwargs)
    defaults = {key: layout.settings[key] for key in ("mean", "std") if key in layout.settings}
    if source.crop_size and not layers.given.crop_size:  # a recipe may have one
        defaults["crop_size"] = source.crop_size
    layers = _replaced(layers, {"arch": layout.settings["arch"], "model_kwargs": words})
    return replace(layers, defaults={**defaults, **layers.defaults})


def for_trained(layers: ConfigLayers, trained: Checkpoint, world: World) -> ConfigLayers:
    """To resume or use `trained`. If it records its model, the repository that it began from may be gone."""
    arch = layers.given.arch
    name, began_from = repository_of_arch(arch), trained.settings.get("weights")
    if began_from in (repository_name(LOCAL + arch), name or ""):
        return _replaced(layers, {})
    try:
        return as_architecture(layers, world)  # it may be another model, which the weights then refuse
    except UnavailableError:
        if not trained.is_described:
            raise
    log.info("%s cannot be had, so the model is the one that %s records.", name, trained.origin)
    return _replaced(layers, {})


def _replaced(layers: ConfigLayers, settings: dict[str, object]) -> ConfigLayers:
    """With `settings` in the place of -a and --pretrained."""
    flags, file = (
        {name: value for name, value in layer.items() if name not in ("arch", "pretrained")}
        for layer in (layers.flags, layers.file)
    )
    return replace(layers, flags={**flags, "pretrained": False, **settings}, file=file)
