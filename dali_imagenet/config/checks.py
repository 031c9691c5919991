"""Checks that a setting's type and range cannot express, such as two flags that contradict each other."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dali_imagenet.losses import LOSSES
from dali_imagenet.pipelines.index import PixelRules
from dali_imagenet.utils.errors import UserError, did_you_mean
from dali_imagenet.utils.files import check_encoding
from dali_imagenet.utils.keywords import read_keywords, read_model_keywords
from dali_imagenet.utils.limits import MAX_NUMBER, MAX_TIMEOUT_SECONDS
from dali_imagenet.utils.plugins import is_import_path
from dali_imagenet.utils.units import read_limit

if TYPE_CHECKING:
    from dali_imagenet.config.options import Config


def check_combinations(config: Config) -> None:
    for name in ("crop_area", "crop_aspect", "resize_span"):
        least, most = getattr(config, name)
        if least > most:
            raise UserError(f"{_flag(name)} takes the smaller number first, not {least} {most}.")
    check_encoding(config.text_encoding)
    PixelRules(pixel_range=config.pixel_range)
    read_keywords(config.optimizer_kwargs, "--optimizer-kwargs")
    read_model_keywords(config.model_kwargs)
    if config.max_bad_files is not None:
        read_limit(config.max_bad_files, 0, "--max-bad-files")
    longest = {"checkpoint_interval": MAX_NUMBER, "time_limit": MAX_NUMBER, "timeout": MAX_TIMEOUT_SECONDS}
    for name, most in longest.items():
        if (config.seconds(name) or 0) > most:
            raise UserError(f"{_flag(name)} must be at most {most:,} seconds.")
    for name in ("time_limit", "timeout"):
        if config.seconds(name) == 0:
            raise UserError(f"{_flag(name)} must be above 0.")
    if config.loss not in LOSSES and not is_import_path(config.loss):
        hint = did_you_mean(config.loss, LOSSES)
        raise UserError(f"--loss must be {', '.join(LOSSES)} or MODULE:LOSS, not {config.loss!r}.{hint}")
    for message, applies in _contradictions(config).items():
        if applies:
            raise UserError(message)


def _contradictions(config: Config) -> dict[str, object]:
    """Each error message, with whether it applies to `config`."""
    is_topk = config.compressor_in_use == "topk"
    return {
        "--pretrained and --weights both say where to start. Give one of them.": (
            config.pretrained and config.weights
        ),
        "--openset needs --evaluate, and does not go with --prof.": (
            config.openset and (config.prof or not config.evaluate)
        ),
        "--restrict-classes on needs --evaluate, and does not go with --openset.": (
            config.restrict_classes == "on" and (config.openset or not config.evaluate)
        ),
        "--freeze is for the whole run, and --freeze-epochs for its start. Give one of them.": (
            config.freeze and config.freeze_epochs
        ),
        "--start-crop-size and --early-crop-sizes both say how the size grows. Give one of them.": (
            config.start_crop_size and config.early_crop_sizes
        ),
        "--val-split makes the validation set, so it does not go with -v.": (
            config.val_split and config.val != "val"
        ),
        "--group-by and --split-seed need --val-split.": (
            (config.group_by or config.split_seed)
            and not (config.val_split or config.resume or config.evaluate or config.synthetic)
        ),
        "--label-column is for a label file, so it does not go with --labels-from folders.": (
            config.label_column and config.labels_from == "folders"
        ),
        "--teacher is part of the classification loss, so it does not go with --task.": config.teacher
        and config.task,
        "--distill-alpha and --distill-temperature need --teacher.": (
            (config.distill_alpha, config.distill_temperature) != (0.5, 1)
            and not (config.teacher or config.resume)
        ),
        "--half-batchnorm and --no-master-weights need --precision fp16.": (
            (config.half_batchnorm or not config.master_weights) and config.precision != "fp16"
        ),
        "Synthetic data has one class for each image, so it does not go with --multi-label.": (
            config.synthetic and config.multi_label
        ),
        "--prof-start needs --prof.": config.prof_start and not config.prof,
        f"--dataset {config.dataset} does not go with a recipe or a checkpoint for images.": (
            config.dataset in ("ptb", "an4") and config.modality == "image"
        ),
        "--predictions needs --evaluate.": config.predictions and not config.evaluate,
        "--compile max-autotune picks kernels by timing, so it cannot be --deterministic.": (
            config.deterministic and config.compile == "max-autotune"
        ),
        "Synthetic data has no accuracy to evaluate. Give --no-synthetic and a dataset.": (
            config.synthetic and config.evaluate
        ),
        f"--density is for topk, not --compressor {config.compressor}. Leave out one of them.": (
            config.density != 1 and not is_topk
        ),
        f"--threshold is for --merge overlapped, not {config.merge}. Leave out one of them.": (
            config.threshold is not None and config.merge not in (None, "overlapped")
        ),
        "--density-warmup needs a --density below 1.": config.density_warmup and config.density == 1,
        "--momentum-correction needs top-k gradients, and plain SGD with a momentum between 0 and 1.": (
            config.momentum_correction
            and not (
                is_topk and config.optimizer == "sgd" and 0 < config.momentum < 1 and not config.nesterov
            )
        ),
        "--nesterov needs a --momentum above 0.": config.nesterov and not config.momentum,
        "--min-lr must not be above --lr.": config.min_lr > config.lr,
        "--bce-threshold needs --loss bce.": config.bce_threshold is not None
        and config.loss not in ("bce", "bce-sum"),
        "--use-ema goes with --evaluate or --weights. To keep an EMA in training, give --ema-decay.": (
            config.use_ema and not (config.evaluate or config.weights)
        ),
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
