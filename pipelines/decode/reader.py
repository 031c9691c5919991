"""Reading one indexed image, from its own file or from a shard. Every failure names the image."""

import io
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from dali_imagenet.pipelines.decode.formats import (
    SIGNATURE_BYTES,
    TAIL_BYTES,
    Content,
    Pixels,
    UnreadableError,
    declared_size,
    decode,
    has_image_signature,
)
from dali_imagenet.pipelines.decode.orientation import turned
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explain_os_errors, raise_if_exhausted, retry
from dali_imagenet.utils.limits import MAX_FILE_BYTES, MIB, over_limit
from dali_imagenet.utils.terminal import escaped

Result = TypeVar("Result")

HEAD_BYTES = 4096  # enough for most headers
LARGE_FILE_BYTES = 64 * MIB  # more often a misnamed video or archive than an image


class DamagedPackError(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"The pack file {path} is damaged: {escaped(problem)}. Copy it again, or repeat the "
            "`dali-imagenet data pack` command that made it, which writes only what is damaged."
        )


class BadImageError(UserError):
    """One image cannot be used. The rest of the dataset can."""

    def __init__(self, image_id: int, where: str, reason: str) -> None:
        super().__init__(f"Cannot read {escaped(where)}: {reason}. Replace or remove it.")
        self.image_id, self.reason = int(image_id), reason


class _OpenFile:
    """A descriptor that is closed once no thread refers to it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class ImageReader:
    """Reads the images of an index by id. It is thread-safe."""

    def __init__(self, index: DatasetIndex) -> None:
        self.index = index
        self._root = os.fspath(index.root) + "/"
        self._checksums = index.extents.checksums if index.extents else None
        tables = index.extents.table_bytes if index.extents else None
        self.table_bytes = np.broadcast_to(np.int32(0), len(index)) if tables is None else tables
        self._pack_files: dict[int, _OpenFile] = {}
        shards = len(index.extents.files) if index.extents else 0
        self.descriptors = np.full(shards, -1, np.intc)  # of a pack's open files
        self.shard_sizes = np.zeros(shards, np.int64)  # as they were first seen

    def describe(self, image_id: int) -> str:
        path, extents = self.index.path(image_id), self.index.extents
        if extents is None or path.startswith(f"{extents.files[extents.spans[image_id, 0]]}/"):
            return self._root + path
        return f"{path} in {self._file(extents.spans[image_id, 0])}"

    def read(self, image_id: int) -> Content:
        """The image's stored bytes. From a pack they are verified, and from a shard their stamp is."""
        stored = self.read_with_table(image_id)
        return stored[: len(stored) - self.table_bytes.item(image_id)]

    def read_with_table(self, image_id: int) -> Content:
        """Like `read`, followed by the image's seek table if it has one."""
        if self.index.extents is None or self._checksums is None:
            content = self._from_file(image_id, _read_image)
            for start, end in reversed(self._gaps(image_id)):
                content = content[:start] + content[end:]
            self._check_stamp(image_id, content)
            return content
        number, start, end = self.index.extents.spans[image_id].tolist()
        stored = np.empty(end - start + self.table_bytes.item(image_id), np.uint8).data
        return self._from_pack(image_id, number, start, stored)

    def read_ends(self, image_id: int, head_bytes: int) -> tuple[bytes, bytes]:
        """The image's first `head_bytes` bytes and its last few. Both are the whole of a short file."""

        def ends(file: int, start: int, end: int) -> tuple[bytes, bytes]:
            head = _read_span(file, start, min(start + head_bytes, end))
            if len(head) == end - start:
                return head, head
            return head, _read_span(file, max(start, end - TAIL_BYTES), end)

        if self._gaps(image_id):
            whole = bytes(self.read(image_id))
            return whole, whole
        return self._from_file(image_id, ends)

    def byte_count(self, image_id: int) -> int:
        if self.index.extents is None:
            return self._from_file(image_id, lambda _, start, end: end - start)
        _, start, end = self.index.extents.spans[image_id].tolist()
        return end - start - sum(last - first for first, last in self._gaps(image_id))

    def version(self, image_id: int) -> tuple[int, ...]:
        """A value that changes when the image does."""
        if self._checksums is not None:
            return (self._checksums.item(image_id),)
        return self._from_file(image_id, lambda file, start, end: (end - start, os.fstat(file).st_mtime_ns))

    def stamp(self, image_id: int, head: Content = b"", tail: Content = b"") -> int:
        """A number that is cheap to get and changes with the image. It is never 0.

        A file's is made from its size and time. An image in a shard has no time of its own, so its stamp is
        made from its first and last bytes, which are passed in.
        """
        if self.index.extents is not None:
            digest = xxh3_64_intdigest(head[:HEAD_BYTES], xxh3_64_intdigest(tail[-TAIL_BYTES:]))
        else:
            try:
                status = os.stat(self._root + self.index.path(image_id))  # noqa: PTH116  (a Path is slow)
            except OSError:  # reading it says why
                return 1
            digest = xxh3_64_intdigest(b"%d %d" % (status.st_size, status.st_mtime_ns))
        return digest & 0xFFFF_FFFF | 1

    def pixels(self, image_id: int, content: Content | None = None) -> Pixels:
        """Decode the whole image with Pillow. Pass `content` if its bytes have been read already."""
        content = self.read(image_id) if content is None else content
        if self.index.is_raw:
            width, height = self.index.stored_size(image_id)
            pixels = np.frombuffer(content, np.uint8).reshape(height, width, 3)
        else:
            try:
                pixels = decode(content, self.index.pixel_rules)
            except UnreadableError as error:
                raise BadImageError(image_id, self.describe(image_id), str(error)) from None
            self._check_size(image_id, pixels.shape[1::-1])
        if self.index.is_turned(image_id):
            return turned(pixels, self.index.orientations.item(image_id))
        return pixels

    def check_header(self, image_id: int, content: Content | None = None) -> None:
        """Raise BadImageError if the file is unreadable, or is not an image of the indexed size."""
        content = self.read(image_id) if content is None else content
        if not self.index.is_raw:
            try:
                self._check_size(image_id, declared_size(content))
            except UnreadableError as error:
                raise BadImageError(image_id, self.describe(image_id), str(error)) from None

    def _gaps(self, image_id: int) -> list[tuple[int, int]]:
        """The ranges to leave out, counted from the image's start."""
        extents = self.index.extents
        if extents is None or not extents.gaps:
            return []
        number, start, _ = extents.spans[image_id].tolist()
        return [(first - start, last - start) for first, last in extents.gaps.get((number, start), ())]

    def _check_size(self, image_id: int, size: tuple[int, ...]) -> None:
        if tuple(size) != self.index.stored_size(image_id):
            reason = "changed since it was indexed; `dali-imagenet data check` indexes it anew"
            raise BadImageError(image_id, self.describe(image_id), reason)

    def _from_file(self, image_id: int, use_file: Callable[[int, int, int], Result]) -> Result:
        """Call `use_file` with a file descriptor, and the image's start and end in that file."""
        extents = self.index.extents

        def use_span(file: int, start: int, end: int) -> Result:
            if end - start > MAX_FILE_BYTES:
                raise UnreadableError(over_limit(MAX_FILE_BYTES))
            return use_file(file, start, end)

        def attempt() -> Result:
            if extents is None:
                with io.FileIO(self._root + self.index.path(image_id)) as file:
                    return use_span(file.fileno(), 0, file.seek(0, os.SEEK_END))
            number, start, end = extents.spans[image_id].tolist()
            with io.FileIO(self._file(number)) as file:  # not kept open: there can be thousands of shards
                try:
                    return use_span(file.fileno(), start, end)
                finally:  # afterwards, because the shard may be cut while it is being read
                    self._check_shard(number, os.fstat(file.fileno()), end)

        try:
            return retry(attempt)
        except UnreadableError as error:
            raise BadImageError(image_id, self.describe(image_id), str(error)) from None
        except OSError as error:
            raise_if_exhausted(error, f"read {escaped(self.describe(image_id))}")
            raise BadImageError(image_id, self.describe(image_id), error.strerror or str(error)) from None

    def _check_shard(self, number: int, status: os.stat_result, end: int) -> None:
        if status.st_size < end:
            raise UserError(f"The shard {escaped(self._file(number))} has been cut short. Copy it again.")
        # Not its time, because people touch their files to keep a scratch disk from purging them.
        if self.shard_sizes[number] not in (0, status.st_size):
            raise self._changed_shard(number)
        self.shard_sizes[number] = status.st_size

    def _check_stamp(self, image_id: int, content: Content) -> None:
        """A shard that was written anew has other images at the indexed places, with the wrong labels."""
        if self.index.extents is None or not (indexed := self.index.stamps.item(image_id)):
            return
        if self.stamp(image_id, content, content) != indexed:
            raise self._changed_shard(self.index.extents.spans[image_id, 0])

    def _changed_shard(self, number: int) -> UserError:
        return UserError(
            f"The shard {escaped(self._file(number))} has changed since it was indexed. Put the old one "
            "back, or index it anew with `dali-imagenet data check` and start again."
        )

    def _from_pack(self, image_id: int, number: int, start: int, content: memoryview) -> memoryview:
        """Fill `content`. A mapped shard that shrank or went stale would kill the process with SIGBUS."""

        def attempt() -> None:
            file, done = self._pack_file(number), 0
            try:
                while done < len(content):  # a network file system may answer in parts
                    if not (count := os.preadv(file.descriptor, [content[done:]], start + done)):
                        raise DamagedPackError(self._file(number), "it has been cut short")
                    done += count
            except OSError:
                self.descriptors[number] = -1
                self._pack_files.pop(number, None)  # a stale handle stays stale
                raise

        try:
            retry(attempt)
        except OSError:
            with explain_os_errors(f"read {self._file(number)}"):  # too slow to enter for each image
                raise
        assert self._checksums is not None
        if xxh3_64_intdigest(content) != self._checksums.item(image_id):
            raise DamagedPackError(
                self._file(number), f"the image {self.index.path(image_id)} fails its checksum"
            )
        return content

    def _pack_file(self, number: int) -> _OpenFile:
        file = self._pack_files.get(number)
        if file is None:
            file = self._pack_files.setdefault(number, _OpenFile(self._file(number)))
        self.descriptors[number] = file.descriptor
        return file

    def _file(self, number: int) -> Path:
        assert self.index.extents is not None
        return self.index.root / self.index.extents.files[number]


def _read_image(file: int, start: int, end: int) -> bytes:
    is_large = end - start > LARGE_FILE_BYTES
    if is_large and not has_image_signature(_read_span(file, start, start + SIGNATURE_BYTES)):
        raise UnreadableError("not an image")
    return _read_span(file, start, end)


def _read_span(file: int, start: int, end: int) -> bytes:
    content = os.pread(file, end - start, start)
    # A network file system may answer in parts.
    while len(content) < end - start:
        more = os.pread(file, end - start - len(content), start + len(content))
        if not more:
            break
        content += more
    return content
