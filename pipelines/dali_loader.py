"""Runs a planned pipe epoch by epoch, through a DALIClassificationIterator."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali.plugin.pytorch import DALIClassificationIterator
from PIL import Image

from dali_imagenet.pipelines.dali_pipes import PlannedPipe
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.plan import Samples
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.errors import UserError, first_line


class DaliExecutor:
    """Keeps one pipe over the epochs. An epoch that is left unfinished takes its pipe with it."""

    def __init__(self, make_pipe: Callable[[], PlannedPipe]) -> None:
        self._make_pipe = make_pipe
        self._idle: list[tuple[PlannedPipe, DALIClassificationIterator | None]] = [(make_pipe(), None)]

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
            for positions in chain([first], batches):
                samples = plan.samples(epoch, positions)
                in_flight.append(samples.ids)
                yield samples

        pipe.execute(planned())
        if iterator is None:
            iterator = DALIClassificationIterator(pipe, prepare_first_batch=False)
        else:
            iterator.reset()
        while True:
            try:
                (batch,) = next(iterator)
            except StopIteration:
                break
            except (RuntimeError, ValueError, IndexError) as error:
                _blame_a_file(plan.index, np.concatenate(in_flight), error)
                raise
            yield (
                batch["data"].permute(0, 3, 1, 2),
                batch["label"][:, 0],
                torch.from_numpy(in_flight.popleft()),
            )
        self._idle = [(pipe, iterator)]


def _blame_a_file(index: DatasetIndex, suspects: NDArray[np.int64], cause: Exception) -> None:
    """DALI fails a whole batch without naming the image. Raise a UserError if one is at fault."""
    for image_id in suspects:
        path = index.root / index.path(image_id)
        try:
            with Image.open(path) as image:
                image.load()
                unchanged = image.size == tuple(index.sizes[image_id])
        except (OSError, ValueError, SyntaxError) as error:
            raise UserError(f"Cannot decode {path}: {first_line(error)}. Replace or remove it.") from cause
        if not unchanged:
            raise UserError(f"{path} was replaced during the run. Start again with --resume.") from cause
