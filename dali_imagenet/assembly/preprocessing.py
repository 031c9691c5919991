"""The preprocessing that weights get: flags, then what their file records, then what is published for them.

Every command that uses a trained model asks `preprocessing_of_weights`. A new run may train with other sizes
than its first weights had, and its checkpoints then record those.
"""

import logging
from dataclasses import replace
from pathlib import Path

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.options import Config
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)


def preprocessing_of_weights(
    config: Config, architecture: Architecture, source: Checkpoint | None, test_size: bool = False
) -> Preprocessing:
    """`source` is None for the pretrained weights. `config` already has what a described file records."""
    if test_size and (tested := for_testing(architecture, source)):
        _check_resize(config, tested, source)
        return _with_flags(config, architecture, tested)
    if test_size:
        log.warning("--test-size has no effect: these weights have no published test size.")
    if source and source.is_described:
        return _with_flags(config, architecture, _standard(config, architecture))
    published = _published(config, architecture, source)
    _check_resize(config, published, source)
    _check_statistics(config, architecture, source)
    return _with_flags(config, architecture, published)


def _check_statistics(config: Config, architecture: Architecture, source: Checkpoint | None) -> None:
    if source is None or source.layout.writer or config.mean:
        return
    if source.layout.lacks:
        raise UserError(
            f"{source.origin} comes with no {source.layout.lacks}, so its preprocessing is not known. Save "
            "the image processor in its folder, or state it, such as --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5 "
            "--crop-size 224 --val-size 224."
        )
    if architecture.leaves_statistics_open(Path(source.origin).name):
        raise UserError(
            f"{source.origin} does not say whether its model had transform_input. If it did, as one that "
            "started from pretrained weights does, give --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5. If not, give "
            "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225."
        )


def _check_resize(config: Config, published: Preprocessing, source: Checkpoint | None) -> None:
    """Refuse weights whose own validation the loaders cannot repeat, unless the user has chosen another."""
    problem = source.layout.other_resize if source else ""
    if (published.crop_fraction or 0) > 1:
        problem = "is validated with a black margin around the image"
    if problem and not (config.val_size or config.crop_pct):
        crop = config.val_crop_size or config.crop_size or published.crop_size
        raise UserError(
            f"{source.origin if source else config.arch} {problem}. That cannot be repeated here, so its "
            f"results would not be its trainer's. To use a square centre crop instead, give its sizes, such "
            f"as --crop-size {crop} --val-size {published.val_size_for(crop)}."
        )


def preprocessing_for_training(
    config: Config, architecture: Architecture, source: Checkpoint | None, resumes: bool
) -> Preprocessing:
    """The statistics are always those of the weights, since they have learned with them."""
    if config.published_preprocessing or (source and resumes and source.layout.writer):
        return preprocessing_of_weights(config, architecture, source)
    default = _standard(config, architecture)
    if source and source.layout.config_file:
        _check_statistics(config, architecture, source)
        default = _comparable(_published(config, architecture, source))
    elif source and not source.is_described and not config.mean:
        published = _published(config, architecture, source)
        default = replace(default, mean=published.mean, std=published.std)
    if default.crop_mode == "center":  # so that an export gives the same answers in its library
        default = replace(default, crop_mode=architecture.centre_crop)
    return _with_flags(config, architecture, default)


def _standard(config: Config, architecture: Architecture) -> Preprocessing:
    return _comparable(architecture.preprocessing(config.pretrained))


def _comparable(own: Preprocessing) -> Preprocessing:
    """All 224 px models share one resize, so that the results of their runs are comparable."""
    common = Preprocessing()
    return replace(common, mean=own.mean, std=own.std) if own.crop_size == common.crop_size else own


def _with_flags(config: Config, architecture: Architecture, default: Preprocessing) -> Preprocessing:
    if config.crop_pct:
        default = replace(default, crop_fraction=config.crop_pct)
    crop = config.val_crop_size or config.crop_size or default.crop_size
    given = {name: getattr(config, name) for name in default.settings() if getattr(config, name) is not None}
    chosen = replace(default, **{"val_size": default.val_size_for(crop), **given})
    if chosen.val_size < crop:
        flag = "--val-crop-size" if config.val_crop_size else "--crop-size"
        raise UserError(f"--val-size ({chosen.val_size}) must be at least {flag} ({crop}).")
    if architecture.is_grey:  # as in timm. The model's grey of the three channels is then the image's.
        return replace(chosen, mean=_averaged(chosen.mean), std=_averaged(chosen.std))
    return chosen


def _averaged(values: tuple[float, ...]) -> tuple[float, ...]:
    return values if len(set(values)) == 1 else (round(sum(values) / len(values), 6),) * 3


def _published(config: Config, architecture: Architecture, source: Checkpoint | None) -> Preprocessing:
    """How the trainer that wrote `source` validates, or else how the model's authors do."""
    recorded = source.layout.validation if source else {}
    if "val_size" in recorded:
        recorded = {**recorded, "crop_fraction": None}
    if source and not (source.layout.writer or source.layout.config_file):
        published = architecture.published_for_file(Path(source.origin).name)
    else:
        published = replace(architecture.published(config.pretrained), **recorded)
    return replace(published, val_size=published.val_size_for(published.crop_size))


def for_testing(architecture: Architecture, source: Checkpoint | None) -> Preprocessing | None:
    """The published test size and crop. A file that records its own sizes has none."""
    if source and source.layout.config_file:
        changes = source.layout.testing
        tested = replace(Preprocessing(), **source.layout.validation | changes)
        return replace(tested, val_size=tested.val_size_for(tested.crop_size)) if changes else None
    if source and (source.settings.get("crop_size") or "crop_fraction" in source.layout.validation):
        return None
    published = architecture.published_for_testing()
    return replace(published, **source.layout.validation) if published and source else published
