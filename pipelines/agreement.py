"""Checks that take both splits."""

import logging
from collections.abc import Iterator

import numpy as np

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)


def check_agreement(train: DatasetIndex, val: DatasetIndex) -> None:
    """Both must have the same classes already."""
    if train.is_numbered:  # numbers that training skips have a place, but are no classes
        trained = set(train.used_classes())
        if unknown := [name for name in val.used_classes() if name not in trained]:
            raise UserError(
                f"The validation set has classes that the training set lacks: {first_few(unknown)}."
            )
    if (
        train.extents
        or val.extents
        or not (train.root.is_relative_to(val.root) or val.root.is_relative_to(train.root))
    ):
        return
    label_of = dict(zip(_whole_paths(val), val.labels.tolist(), strict=True))
    shared = [(i, label_of[path]) for i, path in enumerate(_whole_paths(train)) if path in label_of]
    if differing := [train.path(i) for i, label in shared if label != train.labels[i]]:
        raise UserError(
            f"The two splits list the same images under different labels: {first_few(differing)}."
        )
    if shared:
        names = first_few([train.path(i) for i, _ in shared])
        log.warning("%d validation image(s) are trained on as well: %s.", len(shared), names)


def _whole_paths(index: DatasetIndex) -> Iterator[bytes]:
    root = bytes(index.root) + b"/"
    for ids in np.array_split(np.arange(len(index)), 64):
        yield from (root + path for path in index.encoded_paths(ids))
