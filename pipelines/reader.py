"""Reading an indexed image, from its own file or from a shard. Every failure names the image."""

import io
import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from xxhash import xxh3_64_intdigest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.packs.manifest import DamagedPackError
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.files import explaining_os_errors

Pixels = NDArray[np.uint8]
"""Height x width x RGB."""


class ImageReader:
    """For any number of threads."""

    def __init__(self, index: DatasetIndex) -> None:
        self.index = index
        self._root = os.fspath(index.root) + "/"
        self._maps: dict[int, mmap.mmap] = {}

    def describe(self, image_id: int) -> str:
        path, extents = self.index.path(image_id), self.index.extents
        if extents is None:
            return self._root + path
        return f"{path} in {self._file(extents.spans[image_id, 0])}"

    def read(self, image_id: int) -> bytes | memoryview:
        """The stored bytes. From a shard they are checked, and not copied."""
        extents = self.index.extents
        if extents is None:
            path = self._root + self.index.path(image_id)
            with explaining_os_errors(f"read the image {path}"), io.FileIO(path) as file:
                return file.readall()
        number, start, end = extents.spans[image_id].tolist()
        content = memoryview(self._mapped(number, end))[start:end]
        if xxh3_64_intdigest(content) != extents.checksums.item(image_id):
            fault = f"the image {self.index.path(image_id)} fails its checksum"
            raise DamagedPackError(self._file(number), fault)
        return content

    def announce(self, ids: list[int]) -> None:
        """Before a batch: have the system fetch it from disk all at once, not one page fault at a time."""
        if (extents := self.index.extents) is None:
            return
        spans = extents.spans[ids].tolist()
        for number, start, end in spans:
            page = start - start % mmap.PAGESIZE
            self._mapped(number, end).madvise(mmap.MADV_WILLNEED, page, end - page)
        for number in {span[0] for span in spans}:
            if self._maps[number].size() < len(
                self._maps[number]
            ):  # touching the rest would kill the process
                raise self._cut_short(number)

    def version(self, image_id: int) -> tuple[int, ...]:
        """Changes if the image does."""
        if self.index.extents is not None:
            return (self.index.extents.checksums.item(image_id),)
        with explaining_os_errors(f"read the image {self.describe(image_id)}"):
            status = (self.index.root / self.index.path(image_id)).stat()
        return status.st_size, status.st_mtime_ns

    def pixels(self, image_id: int, content: bytes | memoryview | None = None) -> Pixels:
        """The whole image as Pillow reads it. `content` saves reading it again."""
        content = self.read(image_id) if content is None else content
        width, height = self.index.sizes[image_id].tolist()
        if self.index.is_raw:
            return np.frombuffer(content, np.uint8).reshape(height, width, 3)
        try:
            with Image.open(io.BytesIO(content)) as image:
                pixels = np.asarray(image.convert("RGB"))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            fault = "not an image" if isinstance(error, UnidentifiedImageError) else first_line(error)
            raise UserError(
                f"Cannot decode {self.describe(image_id)}: {fault}. Replace or remove it."
            ) from None
        if pixels.shape[:2] != (height, width):
            raise UserError(
                f"{self.describe(image_id)} was replaced during the run. Start again with --resume."
            )
        return pixels

    def _mapped(self, number: int, end: int) -> mmap.mmap:
        if number not in self._maps:
            path = self._file(number)
            with explaining_os_errors(f"read {path}"), path.open("rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    raise self._cut_short(number)
                self._maps.setdefault(number, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if len(self._maps[number]) < end:
            raise self._cut_short(number)
        return self._maps[number]

    def _cut_short(self, number: int) -> UserError:
        return DamagedPackError(self._file(number), "it has been cut short")

    def _file(self, number: int) -> Path:
        assert self.index.extents is not None
        return self.index.root / self.index.extents.files[number]
