"""The training step as CUDA graphs: when it is warmed up, captured, replayed, or left eager."""

from __future__ import annotations

import gc
import logging
import random
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from statistics import mean
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dali_imagenet.engine.graph_guards import Guards, batch_layout
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult
from dali_imagenet.engine.timer import COMMUNICATION, REPLAY
from dali_imagenet.optim import fused
from dali_imagenet.utils.device import CAPTURE_LOCK
from dali_imagenet.utils.errors import first_line

if TYPE_CHECKING:
    from dali_imagenet.engine.trainer import Trainer

log = logging.getLogger(__name__)

# Graphs are given up after this many changes in a row that each came before a capture had paid off.
_MOST_CHANGES, _REPLAYS_THAT_PAY = 12, 20
_MOST_REPLAYS_AHEAD = 4  # or the host would fill the GPU's memory with batches that wait their turn

Result = TypeVar("Result")


class _BatchGraph:
    """The work on one batch of a step. It reads `inputs`, into which each batch is copied."""

    def __init__(self, work: Callable[..., StepResult], inputs: Any, model: nn.Module, pool: Any) -> None:
        self.marks: list[torch.cuda.Event] = []  # around the communication, if there is any
        self._inputs = _tensors(inputs)
        self._graph, result = capture(partial(work, inputs, enter=self._enter), pool)
        self._result = result.detached()
        self._gradients = [(parameter, parameter.grad) for parameter in model.parameters()]

    def replay(self, inputs: Any) -> StepResult:
        for own, given in zip(self._inputs, _tensors(inputs), strict=True):
            own.copy_(given.detach(), non_blocking=True)
        self._graph.replay()
        for parameter, gradient in self._gradients:  # for hooks, and for a step that goes on eagerly
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return self._result

    def _enter(self, stage: str) -> None:
        if stage == COMMUNICATION or len(self.marks) == 1:
            self.marks.append(torch.cuda.Event(enable_timing=True, external=True))
            self.marks[-1].record()


class _CommunicationSamples:
    """Each replay records the same two events, so they can be read only when the GPU has caught up."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._steps = 0
        self._latest: tuple[list[torch.cuda.Event], torch.cuda.Event] | None = None

    def add(self, marks: list[torch.cuda.Event], finished: torch.cuda.Event) -> None:
        self._latest, self._steps = (marks, finished), self._steps + 1

    def sample(self) -> None:
        if self._latest and self._latest[1].query():
            start, end = self._latest[0]
            self._seconds.append(start.elapsed_time(end) / 1000)
            self._latest = None

    def total(self) -> float:
        if self._latest:
            self._latest[1].synchronize()
            self.sample()
        return mean(self._seconds) * self._steps if self._seconds else 0.0


class GraphedStep:
    """Steps run eagerly until one changes nothing that a graph would build in. The next is captured.

    So every warm-up step is a real one, and a capture, which runs no kernel, leaves no trace.
    """

    def __init__(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        self._trainer: Trainer = weakref.proxy(trainer)  # no cycle, so the graphs' memory goes with it
        self._optimizer = optimizer
        self.refusal: str | None = None  # why all further steps are eager
        self.warns = True  # of a refusal
        self._graphs: list[_BatchGraph] = []  # by the batch's place in a step
        self._ema_graphs: dict[bool, torch.cuda.CUDAGraph] = {}
        self._guards: Guards | None = None
        self._learning_rates: fused.LearningRates | None = None
        self._layouts: dict[int, Any] = {}
        self._examples: dict[int, Any] = {}  # a batch of each layout, on the meta device
        self._sums: dict[str, Tensor] = {}
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._changes = self._replays = self._pool_bytes = 0
        self._changed_at: int | None = None

    @property
    def is_replaying(self) -> bool:
        return bool(self._graphs)

    def why_not_capturable(self) -> str | None:
        """As far as that is known without trying."""
        trainer = self._trainer
        if trainer.device.type != "cuda":
            return "the model is not on a GPU"
        return trainer.sync.why_not_capturable() or fused.why_not_capturable(self._optimizer, trainer.model)

    def begin_epoch(self, phase: Phase) -> None:
        phase.accumulate_in(self._sums)
        self._communication = _CommunicationSamples()

    def end_epoch(self, phase: Phase) -> None:
        phase.timer.move(self._communication.total(), REPLAY, COMMUNICATION)

    def run(self, inputs: Any, part: int, phase: Phase) -> StepResult:
        """The work on a step's batch number `part`."""
        if self.refusal is None:
            self._prepare(inputs, part, phase)
        if self._learning_rates is None:
            return self._trainer.train_on(inputs, part, phase, phase.timer.enter)
        if part == 0:
            self._learning_rates.send()
        if self._graphs:
            return self._replay(inputs, part, phase)
        # Eager steps take the rates from the device too, so that a resumed run rounds as an unbroken one.
        with self._learning_rates.installed():
            result = self._trainer.train_on(inputs, part, phase, phase.timer.enter)
        if self.refusal is None and batch_layout(result.output) is None:  # a hook could not be given a copy
            self._give_up("the step's output holds other things than tensors, numbers and text")
        return result.detached()  # a living autograd graph would tie the capture to this stream

    def replay_ema(self, follows: bool) -> None:
        self._ema_graphs[follows].replay()

    def release(self) -> None:
        """Drop the graphs. They are captured again when they are next needed."""
        self._graphs, self._ema_graphs = [], {}

    def make_room(self) -> None:
        """For validation, which cannot use the graphs' memory."""
        if self._graphs and torch.cuda.mem_get_info(self._trainer.device)[0] < self._pool_bytes:
            self.release()
            self._trainer.precision.optimizer.zero_grad()
            torch.cuda.empty_cache()

    def _prepare(self, inputs: Any, part: int, phase: Phase) -> None:
        change = None
        if part == 0:
            change = self._guards.change(self._settings()) if self._guards else "the model"
        if (layout := batch_layout(inputs)) is None:
            self._give_up("a batch holds other things than tensors, numbers and text")
        elif layout != self._layouts.get(part):
            self._layouts[part] = layout
            self._examples[part] = _empty_like(inputs, torch.device("meta"))
            self._start_over(change or "a shape or a plain value in the batch", part)
        elif change:
            self._start_over(change, part)
        elif part == 0 and not self._graphs:
            self._capture(phase)

    def _start_over(self, change: str, part: int) -> None:
        trainer, optimizer = self._trainer, self._optimizer
        self.release()
        if self._changed_at != trainer.step:
            self._changes = 1 if self._replays >= _REPLAYS_THAT_PAY else self._changes + 1
            self._changed_at, self._replays = trainer.step, 0
        if self._changes > _MOST_CHANGES:
            self._give_up(f"{change} keeps changing")
        elif reason := self.why_not_capturable():
            self._give_up(reason)
        elif part == 0:
            fused.fuse(optimizer)
            self._learning_rates = fused.LearningRates(optimizer, trainer.device)
            ours = [vars(owner) for owner in (trainer.precision.scaler, trainer.ema) if owner]
            tables = [*ours, *fused.optimizer_tables(optimizer)]
            self._guards = Guards([trainer.model, trainer.task], self._settings(), tables)

    def _settings(self) -> dict[str, Any]:
        own = {name: getattr(self._trainer, name) for name in ("task", "clip_grad", "ema", "loss_weights")}
        return {**own, "state": self._optimizer.state, **fused.group_settings(self._optimizer)}

    def _capture(self, phase: Phase) -> None:
        assert self._learning_rates is not None
        self._trainer.precision.adopt_outside_changes()  # within a capture, it would be noted and not done
        self._trainer.precision.optimizer.zero_grad()  # or they would keep the eager steps' memory cached
        try:
            with capturing(self._trainer.device), self._learning_rates.installed(capturing=True):
                reserved = torch.cuda.memory_reserved()
                self._capture_all(phase)
                self._pool_bytes = torch.cuda.memory_reserved() - reserved
        except Exception as error:  # the same code has just run eagerly, so the capture is the cause
            self._give_up(why_it_failed(error))

    def _capture_all(self, phase: Phase) -> None:
        """All of a step's graphs before any runs: after a failure, the step can then start afresh."""
        trainer, pool = self._trainer, torch.cuda.graph_pool_handle()
        buffers: dict[str, Any] = {}
        made: dict[Any, _BatchGraph] = {}
        for part, weight in enumerate(trainer.loss_weights):
            if (layout := repr(self._layouts[part])) not in buffers:
                buffers[layout] = _empty_like(self._examples[part], trainer.device)
            kind = (part == 0, part == len(trainer.loss_weights) - 1, weight, layout)
            if kind not in made:  # the batches in the middle of a step share one graph
                work = partial(trainer.train_on, part=part, phase=phase)
                made[kind] = _BatchGraph(work, buffers[layout], trainer.model, pool)
            self._graphs.append(made[kind])
        if trainer.ema:
            for follows in (False, True):
                self._ema_graphs[follows], _ = capture(partial(trainer.ema.blend, follows), pool)

    def _replay(self, inputs: Any, part: int, phase: Phase) -> StepResult:
        phase.timer.enter(REPLAY)
        graph = self._graphs[part]
        if part == 0:
            self._trainer.precision.adopt_outside_changes()
            self._replays += 1
        self._communication.sample()
        result = graph.replay(inputs)
        self._in_flight.append(torch.cuda.current_stream(self._trainer.device).record_event())
        if graph.marks:
            self._communication.add(graph.marks, self._in_flight[-1])
        if len(self._in_flight) > _MOST_REPLAYS_AHEAD and not (oldest := self._in_flight.popleft()).query():
            oldest.synchronize()
        return result

    def _give_up(self, reason: str) -> None:
        self.release()
        self.refusal = reason
        if self.warns:
            log.warning("Training without CUDA graphs: %s.", reason)


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _empty_like(batch: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, partial(torch.empty_like, device=device), batch)


class _HostRandomnessError(Exception):
    """A replay would repeat whatever was drawn."""


@contextmanager
def capturing(device: torch.device) -> Iterator[None]:
    """For `capture`. Our loaders pause, and no garbage is collected, since a finaliser may use the GPU."""
    collects, python_state, numpy_state = gc.isenabled(), random.getstate(), np.random.get_state()
    with CAPTURE_LOCK, torch.cuda.device(device), torch.random.fork_rng(devices=[]):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has its own pool, and cannot use what eager steps have cached
        gc.disable()
        try:
            before = _host_generators()
            yield
            torch.cuda.synchronize()  # torch sets a graph's random state up on the capture's stream
            if _host_generators() != before:
                raise _HostRandomnessError
        except BaseException:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            raise
        finally:
            if collects:
                gc.enable()


def capture(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Python runs, but no kernel does."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        # By default, CUDA would also forbid what NCCL's and DALI's own threads do meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with (
                suppress(RuntimeError),
                warnings.catch_warnings(action="ignore"),
            ):  # the first names the cause
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph, result


def why_it_failed(error: Exception) -> str:
    if isinstance(error, _HostRandomnessError):
        return "the step draws random numbers on the host"
    if isinstance(error, torch.OutOfMemoryError):
        return "the capture ran out of GPU memory"
    frames = traceback.extract_tb(error.__traceback__)
    place = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0]))
    is_wait = "not permitted when stream is capturing" in str(error) or "between CPU and CUDA" in str(error)
    cause = "the step waits for the GPU" if is_wait else f"the capture failed ({first_line(error)})"
    return f"{cause} at {place.filename}:{place.lineno}"


def _host_generators() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), rest


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _recover(pool)
        raise


def _recover(pool: Any) -> None:
    """After a void capture, torch's allocator and random generator may both believe that it goes on."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    generator = torch.cuda.default_generators[device]
    generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
