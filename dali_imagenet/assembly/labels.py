"""Which output of a model each class of a split belongs to. Every evaluation asks `read_labels`.

Weights that name their classes are matched by name. For others, `choose_classes` tries in turn: the dataset
that their trainer recorded, ImageNet's numbers and WordNet ids, and the sorted classes of a split that has as
many as the model has outputs.
"""

import logging
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from dali_imagenet.checkpoint.layouts import TIMM, Layout
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.models.imagenet import are_in_imagenet, imagenet_class_map, imagenet_wordnet_ids
from dali_imagenet.pipelines.index import DatasetIndex, PixelRules, are_imagenet_classes
from dali_imagenet.pipelines.sources.class_map import ClassMap, with_mapped_names
from dali_imagenet.pipelines.sources.labels import with_gap_names
from dali_imagenet.pipelines.splits.open import IndexOptions, name_numeric_labels
from dali_imagenet.pipelines.splits.probe import with_pixel_rules
from dali_imagenet.utils.errors import UserError, first_few, shortened

log = logging.getLogger(__name__)

UNKNOWN_CLASS = "n99999999"  # the legacy scripts' folder for the unknown images of an open set
OTHER_ORDER = "For another order, list the names in a file, in label order, and give it to --class-map."


@dataclass(frozen=True)
class HeadClasses:
    """What is known of a model's outputs."""

    origin: str  # the file that `names` come from, or else the weights
    width: int
    names: list[str] | None = None
    left_out: Sequence[str] = ()  # the classes that --train-class-num left out of its training
    is_mapped: bool = False  # whether a class map gave the order
    trainer: Layout = field(default_factory=lambda: Layout({}))
    first_number: int | None = None  # the first output's number in a dataset whose classes are numbers

    @property
    def mapped_order(self) -> list[str] | None:
        return [*self.names, *self.left_out] if self.names and self.is_mapped else None

    def explain_numbers(self) -> None:
        """Many trainers make 1,000 outputs for any dataset, so that number does not prove ImageNet."""
        if self.names is None and self.width == 1000:
            log.warning(
                "%s names no classes, so its outputs are called by their numbers. Name them with --class-map "
                "FILE. If they are ImageNet's, give --class-map %s",
                self.origin,
                shlex.quote(str(imagenet_class_map())),
            )

    def named(self, index: DatasetIndex) -> DatasetIndex:
        """The split with the names of these outputs, where it has their numbers instead."""
        if not self.names:
            return index
        names = [*self.names, *self.left_out]
        if self.is_mapped or self.first_number is not None:
            first_number = ClassMap(names, self.first_number).numbering_of(index)
            index = with_mapped_names(index, names, first_number)
        return with_gap_names(index, names)

    def with_first_classes(self, dataset: DatasetIndex) -> Self:
        """For outputs that are the first classes of `dataset`, as --train-class-num makes them."""
        classes = in_order_of(self.trainer.writer, dataset.classes)
        return replace(
            self, origin=str(dataset.root), names=classes[: self.width], left_out=classes[self.width :]
        )


@dataclass(frozen=True)
class Labelling:
    """How one split's classes are read."""

    classes: list[str]  # by label
    labels: dict[str, int]  # by the split's own class name. A class that is not here is not scored.
    how: str  # a phrase for the user

    def report(self, name: object) -> None:
        advice = f" {OTHER_ORDER}" if "sorted" in self.how or "order" in self.how else ""
        log.info("Labels of %s: %s.%s", name, self.how, advice)

    def apply(self, index: DatasetIndex, indexing: IndexOptions) -> DatasetIndex:
        """Call it on every rank."""
        if indexing.pixels.exif_rotate is None and are_imagenet_classes(self.classes):  # as in a part of V2
            index = with_pixel_rules(index, PixelRules(exif_rotate=False), indexing.comm)
        return index.relabelled(self.classes, [self.labels.get(name, -1) for name in index.classes])


def read_labels(
    index: DatasetIndex, dataset: Path, head: HeadClasses, training: Callable[[], DatasetIndex | None]
) -> Labelling:
    """`index` is a split of `dataset`. `training` gives the classes of its training split, if it has one."""
    ids, own_labels = index.label_pairs()
    used, firsts = np.unique(own_labels, return_index=True)
    sample = replace(index.subset(ids[firsts]), labels=used, tags=None)  # one image of each class
    own_names = sample.used_classes()
    sample = head.named(sample)
    if sample.is_numbered:
        sample = name_numeric_labels(sample, training(), head.mapped_order)
    classes, how = choose_classes(sample, dataset, head, training)
    _check_imagenet_numbering(sample, classes)
    is_like_v2 = not sample.is_numbered and _are_imagenet_numbers(set(sample.used_classes()), classes)
    sample = with_gap_names(with_imagenet_names(sample, classes), classes)
    unscored = [*head.left_out, *({UNKNOWN_CLASS} & set(sample.classes) - set(classes))]
    # A class map chooses a subset, as in timm. So does a model that has some of ImageNet's classes.
    if is_like_v2 or (head.is_mapped and set(classes) < set(sample.classes)):
        unscored = [name for name in sample.classes if name not in set(classes)]
    origin = f"the classes of {head.origin}"
    labels = sample.with_classes([*classes, *unscored], origin).labels.tolist()
    scored = {name: label for name, label in zip(own_names, labels, strict=True) if label < len(classes)}
    if not scored:
        raise UserError(f"{index.root} has no image of {origin}.")
    if skipped := [name for name in own_names if name not in scored]:
        how += f"; not scored, since the model has no output for them: {first_few(skipped)}"
    return Labelling(classes, scored, how)


def choose_classes(
    index: DatasetIndex, dataset: Path, head: HeadClasses, training: Callable[[], DatasetIndex | None]
) -> tuple[list[str], str]:
    """The class of each label, and how it was found. An order that would be a guess is refused."""
    used, imagenet = set(index.used_classes()) - {UNKNOWN_CLASS}, imagenet_wordnet_ids()
    known = head.names or (imagenet if head.width == len(imagenet) else [])
    are_numbers = are_numbers_below(used, head.width)
    if index.is_numbered:
        return known or list(map(str, range(head.width))), "the numbers are taken as labels"
    writer = head.trainer.writer
    order = "natural order, as timm numbers them" if writer == TIMM else "sorted order"
    is_own = head.names is None and head.trainer.was_trained_on(dataset)
    if is_own and (train := training()) is not None and len(train.classes) < head.width:
        how = f"the weights were trained on {train.root}, whose classes are their first outputs, in {order}"
        return in_order_of(writer, train.classes), how
    if _are_imagenet_numbers(used, known):
        how = "the folders' numbers are taken as ImageNet's labels, as in ImageNet-V2, and not sorted as text"
        return known, how
    if head.names:
        return head.names, f"by name, among the classes of {head.origin}"
    if used <= set(known):
        return known, "by WordNet id, taking the 1,000 outputs as ImageNet's"
    train = training()
    for candidate in (train, index):
        names = [] if candidate is None else list(candidate.classes)
        if len(names) != head.width or candidate is not train:  # or it was trained as a class
            names = [name for name in names if name != UNKNOWN_CLASS]
        if candidate is not None and len(names) == head.width and _fits(index, used, names):
            if (
                list(candidate.numbers.values())
                == [name for name in names if name in candidate.numbers.values()]
                != []
            ):
                return names, f"the weights name no classes, so they are numbered as in {candidate.root}"
            _check_one_order(head, candidate.root, names, bool(known))
            return in_order_of(
                writer, names
            ), f"the weights name no classes, so those of {candidate.root} are in {order}"
    if are_numbers and not known:
        _check_one_order(head, index.root, list(map(str, range(head.width))), may_be_imagenet=False)
        by_number = {int(name): name for name in used}
        classes = [by_number.get(label, str(label)) for label in range(head.width)]
        return classes, "the folders' numbers are taken as labels"
    nor = ", nor ImageNet's WordNet ids or numbers" if known else ""
    raise UserError(
        f"{head.origin} has {head.width} outputs and names no classes. {index.root} has {len(used)} "
        f"({first_few(sorted(used))}), so they are not the same ones{nor}. Name the model's classes with "
        "--class-map FILE."
    )


def _fits(index: DatasetIndex, used: set[str], names: list[str]) -> bool:
    return used <= set(names) or set(with_gap_names(index, names).used_classes()) <= set(names)


def _check_one_order(head: HeadClasses, root: Path, names: list[str], may_be_imagenet: bool) -> None:
    """Weights that name no classes were trained on them in some order, which may not be the sorted one."""
    as_text, naturally = sorted(names), in_order_of(TIMM, names)
    if may_be_imagenet:
        doubt = f"Its 1,000 outputs may be ImageNet's, or the classes of {root} in sorted order."
    elif head.trainer.writer is None and as_text != naturally:
        first = next(place for place, name in enumerate(as_text) if name != naturally[place])
        doubt = (
            f"Trainers order those of {root} in two ways: output {first} is {shortened(as_text[first])} for "
            f"torchvision, and {shortened(naturally[first])} for timm."
        )
    else:
        return
    raise UserError(
        f"{head.origin} names no classes. {doubt} List the names in a file, in the order of the outputs, and "
        "give it to --class-map."
    )


def _check_imagenet_numbering(index: DatasetIndex, classes: Sequence[str]) -> None:
    """Some copies of ImageNet-A and R have the labels 0 to 199, which are not ImageNet's first 200."""
    names = index.used_classes()
    if not (1 < len(names) < 999 and _are_imagenet_numbers(set(names), classes)):
        return
    first, *_, last = sorted(map(int, names))
    if len(classes) >= 1000 and _counts_from_the_start(set(names)):
        raise UserError(
            f"The classes of {index.root} are {first} to {last}, which may be the set's own numbering and "
            "not ImageNet's. Name them by their WordNet ids. If they are ImageNet's first labels, run "
            "`seq 0 999 > numbers.txt` and give --class-map numbers.txt."
        )


def are_numbers_below(names: set[str] | Sequence[str], limit: int) -> bool:
    return all(name.isdecimal() and int(name) < limit for name in names)


def with_imagenet_names(index: DatasetIndex, classes: Sequence[str]) -> DatasetIndex:
    """For a model that knows ImageNet by WordNet id, rename folders that are ImageNet's label numbers."""
    numbers = {name for name in index.used_classes() if are_numbers_below([name], 1000)}
    if index.is_numbered or not _are_imagenet_numbers(numbers, classes):
        return index
    imagenet = imagenet_wordnet_ids()
    names = (imagenet[int(name)] if name in numbers else name for name in index.classes)
    return replace(index, classes=tuple(names))


def _are_imagenet_numbers(names: set[str], classes: Sequence[str]) -> bool:
    if not names or names & set(classes) or not are_numbers_below(names, 1000):
        return False
    if len(classes) >= 1000:
        return set(imagenet_wordnet_ids()) <= set(classes)
    if not are_in_imagenet(classes):
        return False
    # The model has some of ImageNet's classes, so the numbers could also be its own labels, or the set's.
    imagenet, numbers = imagenet_wordnet_ids(), [int(name) for name in names]
    if all(number < len(classes) and classes[number] == imagenet[number] for number in numbers):
        return True
    return max(numbers) > len(classes) and not _counts_from_the_start(names)


def _counts_from_the_start(names: set[str]) -> bool:
    """Whether the numbers go up from 0 or 1 without a gap, and stop short of ImageNet's."""
    numbers = [int(name) for name in names]
    return len(numbers) < 999 and min(numbers) <= 1 and max(numbers) - min(numbers) < len(numbers)


def in_order_of(writer: str | None, classes: Sequence[str]) -> list[str]:
    """timm sorts class folders naturally: without case, and 2 before 10. Other trainers sort as text."""

    def naturally(name: str) -> list[int | str]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]

    return sorted(classes, key=naturally) if writer == TIMM else list(classes)


def recorded_class_map(source: Checkpoint) -> str | None:
    """The class map that another trainer's file names, where it was or beside that file."""
    if not (recorded := source.layout.class_map):
        return None
    for path in (Path(recorded), Path(source.origin).with_name(Path(recorded).name)):
        if path.suffix == ".txt" and path.is_file():  # a checkpoint must not make us read just any file
            return str(path)
    raise UserError(f"{source.origin} was trained with the class map {recorded}. Give it to --class-map.")
