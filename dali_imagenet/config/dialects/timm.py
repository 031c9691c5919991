"""The flags of timm's train.py, as this project's settings. Those that both have need no translation.

The arguments that timm's checkpoints record are turned back into flags, and take the same way.
"""

import argparse
import math
import re
from collections.abc import Mapping
from typing import Any

from dali_imagenet.checkpoint.layouts import TIMM_MODEL_KEYWORDS
from dali_imagenet.config.declaration import Option
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.utils.errors import UserError

Settings = dict[str, Any]

_PREFIX = "timm "  # of a flag's name in the parsed arguments
_RENAMED = {
    "img-size": "crop_size",
    "smoothing": "label_smoothing",
    "reprob": "random_erase",
    "recount": "erase_count",
    "num-classes": "train_class_num",
    "eval-metric": "best_metric",
    "initial-checkpoint": "weights",
    "grad-accum-steps": "nsteps_update",
    "bce-target-thresh": "bce_threshold",
    "opt-betas": "betas",
    "opt-kwargs": "optimizer_kwargs",
    "scale": "crop_area",
    "ratio": "crop_aspect",
    "decay-rate": "lr_gamma",
    "dr": "lr_gamma",
    "lr-base-size": "lr_batch_size",
    "lr-base-scale": "lr_scaling",
    "log-interval": "print_freq",
    "val-interval": "val_every",
    "checkpoint-hist": "keep_checkpoints",
    "log-wandb": "wandb",
    "kd-temperature": "distill_temperature",
    "distill-loss-weight": "distill_alpha",
}
_MODEL_ARGUMENTS = {"drop": "drop_rate", "drop-block": "drop_block_rate", "bn-momentum": "bn_momentum"} | {
    name.replace("_", "-"): keyword for name, keyword in TIMM_MODEL_KEYWORDS.items()
}
# By the number of values, as in argparse. 0 is a switch.
_TRANSLATED: dict[str, int | str | None] = {
    **dict.fromkeys(("model", "opt", "opt-eps", "sched", "lr-base", "aa", "aug-repeats", "remode", "hflip")),
    **dict.fromkeys(("amp-dtype", "model-ema-decay", "output", "experiment", "kd-model-name", "dist-bn")),
    **dict.fromkeys(("amp", "model-ema", "bce-loss", "bce-sum", "sched-on-updates", "warmup-prefix"), 0),
    **dict.fromkeys(_MODEL_ARGUMENTS),
    "recovery-interval": None,
    "decay-milestones": "+",
    "input-size": 3,
    "torchcompile": "?",
}
# What these tune is always on here, or changes no result.
_WITHOUT_EFFECT: dict[str, int | None] = {
    **dict.fromkeys(("pin-mem", "no-prefetcher", "use-multi-epochs-loader", "no-ddp-bb"), 0),
    **dict.fromkeys(("validation-batch-size", "worker-seeding")),
}
# Each with the value at which it does nothing, if it has one, and the nearest thing here.
_LACKING: dict[str, tuple[str | None, str]] = {
    "aug-splits": ("0", "--repeats N gives N augmented copies of an image"),
    **dict.fromkeys(("jsd", "jsd-loss", "split-bn", "resplit"), (None, "--task takes your own objective")),
    **dict.fromkeys(
        ("lr-noise", "lr-noise-pct", "lr-noise-std"), (None, "`register_schedule` adds a schedule")
    ),
    **dict.fromkeys(("lr-cycle-limit", "lr-cycle-mul", "lr-k-decay"), ("1", "--sched cosine has one cycle")),
    "lr-cycle-decay": ("0.5", "--sched cosine has one cycle"),
    "cooldown-epochs": ("0", "--min-lr sets the last learning rate"),
    "patience-epochs": (None, "--early-stopping ends a run that has stalled"),
    "epoch-repeats": ("0", "--epochs sets the length"),
    "clip-mode": ("norm", "--clip-grad clips by the norm"),
    "mixup-prob": ("1", "--mixup and --cutmix mix every batch"),
    "mixup-switch-prob": ("0.5", "with --mixup and --cutmix, each gets half of the batches"),
    "mixup-mode": ("batch", "--mixup draws one ratio for a batch"),
    "mixup-off-epoch": ("0", "--resume with --mixup 0 --cutmix 0 turns them off"),
    "cutmix-minmax": (None, "--cutmix takes an alpha"),
    **dict.fromkeys(("vflip", "grayscale-prob", "gaussian-blur-prob"), ("0", "--transform takes your own")),
    "color-jitter-prob": ("1", "--color-jitter applies to every image"),
    "no-aug": (None, "--crop-padding 0 --no-flip --color-jitter 0 takes the central square"),
    "train-crop-mode": ("rrc", "--crop-padding pads and crops instead"),
    "bce-pos-weight": (None, "--class-balance loss weights the classes"),
    "drop-connect": (None, "--drop-path replaces it"),
    **dict.fromkeys(("model-ema-warmup", "model-ema-force-cpu"), (None, "--ema-start delays the EMA")),
    **dict.fromkeys(("head-init-scale", "head-init-bias"), (None, "--head-bias-prior sets the head's bias")),
    **dict.fromkeys(
        ("layer-decay-min-scale", "layer-decay-no-opt-scale"), ("0", "--layer-decay has no floor")
    ),
    "in-chans": ("3", "grey images are read as RGB"),
    "tta": ("0", "--val-flip averages with the mirror image"),
    "no-resume-opt": (None, "--weights FILE --start-epoch N starts without the optimizer's state"),
    "pretrained-path": (None, "--weights takes a file"),
    "model-dtype": ("float32", "--precision fp16 has a half model with fp32 master weights"),
    **dict.fromkeys(
        ("torchscript", "fuser", "fast-norm", "torchcompile-mode"), (None, "--compile takes a mode")
    ),
    **dict.fromkeys(("native-amp", "apex-amp", "amp-impl"), (None, "--amp is torch's")),
    **dict.fromkeys(
        ("wandb-project", "wandb-tags", "wandb-resume-id"), (None, "--wandb reads WANDB_ variables")
    ),
    **dict.fromkeys(("train-img-sizes", "naflex-loader"), (None, "--start-crop-size resizes progressively")),
    **dict.fromkeys(("input-key", "target-key", "dataset-download"), (None, "-d finds a format by itself")),
    **dict.fromkeys(("train-num-samples", "val-num-samples"), (None, "the index counts the images")),
    "kd-distill-type": ("logit", "--teacher distills the logits"),
    "save-images": (None, "`data check` draws augmented samples"),
}
# The flags of training that both trainers have.
_SHARED = (
    *(
        "epochs",
        "batch_size",
        "warmup_epochs",
        "warmup_lr",
        "min_lr",
        "decay_epochs",
        "momentum",
        "clip_grad",
    ),
    *("mixup", "cutmix", "color_jitter", "drop_path", "layer_decay", "sync_bn", "model_kwargs"),
)
_EXTENDED = {"model_kwargs", "optimizer_kwargs", "epochs", "warmup_epochs", "color_jitter"}  # by timm's flags
# Recorded arguments that played no part in training, or only in its start, or only beside another flag.
_NOT_RESUMED = {
    *("output", "experiment", "log-interval", "checkpoint-hist", "recovery-interval", "save-images", "tta"),
    *(
        "log-wandb",
        "wandb-project",
        "wandb-tags",
        "wandb-resume-id",
        "eval-metric",
        "val-interval",
        "dist-bn",
    ),
    *("input-key", "target-key", "dataset-download", "val-num-samples", "model-ema-force-cpu"),
    *("torchcompile", "torchcompile-mode", "torchscript", "fuser", "fast-norm"),
    *("native-amp", "apex-amp", "amp-impl"),
    *("initial-checkpoint", "pretrained-path", "no-resume-opt", "head-init-scale", "head-init-bias"),
    *("lr-base", "lr-base-size", "lr-base-scale"),  # the optimizer has the rate that these gave
    *("lr-noise-pct", "lr-noise-std", "lr-cycle-mul", "lr-cycle-decay", "patience-epochs", "resplit"),
}
_OPTIMIZERS = {
    **dict.fromkeys(("sgd", "nesterov", "fusedsgd"), ("sgd", True)),
    **dict.fromkeys(("momentum", "fusedmomentum"), ("sgd", False)),
    **dict.fromkeys(("adamw", "fusedadamw"), ("adamw", False)),
    **dict.fromkeys(("lamb", "fusedlamb"), ("lamb", False)),
    "lars": ("lars", False),
    "nlars": ("lars", True),
}
_RANDAUGMENT_PARTS = {"m": "magnitude", "n": "ops", "mstd": "std", "p": "prob"}
_EMA_DECAY, _LR_BASE_SIZE, _MILESTONES = 0.9998, 256, (90, 180, 270)


def add_timm_flags(parser: argparse.ArgumentParser) -> None:
    """--help leaves them out, and docs/migrating.md lists them."""
    renamed = {
        flag: 0 if OPTIONS[name].kind is bool else OPTIONS[name].length for flag, name in _RENAMED.items()
    }
    for flag, count in {**renamed, **_TRANSLATED, **_WITHOUT_EFFECT, **dict.fromkeys(_LACKING, "*")}.items():
        details: dict[str, Any] = {"action": "store_true"} if count == 0 else {"nargs": count}
        names = [f"--{flag}", *["-vb"] * (flag == "validation-batch-size")]
        parser.add_argument(*names, dest=_PREFIX + flag, help=argparse.SUPPRESS, **details)


def take_timm_flags(given: Settings) -> Settings:
    """Remove them from the parsed arguments, and return them by their names without dashes."""
    return {key.removeprefix(_PREFIX): given.pop(key) for key in list(given) if key.startswith(_PREFIX)}


def lacking_flags(timm: Mapping[str, Any]) -> dict[str, str | None]:
    """Those that ask for what has no counterpart here, each with the value at which it does nothing."""
    found = {}
    for flag in timm:
        neutral = _LACKING.get(flag, (None,))[0]
        if flag in _LACKING and [word.removesuffix(".0").rstrip(".") for word in timm[flag]] != [neutral]:
            found[flag] = neutral
    return found


def refuse_lacking(timm: Mapping[str, Any]) -> None:
    for flag in lacking_flags(timm):
        raise UserError(f"timm's --{flag} has no counterpart here. The nearest: {_LACKING[flag][1]}.")


def flags_in(args: Mapping[str, Any]) -> tuple[Settings, Settings]:
    """The command line that gives the arguments which a checkpoint records: timm's flags, and the shared."""
    timm: Settings = {}
    shared: Settings = {}
    for name, value in args.items():
        flag = name.replace("_", "-")
        if value is None or value is False or value in ("", [], {}) or flag in _NOT_RESUMED:
            continue
        if isinstance(value, dict):
            value = [f"{key}={item!r}" for key, item in value.items()]
        words = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
        if name in _SHARED:
            shared[name] = OPTIONS[name].convert(value)
        elif flag in _LACKING:
            timm[flag] = [] if value is True else words
        elif flag in _RENAMED or flag in _TRANSLATED:
            timm[flag] = words if isinstance(value, list | tuple) else words[0]
    return timm, shared


def with_timm_flags(timm: Mapping[str, Any], own: Mapping[str, Any], lower: Mapping[str, Any]) -> Settings:
    """`own`, the other flags, with the settings that timm's stand for. `lower` is what flags override."""
    known = {**lower, **own}
    basis = ("recipe", "epochs", "warmup_epochs", "schedule", "optimizer", "momentum", "loss", "decay_epochs")
    translated = _translate(timm, own, Config(**{name: known[name] for name in basis if name in known}))
    for name in (translated.keys() & own.keys()) - _EXTENDED:
        if translated[name] != own[name]:
            raise UserError(f"{OPTIONS[name].flag} contradicts one of timm's flags. Give one of them.")
    return {**own, **translated}


def _translate(timm: Mapping[str, Any], own: Mapping[str, Any], current: Config) -> Settings:
    """`current` is the Config without timm's flags."""
    settings = {name: timm[flag] for flag, name in _RENAMED.items() if flag in timm}
    settings |= _model(timm, own) | _optimizer(timm, own, current) | _schedule(timm, current)
    settings |= _augmentation(timm) | _run(timm)
    if "lr" in own:  # as in timm, the base rate then plays no part
        settings.pop("lr_batch_size", None)
    if "kd-model-name" not in timm and "teacher" not in own:  # as in timm, these then play no part
        settings = {name: value for name, value in settings.items() if not name.startswith("distill_")}
    if "bce-loss" not in timm and current.loss not in ("bce", "bce-sum"):
        settings.pop("bce_threshold", None)
    return {name: OPTIONS[name].convert(value) for name, value in settings.items()}


def _model(timm: Mapping[str, Any], own: Mapping[str, Any]) -> Settings:
    settings: Settings = {}
    for flag, name in (("model", "arch"), ("kd-model-name", "teacher")):
        if flag in timm:
            settings[name] = f"timm:{timm[flag].removeprefix('timm:')}"
    if arguments := [f"{name}={timm[flag]}" for flag, name in _MODEL_ARGUMENTS.items() if flag in timm]:
        settings["model_kwargs"] = [*own.get("model_kwargs", ()), *arguments]
    if size := timm.get("input-size"):
        if size[0] != "3" or size[1] != size[2]:
            raise UserError("timm's --input-size must be 3 N N here, since crops are square and in RGB.")
        settings["crop_size"] = size[1]
    if timm.get("amp"):
        settings["precision"] = _one_of(
            "amp-dtype", timm.get("amp-dtype", "float16"), float16="amp", bfloat16="bf16"
        )
    if timm.get("model-ema"):
        settings |= {"ema_decay": timm.get("model-ema-decay", _EMA_DECAY), "ema_start": 0}
    if timm.get("bce-loss"):
        settings["loss"] = "bce-sum" if timm.get("bce-sum") else "bce"
    return settings


def _optimizer(timm: Mapping[str, Any], own: Mapping[str, Any], current: Any) -> Settings:
    settings: Settings = {}
    if name := timm.get("opt", "").lower():
        settings["optimizer"], nesterov = _OPTIMIZERS.get(name, (f"timm:{name}", False))
        settings["nesterov"] = nesterov and current.momentum > 0
    if "opt-eps" in timm and settings.get("optimizer", current.optimizer) != "sgd":
        settings["optimizer_kwargs"] = [
            *timm.get("opt-kwargs", own.get("optimizer_kwargs", ())),
            f"eps={timm['opt-eps']}",
        ]
    if "lr-base" in timm and "lr" not in own:
        settings |= {"lr": timm["lr-base"], "lr_batch_size": timm.get("lr-base-size", _LR_BASE_SIZE)}
        settings["lr_scaling"] = timm.get("lr-base-scale", "timm")
    return settings


def _schedule(timm: Mapping[str, Any], current: Any) -> Settings:
    settings: Settings = {}
    per_epoch = not timm.get("sched-on-updates")
    start = current.warmup_epochs if timm.get("warmup-prefix") else 0  # of the decay
    if "sched" in timm or not per_epoch:
        settings["lr_update"] = "epoch" if per_epoch else "step"
    if "sched" in timm:
        kinds = {"cosine": "timm-cosine", "step": "step", "multistep": "step", "none": "step"}
        settings["schedule"] = _one_of("sched", timm["sched"], **kinds)
    if timm.get("sched") == "none":
        settings |= {"warmup_epochs": 0, "lr_gamma": 1}
    if timm.get("sched") == "multistep":  # timm drops one update before each milestone
        milestones = OPTIONS["lr_milestones"].convert(timm.get("decay-milestones", _MILESTONES))
        settings["lr_milestones"] = [max(start + milestone - per_epoch, 1e-9) for milestone in milestones]
    if timm.get("sched") == "step" and start:
        period = current.decay_epochs or current.lr_step_size
        counts = range(1, math.ceil(current.epochs / period) + 1)
        settings["lr_milestones"] = [start + period * count for count in counts]
    if start:
        settings["epochs"] = round(current.epochs + start)
    if start and settings.get("schedule", current.schedule) == "timm-cosine":
        settings["schedule"] = "cosine"
    return settings


def _augmentation(timm: Mapping[str, Any]) -> Settings:
    settings: Settings = {}
    if "remode" in timm:
        settings["erase_mode"] = _one_of("remode", timm["remode"], pixel="pixel", const="zero")
    if "hflip" in timm:
        settings["flip"] = _one_of("hflip", f"{_number(timm, 'hflip'):g}", **{"0": False, "0.5": True})
    if "aug-repeats" in timm:
        settings["repeats"] = f"{max(_number(timm, 'aug-repeats'), 1):g}"
    if (policy := timm.get("aa")) == "3a":
        settings["auto_augment"] = "3augment"
    elif policy:
        settings |= {"color_jitter": 0, **_randaugment_settings(policy)}  # in timm, a policy turns it off
    return settings


def _randaugment_settings(policy: str) -> Settings:
    """For a string such as rand-m9-mstd0.5-inc1."""
    name, *parts = policy.split("-")
    found = [re.fullmatch(r"(mstd|inc|m|n|p)(\d*\.?\d+)", part) for part in parts]
    if name != "rand" or not all(found):
        raise UserError(
            f"timm's --aa {policy} has no counterpart here. Use 3a, or rand with m, n, mstd, p and inc."
        )
    values = {"m": "10", "mstd": "0", "n": "2", "p": "0.5"} | {part[1]: part[2] for part in found if part}
    values["m"] = f"{min(float(values['m']), 10):g}"  # timm clips it
    return {
        "auto_augment": "randaugment" if float(values.pop("inc", 0)) else "randaugment-original",
        **{f"randaugment_{_RANDAUGMENT_PARTS[key]}": value for key, value in values.items()},
    }


def _run(timm: Mapping[str, Any]) -> Settings:
    settings: Settings = {}
    if "output" in timm or "experiment" in timm:
        settings["checkpoint"] = f"{timm.get('output', 'output/train')}/{timm.get('experiment', '')}"
    if timm.get("recovery-interval", "0") != "0":
        settings["checkpoint_every"] = timm["recovery-interval"]
    if "torchcompile" in timm:
        settings["compile"] = _one_of("torchcompile", timm["torchcompile"] or "inductor", inductor="default")
    return settings


def _number(timm: Mapping[str, Any], flag: str) -> float:
    return Option(flag, float, 0.0, group="", help="", at_least=0).convert(timm[flag])


def _one_of(flag: str, value: str, **known: Any) -> Any:
    if value not in known:
        raise UserError(f"timm's --{flag} {value} has no counterpart here. It takes {', '.join(known)}.")
    return known[value]
