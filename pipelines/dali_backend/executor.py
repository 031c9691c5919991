"""Runs a DALI pipeline epoch by epoch, in a background thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from nvidia.dali import Pipeline
from nvidia.dali.plugin.pytorch.torch_utils import to_torch_tensor
from torch import Tensor

from dali_imagenet.pipelines.bad_files import BadSampleTracker
from dali_imagenet.pipelines.dali_backend.feed import DALI_ERRORS, Care, Inputs
from dali_imagenet.pipelines.dali_backend.pipes import PlannedPipe
from dali_imagenet.pipelines.executor import (
    BATCHES_AHEAD,
    Batch,
    loader_pool,
    on_own_stream,
    record_stream,
)
from dali_imagenet.pipelines.sampler import Positions, Samples, plan_batches
from dali_imagenet.pipelines.threads import iterate_ahead, map_ahead
from dali_imagenet.utils.errors import UserError, first_line


@dataclass(eq=False)
class _Job:
    samples: Samples
    care: Care = Care.NONE


class DaliExecutor:
    """Reuses one pipeline across epochs. If an epoch is left unfinished, its pipeline is discarded."""

    def __init__(
        self,
        make_pipe: Callable[[], PlannedPipe],
        bad_samples: BadSampleTracker,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._make_pipe, self._bad_samples, self._dtype = make_pipe, bad_samples, dtype
        self._idle = [make_pipe()]
        self._plan, gpu = self._idle[0].plan, self._idle[0].device_id
        self._device = torch.device("cuda", gpu) if self._idle[0].options.on_gpu else torch.device("cpu")
        self._runner = loader_pool(1, "dali", self._device)

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        for images, labels, ids in iterate_ahead(self._runner, self._run(epoch, batches), BATCHES_AHEAD):
            record_stream(images, labels)
            yield images, labels, ids

    def _run(self, epoch: int, batches: Iterator[Positions]) -> Generator[Batch, None, None]:
        """After a failure, the oldest batch in flight is run alone, and the others start again unchanged.

        Which batches are in flight depends on where the run began, so it must not affect their pixels.
        """
        planned, again = map(_Job, plan_batches(self._plan, epoch, batches)), deque[_Job]()

        def jobs() -> Iterator[_Job]:
            while job := (again.popleft() if again else next(planned, None)):
                yield job

        while True:
            in_flight: deque[_Job] = deque()
            try:
                yield from self._run_jobs(epoch, jobs(), in_flight)
                return
            except UserError:
                raise
            except DALI_ERRORS:
                if not in_flight or self._plan.index.is_raw:
                    raise
            yield from self._run_alone(epoch, in_flight.popleft().samples)
            again.extendleft(reversed(in_flight))

    def _run_alone(self, epoch: int, samples: Samples) -> list[Batch]:
        """DALI fails a whole batch without naming the image, so look for it with more and more care."""

        def attempt(care: Care) -> list[Batch]:
            return list(self._run_jobs(epoch, iter([_Job(samples, care)]), deque()))

        for care in (Care.NONE, Care.CHECK_PIXELS):
            try:
                return attempt(care)
            except UserError:
                raise
            except DALI_ERRORS:
                continue
        return attempt(Care.DECODE)

    def _run_jobs(self, epoch: int, jobs: Iterator[_Job], in_flight: deque[_Job]) -> Iterator[Batch]:
        pipe = self._idle.pop() if self._idle else self._make_pipe()
        fed: deque[tuple[_Job, Inputs]] = deque()

        def tracked_jobs() -> Iterator[_Job]:
            for job in jobs:
                in_flight.append(job)
                yield job

        def prepare(job: _Job) -> tuple[_Job, Inputs | None]:
            make = partial(pipe.feed.prepare, care=job.care)
            return job, self._bad_samples.make_batch(make, epoch, job.samples)

        def prepared() -> Iterator[Inputs]:  # in a thread, because preparing may read or decode
            for job, inputs in map_ahead(pipe.feed.preparers, prepare, tracked_jobs(), BATCHES_AHEAD):
                if inputs is None:
                    in_flight.remove(job)
                else:
                    fed.append((job, inputs))
                    yield inputs

        stream = prepared()
        if (first := next(stream, None)) is not None:  # DALI refuses an empty source
            pipe.feed.inputs = chain([first], stream)
            self._build(pipe)
            pipe.reset()
            pipe.schedule_run()
            while not pipe.empty():
                # PlannedPipe.share_outputs would raise at the first bad image, but a loader continues.
                images, labels = self._as_tensors(Pipeline.share_outputs(pipe))
                pipe.release_outputs()
                pipe.schedule_run()
                job, inputs = fed.popleft()
                inputs.sources.clear()
                in_flight.remove(job)
                yield images.permute(0, 3, 1, 2), labels[:, 0], torch.from_numpy(inputs.ids)
        self._idle = [pipe]

    def _build(self, pipe: PlannedPipe) -> None:
        try:
            pipe.build()
        except RuntimeError as error:
            if self._device.type == "cpu":
                raise
            cause = first_line(error).rstrip(":")
            raise UserError(
                f"DALI cannot use the GPU ({cause}). Run `dali-imagenet doctor`, or use --loader torch."
            ) from error

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _as_tensors(self, outputs: Any) -> tuple[Tensor, Tensor]:
        """Convert DALI's outputs to torch tensors. GPU outputs are copied instead of shared.

        When a shared tensor is freed, a DALI thread synchronizes the whole device, which would invalidate
        a CUDA graph capture.
        """
        on_gpu = self._device.type == "cuda"
        with on_own_stream(self._stream) if on_gpu else nullcontext():
            images, labels = (to_torch_tensor(output.as_tensor(), copy=on_gpu) for output in outputs)
            return images.to(self._dtype), labels
