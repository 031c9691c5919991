"""Runs a planned pipe epoch by epoch, through a DALIClassificationIterator."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali.plugin.pytorch import DALIClassificationIterator

from dali_imagenet.pipelines.dali_pipes import PlannedPipe
from dali_imagenet.pipelines.plan import Samples, plan_batches
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.threads import map_ahead


class DaliExecutor:
    """Keeps one pipe over the epochs. An epoch that is left unfinished takes its pipe with it."""

    def __init__(self, make_pipe: Callable[[], PlannedPipe]) -> None:
        self._make_pipe = make_pipe
        self._idle: list[tuple[PlannedPipe, DALIClassificationIterator | None]] = [(make_pipe(), None)]
        self._preparer = ThreadPoolExecutor(1, "feed")

    def run(
        self, epoch: int, batches: Iterator[Positions]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        first = next(batches, None)
        if first is None:  # DALI refuses an empty source
            return
        pipe, iterator = self._idle.pop() if self._idle else (self._make_pipe(), None)
        plan = pipe.plan
        in_flight: deque[NDArray[np.int64]] = deque()

        def planned() -> Iterator[Samples]:
            for samples in plan_batches(plan, epoch, chain([first], batches)):
                in_flight.append(samples.ids)
                yield samples

        if plan.index.extents is None:
            pipe.feed.inputs = map(pipe.feed.prepare, planned())
        else:  # checking a shard's images reads them, which the training thread must not wait for
            pipe.feed.inputs = map_ahead(self._preparer, pipe.feed.prepare, planned(), ahead=2)
        if iterator is None:
            iterator = DALIClassificationIterator(pipe, prepare_first_batch=False)
        else:
            iterator.reset()
        while True:
            try:
                (batch,) = next(iterator)
            except StopIteration:
                break
            except UserError:
                raise
            except (RuntimeError, ValueError, IndexError):
                # DALI fails a whole batch without naming the image. This names it, if one is at fault.
                for image_id in np.concatenate(in_flight):
                    pipe.feed.reader.pixels(image_id)
                raise
            yield (
                batch["data"].permute(0, 3, 1, 2),
                batch["label"][:, 0],
                torch.from_numpy(in_flight.popleft()),
            )
        self._idle = [(pipe, iterator)]
