"""The limit on a split's bad files, and continuing without images that fail during a run."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dali_imagenet.pipelines.decode.reader import BadImageError
from dali_imagenet.pipelines.index import BadFile, DatasetIndex
from dali_imagenet.pipelines.sampler import Plan, Samples
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.units import read_limit

log = logging.getLogger(__name__)

Result = TypeVar("Result")
BadFileLimit = int | float | str | None
"""A count, or a fraction such as "2%" or 0.02. None means 1%, and at least 10."""


def check_bad_files(index: DatasetIndex, limit: BadFileLimit, failed_since: Sequence[BadFile] = ()) -> None:
    bad, total = [*failed_since, *index.bad_files], len(index) + len(index.bad_files)
    if len(failed_since) >= len(index):
        raise UserError(f"{index.root} has no image that can be read: {first_few(bad, 10)}.")
    allowed = max(10, total / 100) if limit is None else read_limit(limit, total, "--max-bad-files")
    if len(bad) > allowed:
        raise UserError(
            f"{len(bad)} of the {total} files of {index.root} are bad, and --max-bad-files allows "
            f"{math.floor(allowed)}: {first_few(bad, 10)}. `dali-imagenet data check` lists them all."
        )


class BadSampleTracker:
    """Tracks the images that have failed in one loader. It is thread-safe."""

    def __init__(self, plan: Plan, limit: BadFileLimit) -> None:
        self._plan, self._limit = plan, limit
        self._reasons: dict[int, str] = {}
        self._lock = threading.Lock()

    def files(self) -> list[BadFile]:
        return [
            BadFile(self._plan.index.path(i), reason) for i, reason in sorted(self._reasons.copy().items())
        ]

    def make_batch(self, make: Callable[[Samples], Result], epoch: int, planned: Samples) -> Result | None:
        """Call `make` until it succeeds, excluding each image that fails. Return None if no image is left."""
        while True:
            samples = self._plan.without(epoch, planned, np.array(list(self._reasons.copy()), np.int64))
            try:
                return make(samples) if len(samples.ids) else None
            except BadImageError as error:
                self._record(error)

    def _record(self, error: BadImageError) -> None:
        with self._lock:
            if error.image_id not in self._reasons:
                index = self._plan.index
                bad_file = BadFile(index.path(error.image_id), error.reason)
                check_bad_files(index, self._limit, [bad_file, *self.files()])
                self._reasons[error.image_id] = error.reason
                log.warning("Continuing without %s/%s.", index.root, bad_file)
