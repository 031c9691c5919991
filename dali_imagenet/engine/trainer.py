"""The one training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from typing import Any

import torch
from torch import nn

from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.compile import Compiled
from dali_imagenet.engine.cuda_graph import GraphedStep
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.hook import Hook, hook_states, restore_hooks
from dali_imagenet.engine.metrics import TIMINGS, Phase
from dali_imagenet.engine.task import ImageClassification, StepResult, Task, prepare_batch, run_forward
from dali_imagenet.engine.timer import COMMUNICATION, HOOKS
from dali_imagenet.optim.fused import restore_optimizer
from dali_imagenet.pipelines.loaders import TrainLoader
from dali_imagenet.precision.modes import Precision, choose_precision
from dali_imagenet.utils.device import host_copy
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.randomness import hash_coordinates
from dali_imagenet.utils.schedules import Schedule


class Trainer:
    """Trains an fp32 model, already on its device, on every rank of the process group if there is one.

    A loader is any sized iterable of batches. One with an `epoch(n)` method is iterated through that.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        train_loader: Any = None,
        val_loader: Any = None,
        *,
        task: Task | None = None,
        precision: Precision | str = "fp32",
        sync: GradientSync | None = None,
        schedule: Schedule | None = None,
        hooks: Sequence[Hook] = (),
        seed: int = 0,
        compile: str = "off",
        accumulate: int = 1,
        clip_grad: float = 0.0,
        ema: ModelEma | None = None,
        cuda_graph: bool = False,
    ) -> None:
        if accumulate < 1 or (accumulate > 1 and hasattr(train_loader, "loss_weights")):
            raise UserError("accumulate must be at least 1. With one of our loaders, give it to the loader.")
        self.model, self.optimizer, self._accumulate = model, optimizer, accumulate
        self.train_loader, self.val_loader = train_loader, val_loader
        self.device = next(model.parameters()).device
        self.world = World.current()
        self.task = task or ImageClassification()
        self.precision = choose_precision(precision, self.device) if isinstance(precision, str) else precision
        self.sync = sync or GradientSync()
        self.schedule, self.hooks, self.seed = schedule, list(hooks), seed
        self.clip_grad, self.ema = clip_grad, ema
        self.epoch = 0  # epochs finished
        self.step = 0  # optimizer steps, skipped ones included
        self.history: list[dict[str, Any]] = []
        self._training: Phase | None = None
        self._position = 0  # in the epoch: samples over all ranks, or for a loader that is not ours, batches
        self._awaiting_validation: dict[str, float] | None = None  # the training figures
        self._resumed: dict[str, Any] | None = None  # a loaded state's epoch, until it is taken up
        self.sync.attach(model)  # first, so that master weights are made from rank 0's exact values
        self.precision.attach(model, optimizer)
        self.sync.reducer.loss_scale = self.precision.scaler.scale if self.precision.scaler else None
        if ema:
            ema.attach(self.precision)
        self.loss_weights = self._loss_weights()
        self.graphs = GraphedStep(self, optimizer) if cuda_graph and optimizer else None
        self._is_training = False  # within fit or train_epoch
        # Validation stays eager: it then gives what --evaluate gives, and its short batch compiles nothing.
        self._training_model = (
            model if compile == "off" else Compiled(model, compile, len(self.loss_weights), cuda_graph)
        )

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"]) if self.optimizer else 0.0

    @property
    def is_replaying(self) -> bool:
        """Whether steps are being replayed as CUDA graphs."""
        return self.graphs is not None and self.graphs.is_replaying

    def fit(self, epochs: int) -> list[dict[str, Any]]:
        """Train and validate until `epochs` epochs are finished. Return a record for each."""
        if self.step == 0:
            self._notify("on_start")
        with self.keep_graphs():
            while self.epoch < epochs:
                train = self._awaiting_validation = self.train_epoch()
                val = self.validate() if self.val_loader is not None else {}
                ema = self.validate(use_ema=True) if val and self.ema else {}
                self._awaiting_validation = None
                self.history.append(self._record(train, val, ema))
                self._notify("on_epoch_end", self.history[-1])
        self._notify("on_end")
        return self.history

    def train_epoch(self, max_steps: int | None = None) -> dict[str, float]:
        """Train the next epoch, or only its first `max_steps`. Return its figures over all ranks."""
        if self.optimizer is None or self.train_loader is None:
            raise UserError("Training needs an optimizer and a train_loader.")
        resumed, self._resumed, self._awaiting_validation = self._resumed, None, None
        if resumed and "figures" in resumed["progress"]:
            self.epoch += 1
            return resumed["progress"]["figures"]
        weights = self.loss_weights = self._loss_weights()
        steps = len(self.train_loader) // len(weights)
        if not steps:
            raise UserError(f"A step takes {len(weights)} batch(es), but the train_loader has fewer.")
        self.model.train()
        phase, batches = self._begin_training(max_steps, resumed)
        with self.keep_graphs():
            for batch, part in zip(batches, cycle(range(len(weights)))):
                if part == 0:
                    progress = self.epoch + phase.batches_done // len(weights) / steps
                    self._prepare_step(progress)
                inputs = prepare_batch(self.task, self.model, batch)
                if self.graphs:
                    result = self.graphs.run(inputs, part, phase)
                else:
                    result = self.train_on(inputs, part, phase, phase.timer.enter)
                phase.add(batch, result)
                phase.is_result_borrowed = self.is_replaying
                if part == len(weights) - 1:
                    self._finish_step(progress, phase)
        if self.graphs:
            self.graphs.end_epoch(phase)
        self.epoch, self._training = self.epoch + 1, None
        return self._end(phase)

    def train_on(self, inputs: Any, part: int, phase: Phase, enter: Callable[[str], None]) -> StepResult:
        """The device's work on a step's batch number `part`: what a CUDA graph captures.

        `enter` is told of each stage as it begins.
        """
        completes_step = part == len(self.loss_weights) - 1
        if part == 0:
            self.precision.zero_grad()
        with self.precision.autocast():
            result = run_forward(self.task, self._training_model, inputs)
        enter("backward")
        with self.sync.backward(communicate=completes_step):
            self.precision.backward(result.loss * self.loss_weights[part])
            if completes_step and self.sync.active:
                enter(COMMUNICATION)  # what backward has not hidden of it
        enter("update")
        phase.accumulate(result)
        if completes_step:
            if self.clip_grad:
                self.precision.clip(self.clip_grad)
            self.precision.step()
        return result

    @torch.no_grad()
    def validate(self, max_steps: int | None = None, *, use_ema: bool = False) -> dict[str, float]:
        """Score the validation set with rank 0's BatchNorm statistics, which a checkpoint would hold."""
        if self.val_loader is None:
            raise UserError("Validation needs a val_loader.")
        if use_ema and not self.ema:
            raise UserError("This trainer keeps no moving average.")
        ema = self.ema if use_ema else None
        if self.graphs:
            self.graphs.make_room()
        self.sync.share_buffers(ema.weights if ema else None)
        self.model.eval()
        phase = Phase("val", min(len(self.val_loader), max_steps or len(self.val_loader)), self.device)
        phase.uses_ema = use_ema
        self._notify("on_phase_start", phase)
        with ema.swapped_in() if ema else nullcontext():  # not at the phase's end, where hooks may save
            for batch in phase.timer.waiting_for(
                islice(batches_from(self.val_loader, self.epoch), max_steps)
            ):
                with self.precision.autocast():
                    result = self.task.step(self.model, batch)
                phase.accumulate(result)
                phase.add(batch, result)
                phase.timer.enter(HOOKS)
                self._notify("on_step", phase)
                if phase.is_abandoned:
                    break
        return self._end(phase)

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the host, of all that resuming after this step needs. Any precision can load it.

        Of what differs between ranks, it has this rank's. See `rank_state`.
        """
        return host_copy(
            {
                "epoch": self.epoch - (self._awaiting_validation is not None),
                "step": self.step,
                "progress": self._progress(),
                "ranks": self._resumed["ranks"] if self._resumed else {self.world.rank: self.rank_state()},
                "state_dict": self.precision.weights(),
                **({"state_dict_ema": self.ema.weights} if self.ema else {}),
                "optimizer": self.optimizer.state_dict() if self.optimizer else None,
                "precision": self.precision.state_dict(),
                "history": self.history,
            }
        )

    def rank_state(self) -> dict[str, Any]:
        """The state of the running sums, the hooks and the sync. A state's `ranks` maps ranks to these."""
        totals = self._training.totals() if self._training else {}
        return host_copy({"totals": totals, "hooks": hook_states(self.hooks), "sync": self.sync.state_dict()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The optimizer takes back its momentum, but keeps the settings that it was built with."""
        self.precision.load_weights(state["state_dict"])
        self.precision.load_state_dict(state["precision"])
        progress, ranks = state.get("progress"), state.get("ranks", {})
        if self.ema:
            self.ema.load(state.get("state_dict_ema", state["state_dict"]))
        if self.optimizer and state["optimizer"]:
            restore_optimizer(self.optimizer, state["optimizer"])
            for group in self.optimizer.param_groups if self.schedule and progress else ():
                group["lr"] = state["progress"]["lr"]  # the epoch may have no step left to set it
        self.epoch, self.step, self.history = state["epoch"], state["step"], list(state["history"])
        self._training = self._awaiting_validation = None
        self._resumed = {"progress": progress, "ranks": ranks} if progress else None
        restore_hooks(self.hooks, ranks, self.world.rank)
        self.sync.load_states({rank: own.get("sync", {}) for rank, own in ranks.items()})

    def _progress(self) -> dict[str, Any] | None:
        """How far the unfinished epoch has come."""
        if self._training:
            return {"position": self._position, "seconds": self._training.seconds, "lr": self.lr}
        if self._awaiting_validation is not None:
            return {"figures": self._awaiting_validation, "lr": self.lr}
        return self._resumed and self._resumed["progress"]

    def _loss_weights(self) -> list[float]:
        """An optimizer step takes one batch for each."""
        return getattr(self.train_loader, "loss_weights", [1 / self._accumulate] * self._accumulate)

    def _prepare_step(self, progress: float) -> None:
        self.sync.reducer.progress = progress
        if self.schedule and self.optimizer:
            for group in self.optimizer.param_groups:
                group["lr"] = self.schedule(progress)
        # Dropout and its like then need no saved generator state.
        seed = int(hash_coordinates(self.seed, self.step, self.world.rank)[0] >> 1)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _finish_step(self, progress: float, phase: Phase) -> None:
        self.step += 1
        self._position += step_length(self.train_loader, len(self.loss_weights))
        if self.ema:
            blend = self.graphs.replay_ema if self.graphs and self.is_replaying else None
            self.ema.update(self.step, progress, blend)
        phase.timer.enter(HOOKS)
        self._notify("on_step", phase)

    @contextmanager
    def keep_graphs(self) -> Iterator[None]:
        """Graphs with an all-reduce end with the outermost call: NCCL does not shut down while one exists."""
        is_outermost, self._is_training = not self._is_training, True
        try:
            yield
        finally:
            self._is_training = not is_outermost
            if is_outermost and self.graphs and self.sync.active:
                self.graphs.release()

    def _begin_training(
        self, max_steps: int | None, resumed: dict[str, Any] | None
    ) -> tuple[Phase, Iterator[Any]]:
        loader, batches_in_a_step = self.train_loader, len(self.loss_weights)
        self._position, done = place_in_epoch(loader, resumed["progress"]["position"] if resumed else 0)
        limit = max_steps and max_steps * batches_in_a_step
        if left_over := len(loader) % batches_in_a_step:
            limit = min(limit or len(loader), len(loader) - left_over - done)
        batches = min(len(loader), len(loader) if limit is None else done + limit)
        phase = self._training = Phase("train", batches, self.device, self.precision.scaler is not None)
        if resumed:  # with another number of ranks, the saved sums are dealt out among them
            own = [
                state for rank, state in resumed["ranks"].items() if rank % self.world.size == self.world.rank
            ]
            phase.resume(done, resumed["progress"]["seconds"], [state["totals"] for state in own])
        if self.graphs:
            self.graphs.begin_epoch(phase)
        self._notify("on_phase_start", phase)
        if resumed:  # hooks reset their counters there
            restore_hooks(self.hooks, resumed["ranks"], self.world.rank)
        return phase, phase.timer.waiting_for(islice(batches_from(loader, self.epoch, self._position), limit))

    def _end(self, phase: Phase) -> dict[str, float]:
        phase.finish(self.world)
        self._notify("on_phase_end", phase)
        return phase.figures

    def _record(
        self, train: dict[str, float], val: dict[str, float], ema: dict[str, float]
    ) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "lr": self.lr,
            **{f"train_{name}": value for name, value in train.items() if name not in TIMINGS},
            **{f"val_{name}": value for name, value in val.items() if name not in TIMINGS},
            **{f"ema_{name}": value for name, value in ema.items() if name not in (*TIMINGS, "samples")},
            **{name: train[name] for name in TIMINGS if name in train},
            "world_size": self.world.size,
            **self.precision.metrics(),
        }

    def _notify(self, event: str, *details: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *details)


def place_in_epoch(loader: Any, position: int) -> tuple[int, int]:
    """The position, within a dataset that may have shrunk, and how many batches count as done there."""
    if not isinstance(loader, TrainLoader):
        return position, position
    position = min(position, len(loader.index))
    return position, len(loader) - loader.steps_left(position) * len(loader.loss_weights)


def batches_from(loader: Any, epoch: int, position: int = 0) -> Iterable[Any]:
    """Ours start at a sample. Others make the batches before `position` again, and those are dropped."""
    if isinstance(loader, TrainLoader):
        return loader.epoch(epoch, position)
    return islice(loader.epoch(epoch) if hasattr(loader, "epoch") else loader, position, None)


def step_length(loader: Any, batches_in_a_step: int) -> int:
    return loader.global_batch if isinstance(loader, TrainLoader) else batches_in_a_step
