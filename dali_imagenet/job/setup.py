"""From settings to a job that is ready to run. The checks happen here, before any file is touched."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dali_imagenet.config.layers import Layers
from dali_imagenet.config.options import Config
from dali_imagenet.job.dataset import Dataset, find_data, open_dataset, synthetic_dataset
from dali_imagenet.job.folder import check_writable, find_resumed, run_folder
from dali_imagenet.job.loading import Loaders, make_loaders
from dali_imagenet.job.model import build_model, check_input, choose_preprocessing, read_weights_file
from dali_imagenet.launch.devices import claim_device
from dali_imagenet.launch.numa import bind_to_gpu
from dali_imagenet.launch.process_group import check_rank_counts
from dali_imagenet.launch.tuning import repeatable, tune_for_speed
from dali_imagenet.models.registry import fetch_pretrained, find_architecture
from dali_imagenet.parallel.world import World
from dali_imagenet.precision.modes import Precision, choose_precision
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

# What a model's weights presuppose, and so what --weights takes from one of our checkpoints.
_TRAVELS_WITH_WEIGHTS = ("arch", "crop_size", "val_size", "interpolation", "mean", "std")


@dataclass(frozen=True)
class Job:
    config: Config  # with every default resolved
    folder: Path
    resumed: Checkpoint | None
    dataset: Dataset
    device: torch.device
    precision: Precision
    model: nn.Module
    loaders: Loaders


def set_up(layers: Layers, world: World, lasting: ExitStack) -> Job:
    """`lasting` takes what must be undone when the job ends."""
    config, resumed, source = _settle_config(layers, world)
    check_rank_counts(config.nworkers, config.nwpernode, world)
    architecture = find_architecture(config.arch)
    data = None if config.synthetic else find_data(config, resumed)
    folder = run_folder(config, resumed)
    if world.is_leader:
        _check_outputs(config, folder)

    lasting.enter_context(repeatable(config.deterministic))
    device = claim_device(config.device, world)
    tune_for_speed(device)
    bind_to_gpu(device)
    precision = _choose_precision(config, device)
    images = choose_preprocessing(config, architecture)
    if source is None and config.pretrained:
        source = world.from_leader(lambda: fetch_pretrained(architecture, images.crop_size))

    if data is None:
        dataset = synthetic_dataset(config, world, device.type == "cuda")
    else:
        # A resumed run's class map lives on in its checkpoint; the file is read only if it is named again.
        labelling = replace(config, class_map=layers.merge().class_map)
        dataset = open_dataset(labelling, data, source, resumed is not None, world)
    loaders = make_loaders(config, dataset, images, world, device, precision.input_dtype)
    model = build_model(config, architecture, images.crop_size, dataset, source, resumed is not None)
    smallest_batch = min(loaders.train.shard.step_batch_sizes()) if loaders.train else 1
    check_input(model, architecture, images.crop_size, smallest_batch, loaders.train is not None)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    paths = {"data": data, "checkpoint": folder, "class_map": config.class_map, "weights": config.weights}
    absolute: dict[str, Any] = {
        name: Path(path).expanduser().absolute() for name, path in paths.items() if path
    }
    config = replace(config, **asdict(images), **absolute, precision=precision.name)
    return Job(config, folder, resumed, dataset, device, precision, model, loaders)


def _settle_config(layers: Layers, world: World) -> tuple[Config, Checkpoint | None, Checkpoint | None]:
    """Return the settings, the resumed checkpoint, and the file that the weights come from."""
    given = layers.merge()
    resumed = world.from_leader(lambda: find_resumed(given))
    if resumed and not resumed.is_ours and not given.evaluate:
        raise UserError(
            f"{resumed.origin} is not a full checkpoint of dali-imagenet. It can be evaluated, but not "
            f"resumed. To train on from its weights, use --weights {resumed.origin} "
            f"--start-epoch {resumed.content.get('epoch', 'N')}."
        )
    if resumed and given.synthetic and not resumed.settings.get("synthetic"):
        raise UserError(
            f"--synthetic would train the run of {resumed.origin} on noise. Use --weights instead."
        )
    if resumed:
        return layers.merge(resumed.settings), resumed, resumed
    source = world.from_leader(lambda: read_weights_file(given))
    if given.evaluate and not (source or given.pretrained):
        raise UserError("There are no weights to evaluate. Give --resume, --weights or --pretrained.")
    stored = source.settings if source else {}
    if stored.get("arch") != {**layers.file, **layers.flags}.get("arch", stored.get("arch")):
        stored = {}
    presupposed = {name: stored[name] for name in _TRAVELS_WITH_WEIGHTS if name in stored}
    return layers.merge(beneath=presupposed), None, source


def _check_outputs(config: Config, folder: Path) -> None:
    check_writable(folder, "-c")
    if config.predictions:
        predictions = Path(config.predictions).expanduser()
        if predictions.is_dir():
            raise UserError(
                f"--predictions names the folder {predictions}. Give a file, such as predictions.csv."
            )
        check_writable(predictions.parent, "--predictions")


def _choose_precision(config: Config, device: torch.device) -> Precision:
    static_scale = None if config.dynamic_loss_scale else config.static_loss_scale
    precision = choose_precision(config.precision, device, static_scale)
    if static_scale and precision.name not in ("fp16", "amp"):
        log.warning("--static-loss-scale has no effect in %s.", precision.name)
    return precision
