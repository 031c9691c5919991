"""Reading an indexed image, from its own file or from a shard. Every failure names the image."""

import io
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from dali_imagenet.pipelines.decode.formats import TAIL_BYTES, Content, Pixels, UnreadableError, decode
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explain_os_errors, raise_if_exhausted, retry

Result = TypeVar("Result")


class DamagedPackError(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"The pack file {path} is damaged: {problem}. Copy it again, or repeat the "
            "`dali-imagenet data pack` command that made it, which writes only what is damaged."
        )


class BadImageError(UserError):
    """One image cannot be used. The rest of the dataset can."""

    def __init__(self, image_id: int, where: str, reason: str) -> None:
        super().__init__(f"Cannot read {where}: {reason}. Replace or remove it.")
        self.image_id, self.reason = int(image_id), reason


class ImageReader:
    """Reads the images of an index by id. It is thread-safe."""

    def __init__(self, index: DatasetIndex) -> None:
        self.index = index
        self._root = os.fspath(index.root) + "/"
        self._checksums = index.extents.checksums if index.extents else None
        self._maps: dict[int, mmap.mmap] = {}

    def describe(self, image_id: int) -> str:
        if self.index.extents is None or not self.index.is_pack:
            return self._root + self.index.path(image_id)
        return f"{self.index.path(image_id)} in {self._file(self.index.extents.spans[image_id, 0])}"

    def read(self, image_id: int) -> Content:
        """The image's stored bytes. From a pack, they are verified and not copied."""
        if self.index.extents is None or self._checksums is None:
            return self._from_file(image_id, _read_span)
        number, start, end = self.index.extents.spans[image_id].tolist()
        content = memoryview(self._mapped(number, end))[start:end]
        if xxh3_64_intdigest(content) != self._checksums.item(image_id):
            raise DamagedPackError(
                self._file(number), f"the image {self.index.path(image_id)} fails its checksum"
            )
        return content

    def read_ends(self, image_id: int, head_bytes: int) -> tuple[bytes, bytes]:
        """The image's first `head_bytes` bytes and its last few. Both are the whole of a short file."""

        def ends(file: int, start: int, end: int) -> tuple[bytes, bytes]:
            head = _read_span(file, start, min(start + head_bytes, end))
            if len(head) == end - start:
                return head, head
            return head, _read_span(file, max(start, end - TAIL_BYTES), end)

        return self._from_file(image_id, ends)

    def byte_count(self, image_id: int) -> int:
        if self.index.extents is None:
            return self._from_file(image_id, lambda _, start, end: end - start)
        _, start, end = self.index.extents.spans[image_id].tolist()
        return end - start

    def prefetch(self, ids: list[int]) -> None:
        """Ask the OS to read a batch from a pack all at once, instead of one page fault at a time."""
        if self.index.extents is None or self._checksums is None:
            return
        spans = self.index.extents.spans[ids].tolist()
        for number, start, end in spans:
            page = start - start % mmap.PAGESIZE
            self._mapped(number, end).madvise(mmap.MADV_WILLNEED, page, end - page)
        for number in {span[0] for span in spans}:
            # Reading past the end of a mapped file that has shrunk would kill the process.
            if self._maps[number].size() < len(self._maps[number]):
                raise self._truncated_error(number)

    def version(self, image_id: int) -> tuple[int, ...]:
        """A value that changes when the image does."""
        if self._checksums is not None:
            return (self._checksums.item(image_id),)
        return self._from_file(image_id, lambda file, start, end: (end - start, os.fstat(file).st_mtime_ns))

    def pixels(self, image_id: int, content: Content | None = None) -> Pixels:
        """Decode the whole image with Pillow. Pass `content` if its bytes have been read already."""
        content = self.read(image_id) if content is None else content
        width, height = self.index.sizes[image_id].tolist()
        if self.index.is_raw:
            return np.frombuffer(content, np.uint8).reshape(height, width, 3)
        try:
            pixels = decode(content)
        except UnreadableError as error:
            raise BadImageError(image_id, self.describe(image_id), str(error)) from None
        if pixels.shape[:2] != (height, width):
            reason = "changed since it was indexed; `dali-imagenet data check` indexes it anew"
            raise BadImageError(image_id, self.describe(image_id), reason)
        return pixels

    def _from_file(self, image_id: int, use_file: Callable[[int, int, int], Result]) -> Result:
        """Call `use_file` with a file descriptor, and the image's start and end in that file."""
        extents = self.index.extents

        def attempt() -> Result:
            if extents is None:
                with io.FileIO(self._root + self.index.path(image_id)) as file:
                    return use_file(file.fileno(), 0, file.seek(0, os.SEEK_END))
            number, start, end = extents.spans[image_id].tolist()
            with io.FileIO(self._file(number)) as file:  # not kept open: there can be thousands of shards
                return use_file(file.fileno(), start, end)

        try:
            return retry(attempt)
        except OSError as error:
            raise_if_exhausted(error, f"read {self.describe(image_id)}")
            raise BadImageError(image_id, self.describe(image_id), error.strerror or str(error)) from None

    def _mapped(self, number: int, end: int) -> mmap.mmap:
        if number not in self._maps:
            path = self._file(number)
            with explain_os_errors(f"read {path}"), retry(lambda: path.open("rb")) as file:
                if not os.fstat(file.fileno()).st_size:
                    raise self._truncated_error(number)
                self._maps.setdefault(number, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if len(self._maps[number]) < end:
            raise self._truncated_error(number)
        return self._maps[number]

    def _truncated_error(self, number: int) -> UserError:
        return DamagedPackError(self._file(number), "it has been cut short")

    def _file(self, number: int) -> Path:
        assert self.index.extents is not None
        return self.index.root / self.index.extents.files[number]


def _read_span(file: int, start: int, end: int) -> bytes:
    content = os.pread(file, end - start, start)
    # A network file system may answer in parts.
    while len(content) < end - start:
        more = os.pread(file, end - start - len(content), start + len(content))
        if not more:
            break
        content += more
    return content
