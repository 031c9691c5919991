"""The limit on a split's bad files, and continuing without images that fail during a run.

By default a split may lose a few files: 1% of them, or up to 10 if that is at most a third. It may not lose
every image of a class. A limit that the user states replaces both rules.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dali_imagenet.pipelines.decode.reader import BadImageError, ImageReader
from dali_imagenet.pipelines.index import BadFile, DatasetIndex
from dali_imagenet.pipelines.sampler import Plan, Samples
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.units import read_limit

log = logging.getLogger(__name__)

Result = TypeVar("Result")
BadFileLimit = int | float | str | None
"""A count, or a fraction such as "2%" or 0.02. None means the default rules."""

_FEW = 10


def check_bad_files(index: DatasetIndex, limit: BadFileLimit, failed_since: Sequence[BadFile] = ()) -> None:
    """`index.bad_files` are no longer among the index's images, while `failed_since` still are."""
    bad, total = [*failed_since, *index.bad_files], len(index) + len(index.bad_files)
    if len(failed_since) >= len(index):
        raise UserError(f"{index.root} has no image that can be read: {first_few(bad, 10)}.")
    allowed = _default_limit(total) if limit is None else read_limit(limit, total, "--max-bad-files")
    if len(bad) > allowed:
        raise UserError(
            f"{len(bad)} of the {total} files of {index.root} are bad, and --max-bad-files allows "
            f"{math.floor(allowed)}: {first_few(bad, 10)}. `dali-imagenet data check` lists them all."
        )
    if limit is None and bad and (lost := _lost_classes(index, failed_since)):
        raise UserError(
            f"In {index.root}, every file of the class {first_few(lost)} is bad: {first_few(bad, 10)}. Mend "
            f"them, or go on without them with --max-bad-files {len(bad)}."
        )


def _default_limit(total: int) -> float:
    return max(1, min(_FEW, total / 3), total / 100)


def _lost_classes(index: DatasetIndex, failed: Sequence[BadFile]) -> list[str]:
    """The classes that have bad files, and no other."""
    if index.is_multi_label:  # a rare tag with one bad file is no reason to stop
        return []
    counts = index.class_counts()
    # A file that is not in the index has no label, but its folder may name its class.
    folders = {folder for file in index.bad_files for folder in file.path.split("/")[:-1]}
    lost = [index.classes[label] for label in np.flatnonzero(counts == 0) if index.classes[label] in folders]
    failed_paths = {file.path for file in failed}
    # One image of each class rules out nearly all classes, so that few paths are decoded.
    example = np.zeros(len(counts), np.int64)
    example[index.labels] = np.arange(len(index))
    for label in np.flatnonzero((counts > 0) & (counts <= len(failed))):
        if index.path(example[label]) not in failed_paths:
            continue
        if all(index.path(i) in failed_paths for i in np.flatnonzero(index.labels == label).tolist()):
            lost.append(index.classes[label])
    return lost


class BadSampleTracker:
    """Tracks the images that have failed in one loader. It is thread-safe.

    A resumed run and the other ranks do not know what has failed here, so that must not change a batch.
    Every batch therefore tries its planned images afresh: a file may be back, or decode for another crop.
    """

    def __init__(self, plan: Plan, limit: BadFileLimit) -> None:
        self._plan = plan
        # The stricter rules for small splits and classes wait for the epoch's end, so that it can be saved.
        total = len(plan.index) + len(plan.index.bad_files)
        self._limit = max(_FEW, total // 100) if limit is None else limit
        self._reasons: dict[int, str] = {}
        self._lock = threading.Lock()
        self._reader = ImageReader(plan.index)

    def files(self) -> list[BadFile]:
        return [
            BadFile(self._plan.index.path(i), reason) for i, reason in sorted(self._reasons.copy().items())
        ]

    def make_batch(self, make: Callable[[Samples], Result], epoch: int, planned: Samples) -> Result | None:
        """Call `make` until it succeeds, excluding each image that fails. Return None if no image is left."""
        samples, excluded = planned, []
        while len(samples.ids):
            try:
                if self._reasons:  # a shortcut: an image with a bad header is sure to fail the batch
                    for image_id in filter(self._reasons.__contains__, samples.ids.tolist()):
                        self._reader.check_header(image_id)
                return make(samples)
            except BadImageError as error:
                self._record(error)
                excluded.append(error.image_id)
                samples = self._plan.without(epoch, planned, np.array(excluded, np.int64))
        return None

    def _record(self, error: BadImageError) -> None:
        with self._lock:
            if error.image_id not in self._reasons:
                index = self._plan.index
                bad_file = BadFile(index.path(error.image_id), error.reason)
                check_bad_files(index, self._limit, [bad_file, *self.files()])
                self._reasons[error.image_id] = error.reason
                log.warning("Continuing without %s/%s.", index.root, bad_file)
