"""The optimizers and learning-rate schedules that --optimizer and --schedule can name.

The config checks names against these tables, so torch is imported only when an optimizer is built.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.utils import schedules
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line
from dali_imagenet.utils.keywords import read_keywords
from dali_imagenet.utils.plugins import Factory, Registry, call_checked, import_callable, is_import_path
from dali_imagenet.utils.schedules import Schedule

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

ParamGroups = list[dict[str, Any]]

OPTIMIZERS = Registry("optimizer")
SCHEDULES = Registry("schedule")
_SCHEDULES_WITH_WARMUP: dict[str, bool] = {}
_ONE_CYCLE_WARMUP = 0.3  # of the run, as in torch's OneCycleLR


class OptimizerNames(Collection[str]):
    """The registered names, which is all that it lists; and timm's names and import paths."""

    def __contains__(self, name: object) -> bool:
        return name in OPTIMIZERS or str(name).startswith("timm:") or is_import_path(str(name))

    def __iter__(self) -> Iterator[str]:
        return iter(OPTIMIZERS)

    def __len__(self) -> int:
        return len(OPTIMIZERS)


def register_optimizer(name: str) -> Callable[[Factory], Factory]:
    """Return a decorator that makes a factory available as `Config(optimizer=name)`.

    The factory takes the parameter groups first, and returns a `torch.optim.Optimizer`. Each further
    parameter that has the name of a Config field, such as `lr` or `weight_decay`, gets the run's value.

    Args:
        name: The optimizer's name. An earlier entry with this name is replaced.
    """
    return OPTIMIZERS.register(name)


def register_schedule(name: str, *, add_warmup: bool = True) -> Callable[[Factory], Factory]:
    """Return a decorator that makes a factory available as `Config(schedule=name)`.

    The factory returns a function from progress, in fractional epochs, to the learning rate. Each parameter
    that has the name of a Config field gets the run's value. `lr` is already scaled by --lr-batch-size, and
    `steps_per_epoch` is available too.

    Args:
        name: The schedule's name. An earlier entry with this name is replaced.
        add_warmup: Use a linear warm-up instead of the schedule during the first --warmup-epochs.
    """
    _SCHEDULES_WITH_WARMUP[name] = add_warmup
    return SCHEDULES.register(name)


def make_optimizer(config: Any, model: nn.Module, head: Collection[str] = ()) -> Optimizer:
    """`head` has the names of the head's parameters."""
    groups = parameter_groups(model, config.no_decay)
    if config.layer_decay or config.head_lr_scale != 1:
        groups = _split_by_scale(groups, _scales(model, config.layer_decay, config.head_lr_scale, head))
    name, keywords = config.optimizer, read_keywords(config.optimizer_kwargs, "--optimizer-kwargs")
    if keywords and name in OPTIMIZERS and "keywords" not in OPTIMIZERS.parameters(name):
        raise UserError(f"--optimizer-kwargs does not reach {name}.")
    try:
        if name in OPTIMIZERS:
            return OPTIMIZERS.build(name, {**vars(config), "keywords": keywords}, groups)
        return (_from_timm if name.startswith("timm:") else _imported)(config, groups, keywords)
    except TypeError as error:
        if not keywords:
            raise
        raise UserError(f"The optimizer {name} does not take these --optimizer-kwargs: {error}.") from None


def _from_timm(config: Any, groups: ParamGroups, keywords: dict[str, Any]) -> Optimizer:
    import timm.optim

    name, known = config.optimizer.removeprefix("timm:").lower(), timm.optim.list_optimizers()
    if name not in known:
        raise UserError(f"timm has no optimizer {name!r}.{did_you_mean(name, known)}")
    if config.betas != type(config).betas:  # otherwise each has its own
        keywords = {"betas": config.betas, **keywords}
    try:
        optimizer = timm.optim.create_optimizer_v2(
            groups, name, config.lr, config.weight_decay, config.momentum, **keywords
        )
    except (ImportError, AssertionError) as error:
        raise UserError(f"timm's {name} cannot be used here: {first_line(error)}.") from None
    if getattr(optimizer, "is_second_order", False) or hasattr(optimizer, "eval"):
        raise UserError(f"timm's {name} needs a training loop of its own. Choose another optimizer.")
    return optimizer


def _imported(config: Any, groups: ParamGroups, keywords: dict[str, Any]) -> Optimizer:
    """Like a registered factory, it gets the settings that it names, unless its import path binds them."""
    from torch.optim import Optimizer

    factory = import_callable(config.optimizer, "--optimizer")
    named = set(list(inspect.signature(factory).parameters)[1:]) - factory.keywords.keys()
    settings = {name: value for name, value in vars(config).items() if name in named}
    optimizer = call_checked(
        partial(factory, groups), f"The optimizer {config.optimizer}", **settings | keywords
    )
    if not isinstance(optimizer, Optimizer):
        raise UserError(
            f"--optimizer {config.optimizer} makes a {type(optimizer).__name__}, not an Optimizer."
        )
    return optimizer


def make_schedule(config: Any, global_batch: int, steps_per_epoch: int) -> Schedule:
    lr = peak_lr(config, global_batch)
    schedule = SCHEDULES.build(
        config.schedule, {**vars(config), "lr": lr, "steps_per_epoch": steps_per_epoch}
    )
    if _SCHEDULES_WITH_WARMUP[config.schedule]:
        warmup = schedules.ramp(min(config.warmup_lr, lr), lr, 0, config.warmup_epochs)
        schedule = schedules.sequential(warmup, config.warmup_epochs, schedule)
    if config.lr_update == "epoch":
        return lambda progress: schedule(math.floor(progress))
    return schedule


def peak_lr(config: Any, global_batch: int) -> float:
    if not config.lr_batch_size:
        return config.lr
    is_adaptive = any(part in config.optimizer.lower() for part in ("ada", "lamb"))
    ratio = global_batch / config.lr_batch_size
    return config.lr * (
        math.sqrt(ratio)
        if config.lr_scaling == "sqrt" or (config.lr_scaling == "timm" and is_adaptive)
        else ratio
    )


def parameter_groups(model: nn.Module, no_decay: str) -> ParamGroups:
    """The parameters with weight decay, then those that --no-decay exempts. Empty groups are left out."""
    from torch import nn

    norms = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
    exempt: set[nn.Parameter] = set()
    if no_decay != "none":
        exempt |= {p for module in model.modules() if isinstance(module, norms) for p in module.parameters()}
    if no_decay == "norms-and-biases":  # as in timm: any vector, and what the model itself asks for
        listed: Any = getattr(model, "no_weight_decay", tuple)()
        exempt |= {p for name, p in model.named_parameters() if p.dim() < 2 or name in listed}
    groups: ParamGroups = [
        {"params": [p for p in model.parameters() if p not in exempt]},
        {"params": [p for p in model.parameters() if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _scales(
    model: nn.Module, layer_decay: float | None, head_scale: float, head: Collection[str]
) -> dict[nn.Parameter, float]:
    scales = dict.fromkeys(model.parameters(), 1.0)
    if layer_decay:
        from timm.optim import param_groups_layer_decay

        # Without a `group_matcher`, timm groups by position, and must be told where the head is.
        described = model
        if not hasattr(model, "group_matcher") and not getattr(model, "pretrained_cfg", {}).get("classifier"):
            described = copy.copy(model)
            vars(described)["pretrained_cfg"] = {
                "classifier": tuple(head) or tuple(dict(model.named_parameters()))[-2:]
            }
        for group in param_groups_layer_decay(described, layer_decay=layer_decay):
            scales |= dict.fromkeys(group["params"], group["lr_scale"])
    for name, parameter in model.named_parameters():
        scales[parameter] *= head_scale if name in head else 1
    return scales


def _split_by_scale(groups: ParamGroups, scales: Mapping[nn.Parameter, float]) -> ParamGroups:
    return [
        {**group, "params": [p for p in group["params"] if scales[p] == scale], "lr_scale": scale}
        for group in groups
        for scale in dict.fromkeys(scales[parameter] for parameter in group["params"])
    ]


@register_optimizer("sgd")
def _sgd(
    params: ParamGroups,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    momentum_correction: bool,
) -> Optimizer:
    from torch.optim import SGD

    if momentum_correction:
        # The top-k reducer applies the momentum. In SGD it would also have amplified the weight decay.
        return SGD(params, lr, weight_decay=weight_decay / (1 - momentum), fused=True)
    return SGD(params, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, fused=True)


@register_optimizer("adamw")
def _adamw(
    params: ParamGroups, lr: float, weight_decay: float, betas: tuple[float, float], keywords: dict[str, Any]
) -> Optimizer:
    from torch.optim import AdamW

    return AdamW(params, lr, betas=betas, weight_decay=weight_decay, fused=True, **keywords)


@register_optimizer("lars")
def _lars(
    params: ParamGroups,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    keywords: dict[str, Any],
) -> Optimizer:
    from dali_imagenet.optim.lars_lamb import Lars

    return Lars(params, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, **keywords)


@register_optimizer("lamb")
def _lamb(
    params: ParamGroups, lr: float, weight_decay: float, betas: tuple[float, float], keywords: dict[str, Any]
) -> Optimizer:
    from dali_imagenet.optim.lars_lamb import Lamb

    return Lamb(params, lr, betas=betas, weight_decay=weight_decay, **keywords)


@register_optimizer("sgdw")
def _sgdw(params: ParamGroups, lr: float, weight_decay: float, momentum: float, nesterov: bool) -> Optimizer:
    from dali_imagenet.optim.sgdw_muon import Sgdw

    return Sgdw(params, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)


@register_optimizer("muon")
def _muon(params: ParamGroups, lr: float, weight_decay: float, momentum: float, nesterov: bool) -> Optimizer:
    from dali_imagenet.optim.sgdw_muon import Muon

    return Muon(params, lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)


@register_schedule("step")
def _step(
    lr: float, lr_step_size: int, decay_epochs: float | None, lr_milestones: Sequence[float], lr_gamma: float
) -> Schedule:
    if lr_milestones:
        return schedules.milestone_schedule(lr, lr_milestones, lr_gamma)
    return schedules.step_schedule(lr, decay_epochs or lr_step_size, lr_gamma)


@register_schedule("cosine")
def _cosine(lr: float, min_lr: float, warmup_epochs: float, epochs: int) -> Schedule:
    return schedules.ramp(lr, min(min_lr, lr), warmup_epochs, epochs, cosine=True)


@register_schedule("timm-cosine")
def _timm_cosine(lr: float, min_lr: float, epochs: int) -> Schedule:
    """The curve starts at epoch 0, and the warm-up replaces its beginning."""
    return schedules.ramp(lr, min(min_lr, lr), 0, epochs, cosine=True)


@register_schedule("compute-cosine")
def _compute_cosine(
    lr: float,
    min_lr: float,
    warmup_epochs: float,
    epochs: int,
    crop_size: int | None,
    start_crop_size: int | None,
    resize_span: Sequence[float],
    early_crop_sizes: Sequence[int],
) -> Schedule:
    """A cosine over the compute that is spent, so an epoch on small images moves it less."""
    if crop_size is None:  # text and speech
        return _cosine(lr, min_lr, warmup_epochs, epochs)
    compute = Curriculum(epochs, crop_size, start_crop_size, resize_span, early_crop_sizes).compute
    cosine = schedules.ramp(lr, min(min_lr, lr), compute(warmup_epochs), compute(epochs), cosine=True)
    return lambda progress: cosine(compute(progress))


@register_schedule("linear")
def _linear(lr: float, min_lr: float, warmup_epochs: float, epochs: int) -> Schedule:
    return schedules.ramp(lr, min(min_lr, lr), warmup_epochs, epochs)


@register_schedule("quadratic")
def _quadratic(lr: float, min_lr: float, warmup_epochs: float, epochs: int) -> Schedule:
    remaining, last = schedules.ramp(1, 0, warmup_epochs, epochs), min(min_lr, lr)
    return lambda progress: last + (lr - last) * remaining(progress) ** 2


@register_schedule("one-cycle", add_warmup=False)
def _one_cycle(
    lr: float, warmup_epochs: float, epochs: int, lr_update: str, steps_per_epoch: int
) -> Schedule:
    epochs_per_update = 1 if lr_update == "epoch" else 1 / steps_per_epoch
    return schedules.one_cycle(lr, epochs, warmup_epochs or _ONE_CYCLE_WARMUP * epochs, epochs_per_update)
