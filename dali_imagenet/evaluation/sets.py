"""The test sets of `evaluate`: finding them, and checking that the model can be scored on each."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from dali_imagenet.assembly.data import index_options
from dali_imagenet.assembly.labels import HeadClasses, Labelling, read_labels
from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.resolution import config_for_own_data
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation.corruptions import Part, find_parts, missing_for_mce
from dali_imagenet.evaluation.masks import Restriction, choose_restriction
from dali_imagenet.pipelines.sources.dataset_splits import only_split, splits_of_whole
from dali_imagenet.pipelines.sources.folder_rules import are_plain_classes
from dali_imagenet.pipelines.sources.folders import ClassFolders, class_folders
from dali_imagenet.pipelines.sources.names import TRAIN, role_in_name
from dali_imagenet.pipelines.sources.packs import read_manifest
from dali_imagenet.pipelines.sources.registry import find_split
from dali_imagenet.pipelines.sources.split import SPLIT_NAMES, is_label_file
from dali_imagenet.pipelines.sources.unsupported import name_other_format
from dali_imagenet.pipelines.splits.fetching import fetch_split
from dali_imagenet.pipelines.splits.open import IndexOptions, list_split, training_labels
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.urls import is_url, without_credentials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedSplit:
    below: Path  # relative to its set, which nodes may keep in different places
    labelling: Labelling
    restriction: Restriction | None
    part: Part | None  # its place in ImageNet-C
    packed_size: int | None  # if it is a pack whose images were resized


@dataclass(frozen=True)
class TestSet:
    name: str  # as it was given, without credentials
    path: Path
    options: IndexOptions  # for one process
    is_divided: bool  # it is the split that the model's run divided with --val-split


def find_set(name: str, trained: TrainedModel, layers: ConfigLayers, world: World) -> TestSet:
    """A part of the run's own dataset is read as the run read it. Call it on every rank."""
    config, source = trained.config, trained.source
    path, shown = _set_path(name, config.stage_to, world), without_credentials(name)
    stored = str(source.settings.get("data")) if source.is_described else ""
    is_own = bool(stored) and (
        shown.startswith(stored) if is_url(name) else path.resolve().is_relative_to(Path(stored).resolve())
    )
    has_moved = source.is_resumable and not is_url(stored) and not Path(stored).exists()
    if world.from_main(lambda: is_own or has_moved):
        config = config_for_own_data(config, layers, source)
    options = index_options(config, World()).following(trained.classes, bool(trained.thresholds))
    is_divided = bool(config.val_split) and is_own and Path(stored).resolve() == path.resolve()
    if config.val_split and (is_divided or has_moved) and path.is_dir() and not find_split(path / config.val):
        options = replace(options, dataset=path, role=TRAIN)
        path = only_split(path, config.train_split, options.reading) or path
    if _has_only_known_folders(path, source.classes or (), options):
        options = replace(options, labels_from="folders")
    return TestSet(shown, path, options, is_divided)


def _has_only_known_folders(path: Path, classes: Sequence[str], options: IndexOptions) -> bool:
    """Whether folders that could be wrappers or splits by their names are classes of the model."""
    names = class_folders(path) if path.is_dir() else []
    if not names or not set(names) <= set(classes):
        return False
    if are_plain_classes(names) and not any(map(role_in_name, names)):
        return False
    split = find_split(path, options.reading)
    return split is not None and isinstance(split.source, ClassFolders)


def _set_path(name: str, stage_to: str | None, world: World) -> Path:
    """A shard stands for the split of its name. A URL is fetched."""
    given = fetch_split(name, stage_to, world) if is_url(name) else Path(name).expanduser()
    path = Path(os.path.normpath(given.absolute()))
    if not path.is_file() or is_label_file(path):
        return path
    if other := name_other_format(path):
        raise UserError(other)
    is_numbered = re.search(r"\.tfrecords?-\d", path.name)  # as in TFDS, where the number comes last
    return path if is_numbered else path.with_name(re.sub(r"\.(gz|bz2|xz)$", "", path.name)).with_suffix("")


def plan_set(test_set: TestSet, head: HeadClasses, restrict: str) -> list[PlannedSplit]:
    """List the set's files without reading them, and say how its labels are read."""
    name, root, indexing = test_set.name, test_set.path, test_set.options
    _check_is_a_split(name, root)
    may_be_whole = root.is_dir() and not (indexing.role or test_set.is_divided or indexing.labels_from)
    if may_be_whole and (splits_in := splits_of_whole(root)):
        example = Path(name, splits_in[0].relative_to(root))
        raise UserError(f"{name} is a whole dataset. Name one split, such as {example}.")
    parts = find_parts(root)
    if parts and indexing.multi_label:
        raise UserError(
            f"{name} is laid out as ImageNet-C, whose errors need one class for each image. Name each part, "
            f"such as {Path(name, parts[0].path.relative_to(root))}."
        )
    plan = partial(_plan_split, name, root, head=head, restrict=restrict, indexing=indexing)
    splits = list(map(plan, parts)) or [plan(None)]
    for labelling in {split.labelling.how: split.labelling for split in splits}.values():
        labelling.report(name)
    if (restriction := splits[0].restriction) and restrict == "auto":
        log.info("  Its logits are masked to %s. --restrict-classes off takes all.", restriction.reason)
    if parts:
        log.info("  It has %d part(s), laid out as ImageNet-C.", len(parts))
    if len(parts) > 1 and (missing := missing_for_mce(parts)):
        log.warning("%s gets no mCE, which needs all five severities of %s too.", name, first_few(missing))
    return splits


def _check_is_a_split(name: str, root: Path) -> None:
    if find_split(root) is None:
        raise UserError(f"There is no folder {name}, and no label file or shards of that name.")
    folders = class_folders(root) if root.is_dir() else []
    if folders and {folder.lower() for folder in folders} <= set(SPLIT_NAMES):
        raise UserError(f"{name} is a whole dataset. Name one split, such as {Path(name, folders[-1])}.")


def _plan_split(
    name: str, root: Path, part: Part | None, head: HeadClasses, restrict: str, indexing: IndexOptions
) -> PlannedSplit:
    path = part.path if part else root
    index = list_split(path, indexing)
    size = read_manifest(index.root).settings.size if index.is_pack else None
    if size:
        log.warning(
            "%s was resized to %d px when it was packed. Its files would score differently.", name, size
        )
    labelling = read_labels(index, path.parent, head, cache(lambda: training_labels(path.parent, indexing)))
    labels = set(labelling.labels.values())
    restrict = "off" if index.is_multi_label else restrict
    restriction = choose_restriction(restrict, labels, labelling.classes, head.width, name)
    return PlannedSplit(path.relative_to(root), labelling, restriction, part, size)
