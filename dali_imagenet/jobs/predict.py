"""A trained model's logits for loose image files, made as validation makes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.doctor.decoding import DecodingMode, trusted_mode
from dali_imagenet.engine.task import scores
from dali_imagenet.launch.devices import claim_device
from dali_imagenet.openset.methods import OpenSetModel
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import choose_backend, val_loader
from dali_imagenet.pipelines.probing import probe_unknown
from dali_imagenet.pipelines.sources.folders import Tree
from dali_imagenet.pipelines.team import Solo
from dali_imagenet.precision.modes import choose_precision
from dali_imagenet.results.trained import Trained
from dali_imagenet.run_dir.paths import OPEN_SET_MODEL
from dali_imagenet.utils.errors import UserError

_MOST_AT_ONCE = 64


def image_files(names: Sequence[str]) -> list[str]:
    """A folder stands for the images in it, at any depth."""
    files = []
    for name in names:
        path = Path(name).expanduser()
        found = (
            [str(path / file) for file in Tree(path, images_only=True).files()]
            if path.is_dir()
            else [str(path)]
        )
        if not found:
            raise UserError(f"There are no images in {path}.")
        files += found
    return files


def open_set_model(place: str, trained: Trained) -> OpenSetModel:
    """`place` is the file, or the folder that `openset` wrote it to."""
    path = Path(place).expanduser()
    path = path / OPEN_SET_MODEL if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no {path}. `dali-imagenet openset` writes it.")
    return OpenSetModel.load(path, trained.model)


def logits_of_files(trained: Trained, files: Sequence[str]) -> Iterator[tuple[str, Tensor | str]]:
    """Each file with its logits, or with why it cannot be read. Those come last."""
    root = Path(Path.cwd().anchor)
    paths = [str(Path(file).absolute().relative_to(root)) for file in files]
    index = DatasetIndex.of(root, ["any"], paths, None, [0] * len(paths))
    faults = probe_unknown(index, Solo())
    sound, unscored = np.flatnonzero(index.sizes[:, 0]), set(range(len(files)))
    for ids, logits in _batches(trained, index.subset(sound)) if len(sound) else ():
        for number, row in zip(sound[ids.numpy()].tolist(), logits, strict=True):
            unscored.remove(number)
            yield files[number], row
    yield from ((files[number], faults.get(number, "it cannot be decoded")) for number in sorted(unscored))


@torch.no_grad()
def _batches(trained: Trained, index: DatasetIndex) -> Iterator[tuple[Tensor, Tensor]]:
    config = trained.config
    assert config.crop_size and config.val_size and config.interpolation and config.mean and config.std
    device = claim_device(config.device, World())
    precision = choose_precision(config.precision, device)
    precision.attach(trained.model.to(device), None)
    backend = choose_backend(config.loader)
    if device.type == "cuda":
        on_cpu = DecodingMode(backend, on_gpu=False)
        backend = trusted_mode(on_cpu, config.loader == "auto", device, World(), lambda: False).backend
    loader = val_loader(
        index,
        min(config.batch_size, _MOST_AT_ONCE),
        config.val_crop_size or config.crop_size,
        config.val_size,
        device=device,
        backend=backend,
        dtype=precision.input_dtype,
        interpolation=config.interpolation,
        mean=config.mean,
        std=config.std,
        dali_cpu=True,  # too few images to gain from the GPU's decoder
        max_bad_files="100%",
    )
    for images, _, ids in loader:
        with precision.autocast():
            logits = scores(trained.model, images, config.val_flip)
        yield ids, logits.cpu()
