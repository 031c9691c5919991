"""RaySGD's PyTorchTrainer, with one replica in this process or several on Ray."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dali_imagenet.raysgd.creators import Creators, one_or_all, read_apex_args
from dali_imagenet.raysgd.replica import Replica
from dali_imagenet.utils.checkpoint import load_checkpoint, save_checkpoint
from dali_imagenet.utils.errors import UserError, WorkerLostError
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.plugins import require

log = logging.getLogger(__name__)

Action = Callable[[Replica], Any]
State = dict[str, Any]


class LocalReplica:
    size = 1

    def __init__(self, creators: Creators, batch_size: int, hook: Callable[[], object] | None) -> None:
        if hook:
            hook()
        self._replica = Replica(creators, batch_size, shuffles=False)

    def call(self, action: Action, changes: bool = False) -> list[Any]:
        return [action(self._replica)]

    def train(self, max_retries: int, restored: Callable[[], State] | None) -> dict[str, Any]:
        return self._replica.train()

    def state(self) -> State:
        return self._replica.state_dict()

    def end(self) -> None:
        del self._replica


class RayReplicas:
    """The driver keeps the latest state, so a worker that is lost between two calls costs nothing."""

    def __init__(
        self,
        creators: Creators,
        batch_size: int,
        hook: Callable[[], object] | None,
        wanted: int,
        backend: str,
    ) -> None:
        require("ray", "More than one replica", "ray")
        from dali_imagenet.ray_backend.cluster import connect_to_ray

        self._set_up = partial(_set_up, creators, hook, backend)
        self._batch_size, self._wanted, self._use_gpu = batch_size, wanted, creators.use_gpu
        self._group: Any = None
        self._state: State = {}
        self._held = ExitStack()
        self._held.enter_context(connect_to_ray())
        try:
            self._start(may_shrink=False)
            self.call(lambda replica: None, changes=True)
        except BaseException:
            self.end()
            raise

    @property
    def size(self) -> int:
        return self._group.size

    def call(self, action: Action, changes: bool = False) -> list[Any]:
        if not self._group.is_running:
            self._start(may_shrink=True)
        results, states = zip(*self._group.call(partial(_act, action, changes)), strict=True)
        self._state = states[0] or self._state
        return list(results)

    def train(self, max_retries: int, restored: Callable[[], State] | None) -> dict[str, Any]:
        from dali_imagenet.ray_backend.cluster import free_capacity

        if self._group.is_running and self.size < self._wanted and free_capacity(self._use_gpu):
            self._group.end()
        for retries_left in reversed(range(max_retries + 1)):
            try:
                return self.call(Replica.train, changes=True)[0]
            except WorkerLostError as error:
                if not retries_left:
                    error.add_note("Give train() a larger max_retries, or call it again.")
                    raise
                log.warning("%s The epoch starts again.", error)
                self._state = restored() if restored else self._state
        raise AssertionError

    def state(self) -> State:
        return self._state

    def end(self) -> None:
        if self._group is not None:
            self._group.end()
        self._held.close()

    def _start(self, may_shrink: bool) -> None:
        from dali_imagenet.ray_backend.cluster import WorkerGroup

        self._group = WorkerGroup(self._wanted, self._use_gpu, may_shrink)
        each = self._batch_size // self.size
        if self.size < self._wanted:
            log.warning("Going on with %d of %d replicas.", self.size, self._wanted)
        if each * self.size != self._batch_size:
            rounded = f"batch_size {self._batch_size} is rounded down to {each * self.size}"
            warnings.warn(f"{rounded}, for {self.size} replicas.", stacklevel=4)
        try:
            self._group.call(partial(self._set_up, each, self._state))
        except BaseException:
            self._group.end()
            raise


def choose_backend(backend: str, use_gpu: bool) -> str:
    if backend not in ("auto", "gloo", "nccl") or (backend == "nccl" and not use_gpu):
        raise UserError(f"backend must be 'auto', 'gloo', or with use_gpu, 'nccl'; not {backend!r}.")
    return "cpu:gloo,cuda:nccl" if use_gpu and backend != "gloo" else "gloo"


def _set_up(
    creators: Creators,
    hook: Callable[[], object] | None,
    backend: str,
    batch_size: int,
    state: State,
    worker: Any,
) -> None:
    if hook:  # first, since it may set NCCL's variables
        hook()
    if creators.use_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    worker.held = Replica(creators, batch_size, shuffles=True)
    if state:
        worker.held.load_state_dict(state)


def _act(action: Action, changes: bool, worker: Any) -> tuple[Any, State | None]:
    result = action(worker.held)
    return result, worker.held.state_dict() if changes and dist.get_rank() == 0 else None


class PyTorchTrainer:
    """Trains what the creators make, an epoch at a call. `batch_size` is over all replicas."""

    def __init__(
        self,
        model_creator: Callable[..., Any],
        data_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        loss_creator: Callable[..., Any],
        scheduler_creator: Callable[..., Any] | None = None,
        train_function: Callable[..., Any] | None = None,
        validation_function: Callable[..., Any] | None = None,
        initialization_hook: Callable[[], object] | None = None,
        config: Mapping[str, Any] | None = None,
        dataloader_config: Mapping[str, Any] | None = None,
        num_replicas: int = 1,
        use_gpu: bool = False,
        batch_size: int = 16,
        backend: str = "auto",
        use_fp16: bool = False,
        apex_args: Mapping[str, Any] | None = None,
        scheduler_step_freq: str | None = "batch",
    ) -> None:
        if not 1 <= num_replicas <= batch_size:
            raise UserError(f"num_replicas ({num_replicas}) must be from 1 to batch_size ({batch_size}).")
        self.config = dict(config or {})
        self._creators = Creators(
            *(model_creator, data_creator, optimizer_creator, loss_creator, scheduler_creator),
            *(train_function, validation_function, self.config, dict(dataloader_config or {}), use_gpu),
            *read_apex_args(use_fp16, apex_args),
            scheduler_step_freq,
        )
        arguments, backend = (
            (self._creators, batch_size, initialization_hook),
            choose_backend(backend, use_gpu),
        )
        self._running: LocalReplica | RayReplicas | None = (
            LocalReplica(*arguments) if num_replicas == 1 else RayReplicas(*arguments, num_replicas, backend)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def num_replicas(self) -> int:
        """At present: fewer than asked for, while the cluster lacks room."""
        return self._replicas.size

    def train(self, max_retries: int = 0, checkpoint: PathLike | None = "auto") -> dict[str, Any]:
        """One epoch. After a lost worker it starts again, from the file `checkpoint` if one is named."""
        if max_retries < 0 or (max_retries and not checkpoint):
            raise UserError("max_retries must be 0, or above that with a checkpoint or 'auto'.")
        return self._replicas.train(
            max_retries, None if checkpoint in ("auto", None) else lambda: _read(checkpoint)
        )

    def validate(self) -> dict[str, Any]:
        if self._creators.validation_function is False:  # type: ignore[comparison-overlap]
            return {}
        return self._replicas.call(Replica.validate, changes=bool(self._creators.validation_function))[0]

    def update_scheduler(self, metric: float) -> None:
        """Step every scheduler. Those that follow a metric get it."""

        def update(replica: Replica) -> None:
            for scheduler in replica.schedulers:
                is_torchs = type(scheduler).__module__.startswith("torch.")
                scheduler.step(*[metric] * (isinstance(scheduler, ReduceLROnPlateau) or not is_torchs))

        self._replicas.call(update, changes=True)

    def get_model(self) -> Any:
        """A copy in fp32 on the host, or a list of them."""
        models = self._creators.models()
        for model, weights in zip(models, self._replicas.state()["models"], strict=True):
            model.load_state_dict(weights)
        return one_or_all(models)

    def save(self, checkpoint: PathLike) -> PathLike:
        save_checkpoint(
            self._replicas.state(), checkpoint=Path(checkpoint).parent, filename=Path(checkpoint).name
        )
        return checkpoint

    def restore(self, checkpoint: PathLike) -> None:
        state = _read(checkpoint)
        self._replicas.call(lambda replica: replica.load_state_dict(state), changes=True)

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        return self._replicas.call(lambda _: fn())

    def shutdown(self, force: bool = False) -> None:
        """End the workers, and a Ray that was started for them."""
        running, self._running = self._running, None
        if running:
            running.end()

    @property
    def _replicas(self) -> LocalReplica | RayReplicas:
        if self._running is None:
            raise UserError("This trainer has been shut down.")
        return self._running


def _read(path: Any) -> State:
    state = load_checkpoint(path)
    if not isinstance(state, dict) or not state.keys() >= {"models", "optimizers", "epoch"}:
        raise UserError(f"{path} is not a file of PyTorchTrainer.save.")
    return state
