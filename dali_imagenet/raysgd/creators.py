"""Calling the user's creator functions, checking what they return, and making loaders from it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from dali_imagenet.distributed.world import World
from dali_imagenet.utils.errors import UserError

_PRECISIONS = {"O0": "fp32", "O1": "amp", "O2": "fp16"}


@dataclass(frozen=True)
class Creators:
    """PyTorchTrainer's arguments, as a replica gets them."""

    model_creator: Callable[..., Any]
    data_creator: Callable[..., Any]
    optimizer_creator: Callable[..., Any]
    loss_creator: Callable[..., Any]
    scheduler_creator: Callable[..., Any] | None
    train_function: Callable[..., Any] | None
    validation_function: Callable[..., Any] | None
    config: dict[str, Any]
    dataloader_config: dict[str, Any]
    use_gpu: bool
    precision: str
    loss_scale: float | None
    scheduler_step_freq: str | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_optional = name.endswith("_function") or name == "scheduler_creator"
            is_function = name.endswith(("_creator", "_function"))
            is_made_already = isinstance(value, nn.Module)
            if is_function and (is_made_already or not (callable(value) or (is_optional and not value))):
                raise UserError(f"{name} must be a function or a class, not {_kind(value)}.")
        if self.scheduler_step_freq not in ("batch", "epoch", None):
            raise UserError(
                f"scheduler_step_freq must be 'batch', 'epoch' or None, not {self.scheduler_step_freq!r}."
            )
        if taken := self.dataloader_config.keys() & {"batch_size", "batch_sampler", "dataset"}:
            raise UserError(
                f"dataloader_config cannot set {', '.join(taken)}. Give batch_size to the trainer."
            )

    def models(self) -> list[nn.Module]:
        made = self.model_creator(self.config)
        return _several(made, "model_creator", "a torch.nn.Module", lambda one: isinstance(one, nn.Module))

    def optimizers(self, models: list[nn.Module]) -> list[Optimizer]:
        made = self.optimizer_creator(one_or_all(models), self.config)
        return _several(made, "optimizer_creator", "an optimizer", lambda one: isinstance(one, Optimizer))

    def schedulers(self, optimizers: list[Optimizer]) -> list[Any]:
        if not self.scheduler_creator:
            return []
        made = self.scheduler_creator(one_or_all(optimizers), self.config)
        return _several(made, "scheduler_creator", "a scheduler", lambda one: hasattr(one, "step"))

    def criterion(self) -> Any:
        is_class = inspect.isclass(self.loss_creator) and issubclass(self.loss_creator, nn.Module)
        criterion = self.loss_creator() if is_class else self.loss_creator(self.config)
        if not (callable(criterion) or self.train_function):
            raise UserError(f"loss_creator must return a loss function, not {_kind(criterion)}.")
        return criterion

    def datasets(self) -> tuple[Any, Any]:
        made = self.data_creator(self.config)
        is_pair = isinstance(made, tuple | list) and len(made) == 2 and _is_dataset(made[0])
        train, val = made if is_pair else (made, None)
        for dataset in [train] if val is None else [train, val]:
            if not _is_dataset(dataset):
                hint = " The trainer makes the loaders itself." * isinstance(dataset, DataLoader)
                raise UserError(
                    f"data_creator must return a Dataset with a length, or two, not {_kind(dataset)}.{hint}"
                )
            if not len(dataset):
                raise UserError("data_creator returns a dataset that is empty.")
        return train, val


def read_apex_args(use_fp16: bool, apex_args: Mapping[str, Any] | None) -> tuple[str, float | None]:
    """The precision, and a static loss scale."""
    given = dict(apex_args or {})
    level, scale = given.pop("opt_level", "O1"), given.pop("loss_scale", None)
    if unknown := given.keys() - {"verbosity", "num_losses"}:
        raise UserError(f"apex_args takes opt_level and loss_scale, not {', '.join(sorted(unknown))}.")
    if level not in _PRECISIONS:
        raise UserError(
            f"opt_level must be one of {', '.join(_PRECISIONS)}, with the letter O; not {level!r}."
        )
    try:
        return _PRECISIONS[level] if use_fp16 else "fp32", None if scale in (None, "dynamic") else float(
            scale
        )
    except (TypeError, ValueError):
        raise UserError(f"loss_scale must be a number or 'dynamic', not {scale!r}.") from None


def one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _several(made: Any, creator: str, wanted: str, fits: Callable[[Any], bool]) -> list[Any]:
    items = list(made) if isinstance(made, list | tuple) and made else [made]
    for item in items:
        if not fits(item):
            raise UserError(f"{creator} must return {wanted} or a list of them, not {_kind(item)}.")
    return items


def _is_dataset(value: Any) -> bool:
    is_indexed = hasattr(value, "__getitem__") and not isinstance(value, tuple | list | dict | str)
    return (
        (isinstance(value, Dataset | IterableDataset) or is_indexed)
        and hasattr(value, "__len__")
        and not hasattr(value, "dtype")
    )


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def make_loaders(
    creators: Creators, batch_size: int, shuffles: bool, world: World
) -> tuple[DataLoader, DataLoader | None]:
    for has_its_turn in (world.local_rank == 0, world.local_rank > 0):  # so that a node downloads once
        if has_its_turn:
            train, val = creators.datasets()
        world.barrier()
    options = dict(creators.dataloader_config)
    shuffles = options.pop("shuffle", shuffles)
    is_stream = isinstance(train, IterableDataset) or isinstance(val, IterableDataset)
    if "sampler" not in options and not is_stream:
        options["sampler"] = DistributedSampler(train, world.size, world.rank, shuffles)
    elif world.size > 1:
        raise UserError("Several replicas need datasets that can be indexed, and no sampler of your own.")
    training = DataLoader(train, batch_size, **options)
    if val is None:
        return training, None
    each_once = None if isinstance(val, IterableDataset) else range(world.rank, len(val), world.size)
    options.update(sampler=each_once, drop_last=False)
    return training, DataLoader(val, batch_size, **options)


def own_samples(loader: Any) -> int:
    return len(loader.sampler if hasattr(loader.sampler, "__len__") else loader.dataset)
