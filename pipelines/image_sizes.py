"""Each image's width and height, read from its header once and then from a cache."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from tqdm import tqdm

from dali_imagenet.utils.errors import UserError, first_few, first_line
from dali_imagenet.utils.files import cache_folder, replacing

log = logging.getLogger(__name__)

_DALI_FORMATS = {"JPEG", "MPO", "PNG", "BMP", "WEBP", "TIFF", "PPM", "JPEG2000"}
_THREADS = 16  # no gain on a local disk, but a network file system answers them side by side
_FILES_PER_TASK = 256


def image_sizes(root: Path, paths: Sequence[str], fingerprint: str) -> NDArray[np.int32]:
    """N x (width, height). `fingerprint` must change whenever any of the files does."""
    cached = cache_folder() / f"sizes-{fingerprint[:32]}.npy"
    with suppress(OSError, ValueError, EOFError):  # a missing or damaged cache is made again
        sizes = np.load(cached)
        if sizes.shape == (len(paths), 2):
            return sizes
    sizes = _read_headers(root, paths)
    try:
        with replacing(cached) as scratch, scratch.open("wb") as file:
            np.save(file, sizes)
    except UserError as error:
        log.warning("%s The next run will read the headers again; XDG_CACHE_HOME moves the cache.", error)
    return sizes


def _read_headers(root: Path, paths: Sequence[str]) -> NDArray[np.int32]:
    log.info("Reading the headers of %d images in %s, once.", len(paths), root)
    tasks = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = chain.from_iterable(pool.map(lambda task: [_size_or_fault(root / p) for p in task], tasks))
        found = list(tqdm(results, total=len(paths), unit="img", delay=1, leave=False, disable=None))
    faults = [f"{path} ({fault})" for path, fault in zip(paths, found, strict=True) if isinstance(fault, str)]
    if faults:
        raise UserError(f"Cannot read images in {root}: {first_few(faults, 10)}. Replace or remove them.")
    return np.array(found, np.int32)


def _size_or_fault(path: Path) -> tuple[int, int] | str:
    try:
        with Image.open(path) as image:
            return image.size if image.format in _DALI_FORMATS else f"DALI cannot decode {image.format}"
    except UnidentifiedImageError:
        return "not an image"
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        return first_line(error)
