"""What the MNIST and CIFAR readers have in common."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.utils.errors import UserError, first_line


class Split(NamedTuple):
    images: NDArray[np.uint8]  # N x H x W x RGB
    labels: NDArray[np.integer]


class SmallDataset(NamedTuple):
    name: str
    classes: list[str]
    splits: dict[str, Split]  # "train" and "val"; the published test set is the latter


def read_files(source: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """The wanted files by bare name, gunzipped: from an archive, or a folder and the archives in it."""
    found: dict[str, bytes] = {}

    def take(name: str, read: Callable[[], bytes]) -> None:
        bare = PurePosixPath(name).name.removesuffix(".gz")
        if is_wanted(bare):
            content = read()
            content = (
                gzip.decompress(content) if name.endswith(".gz") and content[:2] == b"\x1f\x8b" else content
            )
            if found.setdefault(bare, content) != content:
                raise UserError(
                    f"{source} holds two different files named {bare}. Name one dataset's folder."
                )

    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        try:
            if path.is_dir() or path.name.startswith("._"):
                continue
            if path.name.endswith((".tar", ".tar.gz", ".tgz")):
                with tarfile.open(path) as archive:
                    for member in archive:
                        if member.isfile() and (file := archive.extractfile(member)):
                            take(member.name, file.read)
            elif path.suffix == ".zip":
                with zipfile.ZipFile(path) as zipped:
                    for entry in zipped.infolist():
                        if not entry.is_dir():
                            take(entry.filename, partial(zipped.read, entry))
            else:
                take(path.name, path.read_bytes)
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}. Download it again.") from None
    return found
