"""RaySGD's PyTorchTrainer."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dali_imagenet.creators.replicas import Local, OnRay, State, choose_backend
from dali_imagenet.raysgd.creators import Creators, one_or_all, read_apex_args
from dali_imagenet.raysgd.replica import Replica
from dali_imagenet.utils.checkpoint import load_checkpoint, save_checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike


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
        self._running: Local | OnRay | None = (
            Local(*arguments) if num_replicas == 1 else OnRay(*arguments, num_replicas, backend)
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
    def _replicas(self) -> Local | OnRay:
        if self._running is None:
            raise UserError("This trainer has been shut down.")
        return self._running


def _read(path: Any) -> State:
    state = load_checkpoint(path)
    if not isinstance(state, dict) or not state.keys() >= {"models", "optimizers", "epoch"}:
        raise UserError(f"{path} is not a file of PyTorchTrainer.save.")
    return state
