"""The class-folder layout: SPLIT/CLASS/**/IMAGE."""

import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from dali_imagenet.pipelines.image_sizes import image_sizes
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import explaining_os_errors

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2", ".gif")


def scan_class_folders(root: Path) -> DatasetIndex:
    classes = class_folders(root)
    _check_loose_images(root, classes)

    paths: list[str] = []
    labels: list[int] = []
    fingerprint = hashlib.sha256()
    for label, name in enumerate(classes):  # threads made this three times slower, contending for the GIL
        files = sorted(_walk(root, name))
        paths += [path for path, _, _ in files]
        labels += [label] * len(files)
        fingerprint.update(ascii(files).encode())
    if not paths:
        raise UserError(f"{root} has no images. Each class needs a folder of them, as in CLASS/photo.jpg.")
    return DatasetIndex.of(root, classes, paths, image_sizes(root, paths, fingerprint.hexdigest()), labels)


def class_folders(root: Path) -> list[str]:
    return sorted(entry.name for entry in _entries(root) if entry.is_dir())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with explaining_os_errors(f"list the folder {folder}"), os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()


def _walk(root: Path, folder: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, int, int]]:
    """(path, bytes, modification time) of every image under root/folder."""
    real_folder = (root / folder).resolve()
    if real_folder in (*above, root.resolve()):  # a symlink that leads back up
        return
    for entry in _entries(root / folder):
        if entry.is_dir():
            yield from _walk(root, f"{folder}/{entry.name}", (*above, real_folder))
        elif _is_image(entry):
            try:
                status = entry.stat()
            except OSError as error:
                raise UserError(f"Cannot read the image {entry.path}: {error.strerror}.") from error
            yield f"{folder}/{entry.name}", status.st_size, status.st_mtime_ns


def _check_loose_images(root: Path, classes: list[str]) -> None:
    loose = sorted(entry.name for entry in _entries(root) if _is_image(entry))
    if loose and not classes:
        raise UserError(
            f"{root} holds images but no class folders, so they have no labels. "
            f"Sort them into one folder for each class, as in {root}/CLASS/{loose[0]}."
        )
    if loose:
        log.warning("Images outside any class folder of %s are not used: %s.", root, first_few(loose))
