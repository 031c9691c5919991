"""Converting the checkpoints of legacy scripts to this project's format."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dali_imagenet.config.options import Config
from dali_imagenet.models.weights import with_model_keys
from dali_imagenet.optim.registry import parameter_groups
from dali_imagenet.precision.loss_scaler import scaler_state
from dali_imagenet.run_dir.logs import read_rows
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import LOG
from dali_imagenet.utils.schedules import Schedule

log = logging.getLogger(__name__)

_FIRST_MOMENT_KEY = {
    "sgd": "momentum_buffer",
    "lars": "momentum_buffer",
    "adamw": "exp_avg",
    "lamb": "exp_avg",
}


def legacy_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings that the file reveals. It has the initial learning rate only if a scheduler was used."""
    _epoch(checkpoint)  # refuses a file that cannot be resumed
    content, outer = checkpoint.content, _outer_optimizer(checkpoint)
    group = _first_group(checkpoint)
    scheduler = _first_mapping(content, "scheduler", "lr_scheduler", "scheduler_state_dict")
    settings = {
        **checkpoint.settings,
        "momentum": group.get("momentum"),
        "weight_decay": group.get("weight_decay"),
        "lr": group.get("initial_lr"),
    }
    if "step_size" in scheduler:
        settings["lr_step_size"] = scheduler["step_size"]
        settings["lr_gamma"] = scheduler["gamma"]
    if _scaler(checkpoint):
        settings["precision"] = "fp16" if "fp32_from_fp16" in outer else "amp"
        if not outer.get("dynamic_loss_scale", True):
            settings["static_loss_scale"] = scaler_state(_scaler(checkpoint))["cur_scale"]
    return {name: value for name, value in settings.items() if value is not None}


def earlier_results(checkpoint: Checkpoint) -> dict[str, Any]:
    """The best accuracy so far, and the rows of the log beside the file."""
    content, rows = checkpoint.content, []
    with suppress(UserError):
        rows = read_rows(Path(checkpoint.origin).with_name(LOG))
    best = next(
        (float(content[key]) for key in ("best_prec1", "best_acc1") if content.get(key) is not None), None
    )
    return {"best_prec1": best, "rows": rows}


def as_trainer_state(
    checkpoint: Checkpoint, model: nn.Module, config: Config, steps_per_epoch: int
) -> dict[str, Any]:
    """Convert to a trainer's state. `model` has its weights already; fp32 master weights replace them."""
    saved = with_model_keys(checkpoint.weights, model.state_dict())
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    in_order = (p for group in parameter_groups(model, config.no_decay) for p in group["params"])
    index_of = {name_of[parameter]: number for number, parameter in enumerate(in_order)}
    names = [name for name in saved if name in index_of]  # in the legacy optimizer's order
    weights, optimizer = dict(model.state_dict()), _inner_optimizer(checkpoint)
    groups = _names_by_group(optimizer, names, saved)
    state: dict[int, Any] = {}
    if groups is None:
        reason = "its optimizer state does not match the model" if optimizer else "it has no optimizer state"
        log.warning("Momentum starts from zero. %s is resumed, but %s.", checkpoint.origin, reason)
    elif any(_FIRST_MOMENT_KEY.get(config.optimizer) not in entry for entry in optimizer["state"].values()):
        log.warning(
            "Momentum starts from zero. The state in %s is not %s's.", checkpoint.origin, config.optimizer
        )
    else:
        for group, group_names in zip(optimizer["param_groups"], groups, strict=True):
            for key, name in zip(group["params"], group_names, strict=True):
                if key in optimizer["state"]:
                    state[index_of[name]] = optimizer["state"][key]
    weights |= _master_weights(checkpoint, groups or [names], saved)
    earlier, epoch, scaler = checkpoint.content["earlier"], _epoch(checkpoint), _scaler(checkpoint)
    return {
        "epoch": epoch,
        "step": epoch * steps_per_epoch,
        "state_dict": weights,
        "optimizer": {"state": state},
        "precision": {"loss_scaler": scaler_state(scaler)} if scaler else {},
        "history": [],
        "progress": None,
        "earlier": earlier,
    }


def warn_if_lr_differs(checkpoint: Checkpoint, schedule: Schedule, epoch: int) -> None:
    saved = _first_group(checkpoint).get("lr")
    expected = [schedule(max(epoch - back, 0)) for back in (0, 1)]
    if saved is not None and not any(abs(saved - lr) <= 1e-6 * lr for lr in expected):
        log.warning(
            "%s was saved at a learning rate of %g, and this run continues at %g. If that is not intended, "
            "give the --lr that its run started with.",
            checkpoint.origin,
            saved,
            expected[0],
        )


def _epoch(checkpoint: Checkpoint) -> int:
    if "format_version" in checkpoint.content or not isinstance(checkpoint.content.get("epoch"), int):
        raise UserError(
            f"{checkpoint.origin} has weights, but not all that resuming needs. To train from them, use "
            f"--weights {checkpoint.origin} --start-epoch {checkpoint.content.get('epoch', 'N')}."
        )
    return checkpoint.content["epoch"]


def _first_mapping(content: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    return next((content[key] for key in keys if isinstance(content.get(key), Mapping)), {})


def _outer_optimizer(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The saved optimizer state, which may be that of apex's FP16_Optimizer wrapper."""
    return _first_mapping(checkpoint.content, "optimizer", "optimizer_state_dict")


def _inner_optimizer(checkpoint: Checkpoint) -> Mapping[str, Any]:
    outer = _outer_optimizer(checkpoint)
    inner = _first_mapping(outer, "optimizer_state_dict") or outer
    return inner if {"state", "param_groups"} <= inner.keys() else {}


def _first_group(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return (_inner_optimizer(checkpoint).get("param_groups") or [{}])[0]


def _scaler(checkpoint: Checkpoint) -> Mapping[str, Any]:
    content = checkpoint.content
    return (
        _first_mapping(_outer_optimizer(checkpoint), "loss_scaler")
        or _first_mapping(_first_mapping(content, "amp"), "loss_scaler0")
        or _first_mapping(content, "scaler", "amp_scaler")
    )


def _names_by_group(
    optimizer: Mapping[str, Any], names: Sequence[str], weights: Mapping[str, Tensor]
) -> list[list[str]] | None:
    """Match each group's parameter numbers to names, by order and shape. None if that is ambiguous."""
    unmatched = [list(group["params"]) for group in optimizer.get("param_groups", [])]
    if sum(map(len, unmatched)) != len(names):
        return None

    def fits(key: int, name: str) -> bool:
        tensors = [value for value in optimizer["state"].get(key, {}).values() if isinstance(value, Tensor)]
        return all(tensor.shape == weights[name].shape for tensor in tensors if tensor.dim())

    groups: list[list[str]] = [[] for _ in unmatched]
    for name in names:
        fitting = [number for number, keys in enumerate(unmatched) if keys and fits(keys[0], name)]
        if len(fitting) != 1:
            return None
        unmatched[fitting[0]].pop(0)
        groups[fitting[0]].append(name)
    return groups


def _master_weights(
    checkpoint: Checkpoint, groups: list[list[str]], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    masters = [master for group in _outer_optimizer(checkpoint).get("fp32_from_fp16", []) for master in group]
    fp16_names = [name for group in groups for name in group if weights[name].dtype == torch.float16]
    if masters and [master.shape for master in masters] != [weights[name].shape for name in fp16_names]:
        log.warning("The master weights of %s do not match its model, and are not used.", checkpoint.origin)
        return {}
    return {name: master.detach() for name, master in zip(fp16_names, masters, strict=False)}
