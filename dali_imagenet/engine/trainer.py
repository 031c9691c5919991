"""The training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import cycle, islice
from typing import Any

import torch
from torch import nn

from dali_imagenet.checkpoint.ranking import is_scored
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.compile import Compiled
from dali_imagenet.engine.cuda_graph.step import GraphedStep
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.hook import Hook, hook_states, restore_hooks
from dali_imagenet.engine.metrics import TIMINGS, Phase
from dali_imagenet.engine.task import ImageClassification, StepResult, Task, prepare_batch, run_forward
from dali_imagenet.engine.timer import COMMUNICATION, HOOKS
from dali_imagenet.engine.user_objects import (
    EpochTeller,
    FrozenModes,
    check_is_divided,
    parameters_outside,
    without_padding,
)
from dali_imagenet.optim.fused import restore_optimizer
from dali_imagenet.pipelines.loaders import StepLoader
from dali_imagenet.pipelines.randomness import hash_coordinates
from dali_imagenet.precision.modes import Precision, choose_precision
from dali_imagenet.utils.device import host_copy
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.schedules import Schedule, learning_rate_scales, set_learning_rate


class Trainer:
    """Trains and validates a model, on every rank of the process group if there is one. It writes no files.

    Args:
        model: An fp32 model that is already on its device. `precision` may convert it in place.
        optimizer: An optimizer for the model's parameters. Only training needs one. Parameters of the task
            or its loss are added to it, and are averaged over the ranks and saved as the model's are.
        train_loader: A loader from `dali_imagenet.pipelines`, or any sized iterable of batches. If it has
            an `epoch(n)` method, the batches of epoch `n` come from that method. A `DataLoader`'s
            sampler and dataset are told the epoch through `set_epoch`.
        val_loader: The same, for validation. Without it, `fit` does not validate.
        task: An object whose `step(model, batch)` returns a `StepResult`. The default is image
            classification with cross-entropy, for batches of `(images, labels, ...)`.
        precision: "fp32", "bf16", "amp" (fp16 autocast), "fp16" (a half model with fp32 master weights)
            or "auto".
        sync: How gradients are averaged over the ranks; see `gradient_sync`. The default is a dense
            all-reduce after backward.
        schedule: A function from progress, in fractional epochs, to the learning rate. It is called
            before each step. Parameter groups keep the ratios of their own rates, and timm's `lr_scale`.
        hooks: `Hook` objects, which are called in this order.
        seed: Before each step, torch's generator is seeded from this seed, the step and the rank.
        compile: "off", or the `torch.compile` mode for training: "default", "cudagraphs" or "max-autotune".
        accumulate: The number of batches in an optimizer step. With a loader from
            `dali_imagenet.pipelines`, give this to the loader instead.
        gradient_factor: Multiplies the loss before backward. With `accumulate`'s value, batches are summed.
        clip_grad: The maximum norm of the gradients. 0 turns clipping off.
        ema: A `ModelEma`, to keep and validate an exponential moving average of the weights.
        cuda_graph: Replay the training step as CUDA graphs. If the step cannot be captured, it runs
            eagerly after a warning.
        val_every: `fit` validates every this many epochs, and after its last.

    Attributes:
        epoch: The number of finished epochs.
        step: The number of optimizer steps, including those that were skipped after an overflow.
        history: The record of each epoch that `fit` has finished.
        config: The job's `Config` under `train` and `run`, and otherwise None.
        world: Has this process's `rank`, and the number of ranks as `size`.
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
        gradient_factor: float = 1.0,
        clip_grad: float = 0.0,
        ema: ModelEma | None = None,
        cuda_graph: bool = False,
        val_every: int = 1,
    ) -> None:
        if val_every < 1:
            raise UserError(f"val_every must be at least 1, not {val_every}.")
        if accumulate < 1 or (accumulate > 1 and hasattr(train_loader, "loss_weights")):
            raise UserError("accumulate must be at least 1. With one of our loaders, give it to the loader.")
        self.model, self.optimizer, self._accumulate = model, optimizer, accumulate
        self.train_loader, self.val_loader, self.val_every = train_loader, val_loader, val_every
        self.device = next(model.parameters()).device
        self.world = World.current()
        self.task = task or ImageClassification()
        self.precision = choose_precision(precision, self.device) if isinstance(precision, str) else precision
        self.sync = sync or GradientSync()
        self.schedule, self.hooks, self.seed = schedule, list(hooks), seed
        self._gradient_factor, self.clip_grad, self.ema = gradient_factor, clip_grad, ema
        self.epoch = 0  # epochs finished
        self.step = 0  # optimizer steps, skipped ones included
        self.history: list[dict[str, Any]] = []
        self.config: Config | None = None
        self.is_stopped = False  # the last `fit` ended by `request_stop`
        self._is_stop_requested = False
        self._training: Phase | None = None
        self._epoch_teller, self._modes = EpochTeller(), FrozenModes()
        # Whether a hook's exception is put off, given the hook, the event, its arguments and the exception.
        self.defers_error: Callable[[Hook, str, Sequence[Any], Exception], bool] = lambda *_: False
        check_is_divided(train_loader, self.world)
        self._objective = parameters_outside(model, optimizer, self.task)
        self._position = 0  # in the epoch: samples over all ranks for a StepLoader, otherwise batches
        self._awaiting_validation: dict[str, float] | None = None  # the training metrics, until validated
        self._resumed: dict[str, Any] | None = None  # a loaded unfinished epoch, until training resumes
        # First, so that master weights are made from rank 0's exact values.
        self.sync.attach(model, self._objective)
        self.precision.attach(model, optimizer)
        self.sync.reducer.loss_scale = self.precision.scaler.scale if self.precision.scaler else None
        if ema:
            ema.attach(self.precision)
        self.loss_weights = self._loss_weights()
        self.graphs = GraphedStep(self, optimizer) if cuda_graph and optimizer else None
        # Validation is not compiled, so it matches --evaluate and its short last batch needs no recompile.
        self._training_model = model
        if compile not in ("off", "auto"):  # "auto" is a `Config`'s default, and nothing is timed here
            self._training_model = Compiled(model, compile, len(self.loss_weights), is_captured=cuda_graph)

    @property
    def lr(self) -> float:
        """The schedule's learning rate; without one, the first parameter group's; 0 without an optimizer."""
        if not self.optimizer:
            return 0.0
        scales = learning_rate_scales(self.optimizer) if self.schedule else [1.0]
        number = scales.index(1) if 1 in scales else scales.index(max(scales))
        return float(self.optimizer.param_groups[number]["lr"]) / (scales[number] or 1)

    @property
    def is_replaying(self) -> bool:
        """Whether steps are being replayed as CUDA graphs."""
        return self.graphs is not None and self.graphs.is_replaying

    def request_stop(self) -> None:
        """End `fit` once the current epoch is trained, validated and saved. One rank's call is enough."""
        self._is_stop_requested = True

    def fit(self, epochs: int) -> list[dict[str, Any]]:
        """Train and validate until `epochs` epochs are finished, or a hook calls `request_stop`.

        Args:
            epochs: The total number of epochs, including those that are already finished.

        Returns:
            `history`. Each record has `epoch`, `lr`, and metrics such as `train_loss` and `val_top1`. An
            epoch that `val_every` skips has no `val_` and `ema_` metrics.
        """
        if self.step == 0:
            self._notify("on_start")
        self.is_stopped = False
        while self.epoch < epochs and not self.is_stopped:
            train = self._awaiting_validation = self.train_epoch()
            scores = self._scores(is_due=self.epoch % self.val_every == 0 or self.epoch == epochs)
            self._awaiting_validation = None
            self.history.append(self._epoch_record(train, scores))
            self._notify("on_epoch_end", self.history[-1])
            self.is_stopped = any(self.world.gather(self._is_stop_requested))
            self._is_stop_requested = False
        self._score_last_epoch()
        self._notify("on_end")
        return self.history

    def train_epoch(self, max_steps: int | None = None) -> dict[str, float]:
        """Train the next epoch, or the rest of a resumed one.

        Args:
            max_steps: Stop after this many optimizer steps. The epoch still counts as finished.

        Returns:
            The metrics over all ranks: `loss`, the task's metrics (by default `top1` and `top5`),
            `samples`, `images_per_s`, and shares of the time such as `data_share`.
        """
        if self.optimizer is None or self.train_loader is None:
            raise UserError("Training needs an optimizer and a train_loader.")
        resumed, self._resumed, self._awaiting_validation = self._resumed, None, None
        if resumed and "figures" in resumed["progress"]:  # saved after training, before validation ended
            self.epoch += 1
            return resumed["progress"]["figures"]
        weights = self.loss_weights = self._loss_weights()
        steps = len(self.train_loader) // len(weights)
        if not steps:
            raise UserError(f"A step takes {len(weights)} batch(es), but the train_loader has fewer.")
        self._modes.train(self.model)
        phase, batches = self._begin_training(max_steps, resumed)
        for batch, micro_batch in zip(batches, cycle(range(len(weights)))):
            if micro_batch == 0:
                progress = self.epoch + phase.batches_done // len(weights) / steps
                self._prepare_step(progress)
            inputs = prepare_batch(self.task, self.model, batch)
            if self.graphs:
                result = self.graphs.run(inputs, micro_batch, phase)
            else:
                result = self.train_on(inputs, micro_batch, phase, phase.timer.enter)
            phase.add(batch, result)
            phase.is_result_borrowed = self.is_replaying
            if micro_batch == len(weights) - 1:
                self._finish_step(progress, phase)
        self.epoch, self._training = self.epoch + 1, None
        return self._end_phase(phase)

    def train_on(
        self, inputs: Any, micro_batch: int, phase: Phase, enter: Callable[[str], None]
    ) -> StepResult:
        """Run forward and backward on one batch, and the optimizer after the last batch of a step.

        This is the work that a CUDA graph captures. `micro_batch` is the batch's index within the step.
        `enter` is called with the name of each stage as that stage begins.
        """
        completes_step = micro_batch == len(self.loss_weights) - 1
        if micro_batch == 0:
            self.precision.zero_grad()
        with self.precision.autocast():
            result = run_forward(self.task, self._training_model, inputs)
        enter("backward")
        with self.sync.backward(communicate=completes_step):
            self.precision.backward(result.loss * self.loss_weights[micro_batch])
            if completes_step and self.sync.active:
                enter(COMMUNICATION)  # the part that did not overlap with backward
        enter("update")
        phase.accumulate(result)
        if completes_step:
            if self.clip_grad:
                self.precision.clip(self.clip_grad)
            self.precision.step()
        return result

    @torch.no_grad()
    def validate(self, max_steps: int | None = None, *, use_ema: bool = False) -> dict[str, float]:
        """Evaluate the model on `val_loader`.

        Every rank first takes the BatchNorm statistics of rank 0, which are those that a checkpoint holds.

        Args:
            max_steps: Stop after this many batches on each rank.
            use_ema: Evaluate the EMA weights. The trainer must have an `ema`.

        Returns:
            The metrics over all ranks, with the same keys as `train_epoch` returns.
        """
        if self.val_loader is None:
            raise UserError("Validation needs a val_loader.")
        if use_ema and not self.ema:
            raise UserError("This trainer keeps no EMA of the weights.")
        ema = self.ema if use_ema else None
        if self.graphs:
            self.graphs.make_room()
        self.sync.share_buffers(ema.weights if ema else None)
        self._modes.remember(self.model)
        self.model.eval()
        loader = without_padding(self.val_loader)
        phase = Phase("val", min(len(loader), max_steps or len(loader)), self.device)
        phase.uses_ema = use_ema
        self._notify("on_phase_start", phase)
        # The model's own weights must be back before `on_phase_end`, where a hook may save a checkpoint.
        with ema.swapped_in() if ema else nullcontext():
            batches = islice(_batches_from(loader, self.epoch), max_steps)
            for batch in phase.timer.waiting_for(batches):
                with self.precision.autocast():
                    result = self.task.step(self.model, batch)
                phase.accumulate(result)
                phase.add(batch, result)
                phase.timer.enter(HOOKS)
                self._notify("on_step", phase)
                if phase.is_abandoned:
                    break
        return self._end_phase(phase)

    def state_dict(self) -> dict[str, Any]:
        """Return a CPU copy of everything that is needed to resume after the current step.

        A trainer with any precision can load it. Its `ranks` entry maps a rank to that rank's
        `rank_state()`. The states of other ranks are not gathered.
        """
        state: dict[str, Any] = {
            "epoch": self.epoch if self._awaiting_validation is None else self.epoch - 1,
            "step": self.step,
            "progress": self._progress(),
            "ranks": self._resumed["ranks"] if self._resumed else {self.world.rank: self.rank_state()},
            "state_dict": self.precision.weights(),
        }
        if self.ema:
            state["state_dict_ema"] = self.ema.weights
        if self._objective:
            state["objective"] = [parameter.detach() for parameter in self._objective]
        state["optimizer"] = self.optimizer.state_dict() if self.optimizer else None
        state["precision"] = self.precision.state_dict()
        state["history"] = self.history
        return host_copy(state)

    def rank_state(self) -> dict[str, Any]:
        """Return a CPU copy of the state that differs between ranks: metric sums, hooks and gradient sync."""
        totals = self._training.totals() if self._training else {}
        return host_copy({"totals": totals, "hooks": hook_states(self.hooks), "sync": self.sync.state_dict()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, which may be from the middle of an epoch.

        The optimizer gets its state, such as momentum, but keeps the settings that it was built with.

        Args:
            state: What `state_dict` returned.
        """
        self.precision.load_weights(state["state_dict"])
        self.precision.load_state_dict(state["precision"])
        for parameter, saved in zip(self._objective, state.get("objective", ()), strict=False):
            parameter.detach().copy_(saved)
        progress, ranks = state.get("progress"), state.get("ranks", {})
        if self.ema:
            self.ema.load(state.get("state_dict_ema", state["state_dict"]))
        if self.optimizer and state["optimizer"]:
            restore_optimizer(self.optimizer, state["optimizer"])
            if self.schedule and progress:  # the epoch may have no step left that would set the learning rate
                set_learning_rate(self.optimizer, progress["lr"])
        self.epoch, self.step, self.history = state["epoch"], state["step"], list(state["history"])
        self._training = self._awaiting_validation = None
        self._resumed = {"progress": progress, "ranks": ranks} if progress else None
        restore_hooks(self.hooks, ranks, self.world.rank)
        self.sync.load_states({rank: saved.get("sync", {}) for rank, saved in ranks.items()})

    def _scores(self, is_due: bool) -> dict[str, float]:
        """The `val_` and `ema_` metrics of an epoch's record."""
        if self.val_loader is None:
            return {}
        if not is_due:
            # As in a validation, so that `val_every` cannot change what is learned.
            self.sync.share_buffers()
            if self.ema:
                self.sync.share_buffers(self.ema.weights)
            return {}
        val = self.validate()
        ema = self.validate(use_ema=True) if self.ema else {}
        return {
            **{f"val_{name}": value for name, value in val.items() if name not in TIMINGS},
            **{f"ema_{name}": value for name, value in ema.items() if name not in (*TIMINGS, "samples")},
        }

    def _score_last_epoch(self) -> None:
        """An epoch may turn out to be the last only after its end. Hooks then get its record again."""
        is_between_epochs = self.history and self.history[-1]["epoch"] == self.epoch and not self._resumed
        if is_between_epochs and self.val_loader is not None and not is_scored(self.history[-1]):
            self.history[-1] = {**self.history[-1], **self._scores(is_due=True)}
            self._notify("on_epoch_end", self.history[-1])
            self._is_stop_requested = False

    def _progress(self) -> dict[str, Any] | None:
        """How far the unfinished epoch has come, or None between epochs."""
        if self._training:
            return {"position": self._position, "seconds": self._training.seconds, "lr": self.lr}
        if self._awaiting_validation is not None:
            return {"figures": self._awaiting_validation, "lr": self.lr}
        return self._resumed["progress"] if self._resumed else None

    def _loss_weights(self) -> list[float]:
        """The weight of each batch's loss within an optimizer step."""
        weights = getattr(self.train_loader, "loss_weights", [1 / self._accumulate] * self._accumulate)
        return [self._gradient_factor * weight for weight in weights]

    def _prepare_step(self, progress: float) -> None:
        self.sync.reducer.progress = progress
        if self.schedule and self.optimizer:
            set_learning_rate(self.optimizer, self.schedule(progress))
        # With a seed for each step, dropout is reproducible without saving the generator's state.
        seed = int(hash_coordinates(self.seed, self.step, self.world.rank)[0]) >> 1
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _finish_step(self, progress: float, phase: Phase) -> None:
        self.step += 1
        self._position += _step_length(self.train_loader, len(self.loss_weights))
        if self.ema:
            blend = self.graphs.replay_ema if self.graphs and self.is_replaying else None
            self.ema.update(self.step, progress, blend)
        phase.timer.enter(HOOKS)
        self._notify("on_step", phase)

    def _begin_training(
        self, max_steps: int | None, resumed: dict[str, Any] | None
    ) -> tuple[Phase, Iterator[Any]]:
        loader, batches_per_step = self.train_loader, len(self.loss_weights)
        self._position, done = _resume_point(loader, resumed["progress"]["position"] if resumed else 0)
        limit = None if max_steps is None else max_steps * batches_per_step
        if left_over := len(loader) % batches_per_step:  # these batches do not fill a step, and are dropped
            limit = min(limit or len(loader), len(loader) - left_over - done)
        batches = min(len(loader), len(loader) if limit is None else done + limit)
        skips_overflows = self.precision.scaler is not None
        phase = self._training = Phase("train", batches, self.device, skips_overflows)
        if resumed:  # the number of ranks may have changed, so the saved sums are assigned round-robin
            totals = [
                state["totals"]
                for rank, state in resumed["ranks"].items()
                if rank % self.world.size == self.world.rank
            ]
            phase.resume(done, resumed["progress"]["seconds"], totals)
        if self.graphs:
            self.graphs.begin_epoch(phase)
        self._notify("on_phase_start", phase)
        if resumed:  # again, because hooks reset their counters in `on_phase_start`
            restore_hooks(self.hooks, resumed["ranks"], self.world.rank)
        self._epoch_teller.tell(loader, self.epoch)
        remaining = islice(_batches_from(loader, self.epoch, self._position), limit)
        return phase, phase.timer.waiting_for(remaining)

    def _end_phase(self, phase: Phase) -> dict[str, float]:
        phase.finish(self.world)
        self._notify("on_phase_end", phase)
        return phase.figures

    def _epoch_record(self, train: dict[str, float], scores: dict[str, float]) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "lr": self.lr,
            **{f"train_{name}": value for name, value in train.items() if name not in TIMINGS},
            **scores,
            **{name: train[name] for name in TIMINGS if name in train},
            "world_size": self.world.size,
            **self.precision.metrics(),
        }

    def _notify(self, event: str, *details: Any) -> None:
        for hook in self.hooks:
            try:
                getattr(hook, event)(self, *details)
            except Exception as error:
                if not self.defers_error(hook, event, details, error):
                    raise


def _resume_point(loader: Any, position: int) -> tuple[int, int]:
    """Return the position, clamped in case the dataset has shrunk, and the number of batches before it."""
    if not isinstance(loader, StepLoader):
        return position, position
    position = min(position, loader.shard.total)
    return position, len(loader) - loader.steps_left(position) * len(loader.loss_weights)


def _batches_from(loader: Any, epoch: int, position: int = 0) -> Iterable[Any]:
    """A StepLoader starts at sample `position`. Other loaders load and drop `position` batches first."""
    if isinstance(loader, StepLoader):
        return loader.epoch(epoch, position)
    return islice(loader.epoch(epoch) if hasattr(loader, "epoch") else loader, position, None)


def _step_length(loader: Any, batches_per_step: int) -> int:
    """How far one step moves the position: in samples for a StepLoader, otherwise in batches."""
    return loader.global_batch if isinstance(loader, StepLoader) else batches_per_step
