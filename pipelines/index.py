"""The dataset index: where each image's bytes are, its size and its label, in compact arrays."""

import json
import logging
import math
import os
import re
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.tags import NO_LABEL, Tags
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import cache_write, open_cached
from dali_imagenet.utils.terminal import escaped

log = logging.getLogger(__name__)

_VERSION = 4  # increase it whenever the same files would be indexed differently
_MAX_DIGITS = 255  # the longest folder name; `int` raises an error for thousands of digits
_PROBED: dict[str, Any] = {
    "orientations": np.uint8,
    "value_ranges": (np.float32, 2),
    "needs_codec": np.bool_,
    "stamps": np.uint32,
}
_ARRAYS = ("path_spans", "sizes", "labels", "needs_pillow", *_PROBED)  # each has a row for every image
FIRST_SIDEWAYS = 5  # EXIF orientations from this one on swap the width and the height
_WORDNET_ID = re.compile(r"n\d{8}")
_IMAGENET_NUMBERS = (range(1000), range(1, 1001), range(1001))  # TensorFlow's 0 is "background"

PixelRange = tuple[float, float]
"""The values of black and of white."""

UNSCALED: PixelRange = (0.0, 0.0)


@dataclass(frozen=True)
class PixelRules:
    """How a stored image becomes 8-bit RGB. `with_pixel_rules` settles each None from the dataset.

    The constant `UNCONVERTED` has the rules of the runs that were started before these were settings. Such
    a run resumes with those, and with the `exif_rotate` that it had. Its range, `UNSCALED`, keeps the high
    byte of 16 bits, and clips floats to 0..255.

    Args:
        exif_rotate: Turn photos upright. None means yes, except on ImageNet's classes.
        pixel_range: For images of more than 8 bits. None means the dataset's own, if it has such images.
        transparency: "show" puts a transparent image on a background, and "drop" ignores its alpha channel.
    """

    exif_rotate: bool | None = None
    pixel_range: PixelRange | None = None
    transparency: str = "show"

    def __post_init__(self) -> None:
        if self.transparency not in ("show", "drop"):
            raise UserError(f"--transparency must be show or drop, not {self.transparency!r}.")
        if self.pixel_range is None:
            return
        values = tuple(map(float, self.pixel_range))
        object.__setattr__(self, "pixel_range", values)  # a list from JSON must compare as equal
        is_range = len(values) == 2 and all(map(math.isfinite, values)) and values[0] < values[1]
        if not is_range and values != UNSCALED:
            given = " ".join(f"{value:g}" for value in values)
            raise UserError(
                f"--pixel-range takes the value of black, and a higher one of white; not {given}."
            )

    @property
    def is_unconverted(self) -> bool:
        """With these rules Pillow turns each photo whole, which rounds differently from turning its crop."""
        return self.pixel_range == UNSCALED and self.transparency == "drop"


UNCONVERTED = PixelRules(exif_rotate=False, pixel_range=UNSCALED, transparency="drop")


class BadFile(NamedTuple):
    path: str  # relative to the index's root
    reason: str

    def __str__(self) -> str:
        return escaped(f"{self.path} ({self.reason})")


@dataclass(frozen=True, eq=False)
class Extents:
    """Where the images are stored, if they share a few large files, which are called shards."""

    files: tuple[str, ...]  # relative to the index's root
    spans: NDArray[np.int64]  # N x (file, start, end)
    checksums: NDArray[np.uint64] | None = None  # only a pack has them
    is_raw: bool = False  # RGB pixels, row by row, and not an image file's bytes
    table_bytes: NDArray[np.int32] | None = None  # in a pack, the length of the seek table after each image
    are_cut: bool = False  # loaders use those tables
    # Ranges of a shard that lie within an image, and are no part of it. The key is the image's (file, start).
    gaps: Mapping[tuple[int, int], Sequence[tuple[int, int]]] = field(default_factory=dict)
    is_unpacked: bool = False  # the shards are a node's own copies of compressed ones
    is_always_upright: bool = False  # a pack that was made with --exif-rotate
    scaled_range: PixelRange | None = None  # a pack's deep images were scaled to 8 bits by this range

    def subset(self, ids: NDArray[np.int64]) -> Self:
        checksums = None if self.checksums is None else self.checksums[ids]
        table_bytes = None if self.table_bytes is None else self.table_bytes[ids]
        return replace(self, spans=self.spans[ids], checksums=checksums, table_bytes=table_bytes)


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    """One split of a dataset. An image's id is its row here."""

    root: Path
    classes: tuple[str, ...]
    # Paths relative to `root`, concatenated: a million Python strings would need three times the memory.
    path_bytes: bytes
    path_spans: NDArray[np.int64]  # N x (start, end) in `path_bytes`
    sizes: NDArray[np.int32]  # N x (width, height); zero until the image has been probed
    labels: NDArray[np.int32]  # NO_LABEL in a multi-label split, which has `tags` instead
    needs_pillow: NDArray[np.bool_]  # in a pack, True only means that the image's bytes must be checked
    extents: Extents | None = None
    is_numbered: bool = False  # the labels came as bare numbers, so the classes are "0", "1" and so on
    numbers: Mapping[int, str] = field(default_factory=dict)  # the class name for each number in a label file
    bad_files: tuple[BadFile, ...] = ()  # files that were left out of the index
    notes: tuple[str, ...] = ()  # messages for the user about how the split was read
    label_origin: str = ""  # a phrase for the user, such as "class folders" or "train.csv, column 'dx'"
    fingerprint: str = ""  # changes when the files do
    # From EXIF: 1 is upright, 2 to 8 are turned or mirrored, and 0 is not known.
    orientations: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))
    # N x (low, high) of the values of a deep image, which has more than 8 bits; zeros for the others.
    value_ranges: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))
    needs_codec: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))  # Pillow cannot open it
    # A stamp changes when its image does; 0 is not known. See `ImageReader.stamp`.
    stamps: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    pixel_rules: PixelRules = PixelRules()  # what readers apply; `exif_rotate` is None until they are settled
    is_upright: bool = False  # readers apply the orientations, and `sizes` are the upright images'
    tags: Tags | None = None

    def __post_init__(self) -> None:
        for name, dtype in _PROBED.items():
            if len(getattr(self, name)) != len(self):  # a source leaves these to probing
                object.__setattr__(self, name, np.zeros(len(self), dtype))

    @classmethod
    def of(
        cls,
        root: Path,
        classes: Sequence[str],
        paths: Sequence[str],
        sizes: NDArray | None,
        labels: Sequence[int],
    ) -> Self:
        encoded = [os.fsencode(path) for path in paths]
        edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(
            root,
            tuple(classes),
            b"".join(encoded),
            np.stack([edges[:-1], edges[1:]], axis=1),
            np.zeros((len(paths), 2), np.int32) if sizes is None else sizes.astype(np.int32),
            np.array(labels, np.int32),
            np.zeros(len(paths), bool),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_multi_label(self) -> bool:
        """Whether an image has any number of classes, which are then called its tags."""
        return self.tags is not None

    @property
    def is_pack(self) -> bool:
        return self.extents is not None and self.extents.checksums is not None

    @property
    def is_raw(self) -> bool:
        return self.extents is not None and self.extents.is_raw

    @property
    def is_cut(self) -> bool:
        """Whether it has seek tables, with which loaders cut each crop out of its JPEG before decoding."""
        return self.extents is not None and self.extents.are_cut

    def uncut(self) -> Self:
        """The same images, for a loader that is to decode them whole."""
        return replace(self, extents=replace(self.extents, are_cut=False)) if self.extents else self

    @property
    def rotated_count(self) -> int:
        """How many images have an EXIF orientation other than upright."""
        return int(np.count_nonzero(self.orientations > 1))

    @property
    def turns_crops(self) -> bool:
        """Whether loaders decode photos as they are stored, and turn the resized crops."""
        return self.is_upright and not self.pixel_rules.is_unconverted

    def is_turned(self, ids: Any) -> Any:
        """Whether `ImageReader.pixels` turns an image, or each of an array of images."""
        return self.is_upright and self.orientations[ids] > 1

    def upright(self, is_upright: bool = True) -> Self:
        """The same images, turned by their EXIF orientation when they are read; or with False, as stored."""
        if self.is_upright == is_upright:
            return self
        sizes, is_sideways = self.sizes, self.orientations >= FIRST_SIDEWAYS
        if is_sideways.any():
            sizes = np.where(is_sideways[:, None], sizes[:, ::-1], sizes)
        return replace(self, sizes=sizes, is_upright=is_upright)

    def for_decoding(self) -> Self:
        """The images as a loader's decoder is to give them."""
        return self.upright(False) if self.turns_crops else self

    def with_rules(self, rules: PixelRules) -> Self:
        """The same images, read by rules that `with_pixel_rules` has settled."""
        is_always_upright = self.extents is not None and self.extents.is_always_upright
        return replace(self.upright(bool(rules.exif_rotate) or is_always_upright), pixel_rules=rules)

    def stored_size(self, image_id: int) -> tuple[int, int]:
        """The (width, height) in the image's header."""
        width, height = self.sizes[image_id].tolist()
        is_sideways = self.is_upright and self.orientations[image_id] >= FIRST_SIDEWAYS
        return (height, width) if is_sideways else (width, height)

    def encoded_paths(self, ids: NDArray[np.int64]) -> list[bytes]:
        return [self.path_bytes[start:end] for start, end in self.path_spans[ids].tolist()]

    def path(self, image_id: int) -> str:
        """The image's path relative to `root`."""
        start, end = self.path_spans[image_id]
        return os.fsdecode(self.path_bytes[start:end])

    def used_classes(self) -> list[str]:
        return [self.classes[label] for label in np.flatnonzero(self.class_counts())]

    def class_counts(self) -> NDArray[np.int64]:
        """The number of images of each class."""
        labels = self.labels if self.tags is None else self.tags.labels
        return np.bincount(labels, minlength=len(self.classes))

    def label_pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """An image's id and its label, for every label of every image."""
        if self.tags is None:
            return np.arange(len(self)), self.labels
        return self.tags.image_ids(), self.tags.labels

    def classes_of(self, image_id: int) -> tuple[str, ...]:
        """The name of an image's class, or those of its tags."""
        labels = [self.labels[image_id]] if self.tags is None else self.tags.of_image(image_id)
        return tuple(self.classes[label] for label in labels)

    def multi_hot(self, ids: NDArray[np.int64] | None = None) -> NDArray[np.bool_]:
        """Images x classes: whether each of `ids`, or each image, has each class."""
        tags = self.as_multi_label().tags
        assert tags is not None
        return (tags if ids is None else tags.subset(ids)).multi_hot(len(self.classes))

    def label_bytes(self) -> bytes:
        """All labels, for a digest."""
        if self.tags is None:
            return self.labels.astype("<i4").tobytes()
        return self.tags.starts.astype("<i8").tobytes() + self.tags.labels.astype("<i4").tobytes()

    def with_tags(self, tags: Tags) -> Self:
        return replace(self, labels=np.full(len(self), NO_LABEL, np.int32), tags=tags)

    def as_multi_label(self) -> Self:
        """The same labels as tags."""
        return self if self.is_multi_label else self.with_tags(Tags(np.arange(len(self) + 1), self.labels))

    def relabelled(self, classes: Sequence[str], translation: Sequence[int] | NDArray[np.int32]) -> Self:
        """Each label becomes `translation[label]`. If that is negative, the tag or the image is left out."""
        table = np.asarray(translation, np.int32)
        if self.tags is not None:
            return replace(self, classes=tuple(classes), tags=self.tags.translated(table))
        index = replace(self, classes=tuple(classes), labels=table[self.labels])
        return index.subset(np.flatnonzero(index.labels >= 0)) if (index.labels < 0).any() else index

    def with_classes(self, classes: Sequence[str], origin: str = "the given classes") -> Self:
        """Relabel by name, so that an absent class shifts no label. Numbered labels refer to `classes`."""
        if tuple(classes) == self.classes:
            return self
        named = self.with_names(numbering(classes)) if self.is_numbered else self
        # macOS stores an accented letter as two characters, and most other systems as one.
        label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
        label_of |= {name: label for label, name in enumerate(classes)}
        labels = {
            name: label_of.get(name, label_of.get(unicodedata.normalize("NFC", name), -1))
            for name in named.classes
        }
        if unknown := [name for name in named.used_classes() if labels[name] < 0]:
            hint = " Numbered labels count from 0." if self.is_numbered else ""
            subject = "Another split" if origin.endswith(f" {self.root}") else self.root  # both have one root
            raise UserError(
                f"{subject} has classes that are not among {origin}: {first_few(unknown)}. "
                f"The {len(classes)} known classes are {first_few(classes)}.{hint}"
            )
        return named.relabelled(classes, [labels[name] for name in named.classes])

    def with_names(self, numbers: Mapping[int, str]) -> Self:
        """Give class names to numbered labels."""
        names = (numbers.get(number, f"number {number}") for number in range(len(self.classes)))
        return replace(self, classes=tuple(names), is_numbered=False)

    def without_codec_images(self) -> Self:
        """Without HEIC and the other images that Pillow cannot open, for a run that began without them."""
        return self.subset(np.flatnonzero(~self.needs_codec)) if self.needs_codec.any() else self

    def first_classes(self, count: int) -> Self:
        """Without the images of the other classes. A multi-label split keeps all images, with fewer tags."""
        if not self.class_counts()[:count].any():
            raise UserError(f"{self.root} has no image of the first {count} classes.")
        if self.tags is None:
            kept = self.labels < count  # open-set scoring gives unknown images a label beyond the classes
            index = self if kept.all() else self.subset(np.flatnonzero(kept))
            return replace(index, classes=self.classes[:count])
        labels = np.arange(len(self.classes), dtype=np.int32)
        return self.relabelled(self.classes[:count], np.where(labels < count, labels, -1))

    def subset(self, ids: NDArray[np.int64]) -> Self:
        arrays: dict[str, Any] = {name: getattr(self, name)[ids] for name in _ARRAYS}
        tags = None if self.tags is None else self.tags.subset(ids)
        return replace(self, **arrays, extents=self.extents.subset(ids) if self.extents else None, tags=tags)

    def spread_sample(self, count: int) -> Self:
        """`count` evenly spaced images. Some are repeated if the index has fewer."""
        return self.subset(np.arange(count) * len(self) // count)


def are_imagenet_classes(classes: Sequence[str]) -> bool:
    """Whether they are WordNet ids, or the 1,000 numbers that ImageNet-V2 and most shards have instead."""
    names = [name for name in classes if name not in ("unknown", "background")]
    if names and all(map(_WORDNET_ID.fullmatch, names)):
        return True
    if not all(name.isdecimal() and len(name) <= _MAX_DIGITS for name in names):
        return False
    return sorted(map(int, names)) in map(list, _IMAGENET_NUMBERS)


def numbering(classes: Sequence[str]) -> dict[int, str]:
    """The class for each numbered label: by name if all names are numbers, and otherwise by position."""
    by_name = {int(name): name for name in classes if name.isdecimal() and len(name) <= _MAX_DIGITS}
    return by_name if len(by_name) == len(classes) else dict(enumerate(classes))


def load_index(cache: Path, root: Path, fingerprint: str) -> DatasetIndex | None:
    """Read a cached index; None if it is missing or damaged. The zip format checksums every array."""
    try:
        with open_cached(_cache_file(cache, fingerprint)) as file, zipfile.ZipFile(file) as archive:
            metadata = json.loads(archive.read("facts.json"))

            def array(name: str) -> Any:
                with archive.open(f"{name}.npy") as member:
                    return np.lib.format.read_array(member)

            extents = None
            if shards := metadata["shards"]:
                gaps = {tuple(key): list(map(tuple, ranges)) for key, ranges in shards["gaps"]}
                files = tuple(shards["files"])
                extents = Extents(files, array("spans"), gaps=gaps, is_unpacked=shards["is_unpacked"])
            return DatasetIndex(
                root,
                tuple(metadata["classes"]),
                archive.read("paths"),
                **{name: array(name) for name in _ARRAYS},
                extents=extents,
                is_numbered=metadata["is_numbered"],
                numbers=dict(metadata["numbers"]),
                bad_files=tuple(BadFile(*pair) for pair in metadata["bad_files"]),
                notes=tuple(metadata["notes"]),
                label_origin=metadata["label_origin"],
                fingerprint=fingerprint,
                tags=Tags(array("tag_starts"), array("tag_labels")) if metadata["is_multi_label"] else None,
            )
    except Exception:  # damaged bytes surface as almost any exception type
        return None


def save_index(cache: Path, index: DatasetIndex) -> None:
    facts = ("classes", "is_numbered", "bad_files", "notes", "label_origin", "is_multi_label")
    metadata = {name: getattr(index, name) for name in facts}
    metadata |= {"numbers": list(index.numbers.items()), "shards": None}
    arrays = {name: getattr(index, name) for name in _ARRAYS}
    if index.tags is not None:
        arrays |= {"tag_starts": index.tags.starts, "tag_labels": index.tags.labels}
    if extents := index.extents:
        gaps = list(extents.gaps.items())
        metadata["shards"] = {"files": extents.files, "gaps": gaps, "is_unpacked": extents.is_unpacked}
        arrays["spans"] = extents.spans
    try:
        with (
            cache_write(_cache_file(cache, index.fingerprint)) as temporary,
            zipfile.ZipFile(temporary, "w") as archive,
        ):
            archive.writestr("facts.json", json.dumps(metadata))
            archive.writestr("paths", index.path_bytes)
            for name, values in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values)
    except UserError as error:
        log.warning(
            "%s The next run will index again; --index-cache or XDG_CACHE_HOME moves the cache.", error
        )


def _cache_file(cache: Path, fingerprint: str) -> Path:
    return cache / f"index-{_VERSION}-{fingerprint}.zip"
