"""Runs a planned pipe epoch by epoch, through a DALIClassificationIterator."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from nvidia.dali.plugin.pytorch import DALIClassificationIterator

from dali_imagenet.pipelines.bad_files import Casualties
from dali_imagenet.pipelines.dali_feed import Inputs
from dali_imagenet.pipelines.dali_pipes import PlannedPipe
from dali_imagenet.pipelines.plan import Samples, plan_batches
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.threads import map_ahead

_Batches = Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


@dataclass(eq=False)
class _Job:
    samples: Samples
    through_pillow: bool = False


class DaliExecutor:
    """Keeps one pipe over the epochs. An epoch that is left unfinished takes its pipe with it."""

    def __init__(self, make_pipe: Callable[[], PlannedPipe], casualties: Casualties) -> None:
        self._make_pipe, self._casualties = make_pipe, casualties
        self._idle: list[tuple[PlannedPipe, DALIClassificationIterator | None]] = [(make_pipe(), None)]
        self._plan = self._idle[0][0].plan
        self._preparer = ThreadPoolExecutor(1, "feed")

    def run(self, epoch: int, batches: Iterator[Positions]) -> _Batches:
        """DALI fails a whole batch without naming the image. Pillow then reads all that was under way."""
        jobs: Iterator[_Job] = map(_Job, plan_batches(self._plan, epoch, batches))
        while True:
            under_way: deque[_Job] = deque()
            try:
                yield from self._run_jobs(epoch, jobs, under_way)
                return
            except UserError:
                raise
            except (RuntimeError, ValueError, IndexError):
                if all(job.through_pillow for job in under_way) or self._plan.index.is_raw:
                    raise
                jobs = chain([_Job(job.samples, through_pillow=True) for job in under_way], jobs)

    def _run_jobs(self, epoch: int, jobs: Iterator[_Job], under_way: deque[_Job]) -> _Batches:
        pipe, iterator = self._idle.pop() if self._idle else (self._make_pipe(), None)
        fed: deque[tuple[_Job, Inputs]] = deque()

        def taken() -> Iterator[_Job]:
            for job in jobs:
                under_way.append(job)
                yield job

        def prepare(job: _Job) -> tuple[_Job, Inputs | None]:
            make = partial(pipe.feed.prepare, all_through_pillow=job.through_pillow)
            return job, self._casualties.making(make, epoch, job.samples)

        def prepared() -> Iterator[Inputs]:  # in a thread, since preparing can mean reading or decoding
            for job, inputs in map_ahead(self._preparer, prepare, taken(), ahead=2):
                if inputs is None:
                    under_way.remove(job)
                else:
                    fed.append((job, inputs))
                    yield inputs

        stream = prepared()
        if (first := next(stream, None)) is not None:  # DALI refuses an empty source
            pipe.feed.inputs = chain([first], stream)
            if iterator is None:
                iterator = DALIClassificationIterator(pipe, prepare_first_batch=False)
            else:
                iterator.reset()
            while (outputs := next(iterator, None)) is not None:
                job, inputs = fed.popleft()
                under_way.remove(job)
                yield (
                    outputs[0]["data"].permute(0, 3, 1, 2),
                    outputs[0]["label"][:, 0],
                    torch.from_numpy(inputs.ids),
                )
        self._idle = [(pipe, iterator)]
