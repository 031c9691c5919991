"""What the formats that keep many images in one file share: listing in parallel, and unpacking once."""

import errno
import logging
import math
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from dali_imagenet.pipelines.index import BadFile, DatasetIndex, Extents
from dali_imagenet.pipelines.sources.shard_names import missing_shards
from dali_imagenet.pipelines.sources.shard_search import shards_beside
from dali_imagenet.pipelines.sources.split import ReadOptions, Split
from dali_imagenet.pipelines.threads import map_with_progress, run_with_progress
from dali_imagenet.utils.errors import UserError, first_few, shortened
from dali_imagenet.utils.files import (
    atomic_write,
    check_free_space,
    exclusive_folder,
    explain_os_errors,
    make_private_folder,
    own_folder,
    raise_if_exhausted,
    remove_partial_files,
    retry,
    temporary_cache_folder,
    utf8_name,
    write_atomic,
)

log = logging.getLogger(__name__)

NO_CLASS = "any"  # the one class of images that are listed without their labels
_COMPLETE = ".complete"  # marks copies in the temporary folder that later runs are to use
_FILES_SAMPLED, _PIECES_SAMPLED, _PIECE_BYTES = 8, 8, 4096


class DamagedShardError(UserError):
    def __init__(self, path: object, problem: str) -> None:
        super().__init__(f"The shard {path} is cut short or damaged: {shortened(problem)}. Copy it again.")


class NoImagesError(UserError):
    """A file has the name of a shard, but holds something else, such as a table or text."""


class _NoRoomError(UserError):
    """A place cannot take the plain copies."""


def allow_missing(
    problems: Sequence[str], options: ReadOptions, advice: str = "Copy what is missing"
) -> tuple[str, ...]:
    """Refuse a split that lacks some of its data. If the user allows that, return notes that say so."""
    if problems and not options.allow_missing_shards:
        raise UserError(f"{problems[0]} {advice}, or use only this part with --allow-missing-shards.")
    return tuple(f"{problem} Only this part is used, as --allow-missing-shards asks." for problem in problems)


class Records:
    """The images of one shard, in a few arrays. An object for each would take ten times the memory."""

    def __init__(self, shard: str) -> None:
        """`shard` is its path below the split's root."""
        self.shard, self.paths = shard, bytearray()
        self.rows = array("q")  # for each image: the length of its path, its start and end, its label's code
        self.codes: dict[Hashable, int] = {}  # by label, which is None for an image without one
        self.gaps: dict[int, list[tuple[int, int]]] = {}  # by the image's start
        self.bad: list[BadFile] = []
        self.missing: list[str] = []  # sentences on what the shard should hold, and does not

    def add(self, name: str, start: int, end: int, label: Hashable) -> None:
        path = os.fsencode(f"{self.shard}/{name}")
        self.paths += path
        self.rows.extend((len(path), start, end, self.codes.setdefault(label, len(self.codes))))

    def skip(self, name: str, reason: str) -> None:
        self.bad.append(BadFile(f"{self.shard}/{name}", reason))


class RecordNames:
    """Gives each record of a shard a name of its own, from the file name that it may have stored."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def of(self, row: int, stored: str | None) -> str:
        name = (stored or "").replace("\\", "/").rpartition("/")[2].lstrip(".") or f"{row}.jpg"
        if name in self._taken:
            return f"{row}/{name}"
        self._taken.add(name)
        return name


class Shards(ABC):
    """A split in a few large files in one folder or below it, as a Source.

    Images are read where they lie. If a shard is compressed, that is in a plain copy, which `unpack` makes.
    Only their owner can read the copies. They go to the temporary folder if their own place cannot take them.
    """

    def __init__(self, files: Sequence[Path], split: Split, with_labels: bool = True) -> None:
        self.files, self.split, self.with_labels = files, split, with_labels
        self.folder = Path(os.path.commonpath([file.parent for file in files]))

    @staticmethod
    @abstractmethod
    def is_shard(name: str) -> bool:
        """Whether a file's name, in lower case, is that of a shard of this format."""

    @abstractmethod
    def list_shard(self, path: Path, file: IO[bytes]) -> Records:
        """List `path`, which is one of `files`. `file` is the shard or its plain copy."""

    @abstractmethod
    def classify(self, labels: list[Any]) -> DatasetIndex:
        """An index with one row for each of these distinct labels, and with `label_origin`."""

    def unpacked_size(self, path: Path) -> int | None:
        """An estimate. None if the shard can be read in place."""
        return None

    def unpack_shard(self, path: Path, target: Path) -> None:
        raise NotImplementedError

    def companions(self) -> list[Path]:
        """The other files that the listing depends on."""
        return []

    @cached_property
    def root(self) -> Path:
        if not self._compressed:
            return self.folder
        usual = own_folder(self.split.options.unpack_to.absolute() / "unpacked") / self._copies_name
        with suppress(OSError):
            if (self._spare_root() / _COMPLETE).exists():
                return self._spare_root()
        return usual

    def plain(self, original: Path) -> Path:
        """Where a shard's images are read."""
        return self.root / self.name_of(original)

    def name_of(self, path: Path) -> str:
        """The name of one of `files` in the index."""
        return str(path.relative_to(self.folder))

    def described(self, kind: str) -> str:
        """Such as "3 Parquet shards", or the name of the only one."""
        return self.files[0].name if len(self.files) == 1 else f"{len(self.files)} {kind} shards"

    def fingerprint(self) -> str:
        options = self.split.options
        reading = (self.split.names, options.text_encoding, options.labels_from, options.label_column)
        # An index of a part must not be found by a run that does not allow one.
        return self._digest([*self.files, *self.companions()], reading, options.allow_missing_shards)

    def unpack(self) -> None:
        """Make the plain copies that are missing. Of several processes that ask at once, one does."""
        self.missing_notes()  # refuses before the long work, and whatever the cache holds
        if not self._compressed:
            return
        try:
            self._unpack_all()
        except _NoRoomError as error:
            if self.root == self._spare_root():
                raise
            self.root = self._spare_root()
            try:
                self._unpack_all()
            except _NoRoomError:
                raise error from None
            (self.root / _COMPLETE).touch()
            log.warning("%s Meanwhile the plain copies are in %s.", error, self.root)

    def images(self) -> DatasetIndex:
        """Every image, whether or not it has a label."""
        index, _ = type(self)(self.files, self.split, with_labels=False).scan()
        return replace(index, classes=(NO_CLASS,), labels=np.zeros_like(index.labels))

    def listing(self) -> DatasetIndex:
        index, labels = self.scan()
        known = [label for label in labels if label is not None]
        if not known:
            raise UserError(self.why_unlabelled(index))
        classes = self.classify(known)
        row_of_code = np.full(len(labels), -1)
        row_of_code[[label is not None for label in labels]] = np.arange(len(known))
        rows = row_of_code[index.labels]  # of `classes`
        unlabelled = (BadFile(index.path(i), "no label") for i in np.flatnonzero(rows < 0).tolist())
        kept, rows = np.flatnonzero(rows >= 0), rows[rows >= 0]
        return replace(
            index.subset(kept),
            labels=classes.labels[rows],
            tags=None if classes.tags is None else classes.tags.subset(rows),
            classes=classes.classes,
            is_numbered=classes.is_numbered,
            numbers=classes.numbers,
            bad_files=(*index.bad_files, *unlabelled),
            notes=(*index.notes, *classes.notes),
            label_origin=classes.label_origin,
        )

    def scan(self) -> tuple[DatasetIndex, list[Any]]:
        """An index without classes, whose labels are positions in the list of the shards' own labels."""
        codes: dict[Hashable, int] = {}
        gaps: dict[tuple[int, int], list[tuple[int, int]]] = {}
        paths, tables, bad, missing = [], [], [], []
        for number, found in enumerate(map_with_progress(self._list, self.files, "listing", chunk_size=1)):
            table = np.array(found.rows, np.int64).reshape(-1, 4)
            own_codes = np.array([codes.setdefault(label, len(codes)) for label in found.codes], np.int64)
            table[:, 3] = own_codes[table[:, 3]]
            tables.append(table)
            paths.append(found.paths)
            gaps |= {(number, start): ranges for start, ranges in found.gaps.items()}
            bad += found.bad
            missing += found.missing
        files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        lengths, starts, ends, labels = (np.concatenate([t[:, i] for t in tables]) for i in range(4))
        tables.clear()
        path_ends = lengths.cumsum()
        index = DatasetIndex(
            self.root,
            classes=(),
            path_bytes=b"".join(paths),
            path_spans=np.column_stack([path_ends - lengths, path_ends]),
            sizes=np.zeros((len(labels), 2), np.int32),
            labels=labels.astype(np.int32),
            needs_pillow=np.zeros(len(labels), bool),
            extents=replace(self.extents(np.column_stack([files, starts, ends])), gaps=gaps),
            bad_files=tuple(bad),
            notes=(*self.missing_notes(), *allow_missing(missing, self.split.options)),
        )
        return index, list(codes)

    def missing_notes(self) -> tuple[str, ...]:
        return allow_missing(self._missing, self.split.options)

    def extents(self, spans: Any) -> Extents:
        return Extents(tuple(map(self.name_of, self.files)), spans, is_unpacked=bool(self._compressed))

    def why_unlabelled(self, index: DatasetIndex) -> str:
        shards = first_few(list(map(self.name_of, self.files)), 1)
        if not len(index):
            found = f": {first_few(index.bad_files)}" if index.bad_files else ""
            return f"There is no image with a label in {self.folder}/{shards}{found}."
        return (
            f"The images in {self.folder}/{shards} have no labels, as is usual for a test set, so they "
            "cannot be trained on or scored. `dali-imagenet predict` names their classes."
        )

    @cached_property
    def _missing(self) -> list[str]:
        name = self.files[0].name.lower()
        if len(self.files) == 1 and self.split.names[0] in (name, name.partition(".")[0]):
            return []  # one shard was asked for

        @cache
        def find_others() -> list[Path]:
            splits = (shards_beside(self.split, name, self.is_shard) for name in ("train", "val", "test"))
            return sorted({file for files in splits for file in files} - set(self.files))

        return missing_shards(self.files, find_others)

    @cached_property
    def _compressed(self) -> dict[Path, int]:
        def size_of(path: Path) -> int | None:
            with explain_os_errors(f"read {path}"):
                return retry(lambda: self.unpacked_size(path))

        sizes = map_with_progress(size_of, self.files, "opening", chunk_size=1)
        return {path: size for path, size in zip(self.files, sizes, strict=True) if size is not None}

    @cached_property
    def _copies_name(self) -> str:
        return f"{self.folder.name}-{self._digest(self.files)}"

    def _spare_root(self) -> Path:
        """It depends on the usual place, so that a run that names another tries that one."""
        place = xxh3_64_hexdigest(os.fsencode(self.split.options.unpack_to.absolute()))
        return temporary_cache_folder() / f"unpacked-{place}" / self._copies_name

    def _unpack_all(self) -> None:
        try:
            make_private_folder(self.root.parent)
            with exclusive_folder(self.root):
                self._unpack_missing()
        except OSError as error:
            raise_if_exhausted(error, f"write in {self.root.parent}")
            raise _NoRoomError(
                f"Cannot write in {self.root.parent} (--stage-to or --index-cache names another place): "
                f"{error.strerror or error}."
            ) from error

    def _unpack_missing(self) -> None:
        copies = {path: self.plain(path) for path in self.files}
        for folder in {copy.parent for copy in copies.values()}:
            folder.mkdir(parents=True, exist_ok=True)
            remove_partial_files(folder)
        for path, link in copies.items():
            if path not in self._compressed and link.resolve() != path.resolve():
                link.unlink(missing_ok=True)
                link.symlink_to(path)
        missing = [path for path in self._compressed if not _is_whole(copies[path])]
        if not missing:
            return
        needed = sum(self._compressed[path] for path in missing)
        advice = "Free some space, or name another place with --stage-to."
        try:
            check_free_space(self.root, needed, f"Unpacking the compressed shards of {self.folder}", advice)
        except UserError as error:
            raise _NoRoomError(str(error)) from None
        log.info(
            "%d compressed shard(s) of %s cannot be read at random. Unpacking them, once, to %s (%s).",
            len(missing),
            self.folder,
            self.root,
            tqdm.format_sizeof(needed, "B"),
        )
        try:
            run_with_progress(self._unpack_one, missing, "unpacking", chunk_size=1)
        except UserError as error:
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            for path in missing:  # the disk may be needed for checkpoints
                copies[path].unlink(missing_ok=True)
            raise _NoRoomError(f"{error} {advice}") from error

    def _unpack_one(self, path: Path) -> None:
        with atomic_write(self.plain(path), private=True) as temporary:
            with utf8_name(temporary) as name:  # pyarrow takes no other
                self.unpack_shard(path, name)
            write_atomic(_size_file(self.plain(path)), str(temporary.stat().st_size), private=True)

    def _list(self, original: Path) -> Records:
        path = self.plain(original)

        def attempt() -> Records:
            with path.open("rb") as file:
                records = self.list_shard(original, file)
                if not os.fstat(file.fileno()).st_size:
                    records.missing.append(f"The shard {original} is an empty file.")
                return records

        with explain_os_errors(f"read {path}"):
            return retry(attempt)

    def _digest(self, files: Sequence[Path], *more: object) -> str:
        """Two datasets can agree in every name, size and modification time, if a tool has fixed the times.

        So their place counts too, and the time of the last change, which no tool can set. A read-only image
        does not record that time, which leaves a sample of the content.
        """
        with explain_os_errors(f"read the shards in {self.folder}"):
            statuses = [(os.path.relpath(file, self.folder), retry(file.stat)) for file in files]
            sampled = self.files[:: math.ceil(len(self.files) / _FILES_SAMPLED)]
            content = [retry(partial(_sample_digest, file)) for file in sampled]
        facts = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]
        return xxh3_128_hexdigest(ascii((str(self.folder.resolve()), facts, content, more)).encode())


def _size_file(copy: Path) -> Path:
    return copy.with_name(f".{copy.name}.size")


def _is_whole(copy: Path) -> bool:
    with suppress(OSError, ValueError):
        return copy.stat().st_size == int(_size_file(copy).read_bytes())
    return False


def _sample_digest(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = (size * number // _PIECES_SAMPLED for number in range(_PIECES_SAMPLED))
        return xxh3_128_hexdigest(b"".join(os.pread(file.fileno(), _PIECE_BYTES, start) for start in starts))
