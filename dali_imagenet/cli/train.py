"""`dali-imagenet train`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dali_imagenet.cli.ranks import run_on_ranks
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.config.legacy_flags import apex_note, horovod_note
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.precedence import ConfigLayers, Settings
from dali_imagenet.config.timm_flags import translate
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.launch.spawn import must_spawn
from dali_imagenet.utils.errors import UserError

if TYPE_CHECKING:
    from dali_imagenet.distributed.world import World

log = logging.getLogger(__name__)

_CHANGED_BY_TIMMS_FLAGS = {"model_kwargs", "optimizer_kwargs", "epochs", "warmup_epochs", "color_jitter"}


def main(argv: Sequence[str]) -> int:
    flags = parse_train_flags(argv)
    nproc, settings_file, ray_address = (flags.pop(name, None) for name in ("nproc", "config", "ray"))
    has_opt_level = flags.pop("opt_level", None) is not None
    file_settings = {} if settings_file is None else read_config(Path(settings_file).expanduser())
    if timm := flags.pop("timm", None):
        flags = _with_timm_flags(timm, flags, file_settings)
        if nproc is None or ray_address is not None or not must_spawn(nproc, None):  # or rank 0 will
            _warn_of_differences(timm, {**file_settings, **flags})
    job = partial(_job, has_opt_level)
    return run_on_ranks(job, ConfigLayers(flags, file_settings), ["train", *argv], nproc, ray_address)


def _with_timm_flags(timm: Settings, flags: Settings, file_settings: Settings) -> dict[str, Any]:
    known = {**file_settings, **flags}
    basis = ("recipe", "epochs", "warmup_epochs", "schedule", "optimizer", "momentum", "loss")
    translated = translate(timm, flags, Config(**{name: known[name] for name in basis if name in known}))
    for name in (translated.keys() & flags.keys()) - _CHANGED_BY_TIMMS_FLAGS:
        if translated[name] != flags[name]:
            raise UserError(f"{OPTIONS[name].flag} contradicts one of timm's flags. Give one of them.")
    return {**flags, **translated}


def _warn_of_differences(timm: Settings, known: Settings) -> None:
    if not (known.get("recipe") or known.get("resume")):
        log.warning(
            "--%s is timm's flag, but the defaults are not timm's. --recipe timm-defaults sets those.",
            next(iter(timm)),
        )
    if timm.get("dist-bn", "broadcast") != "broadcast":
        log.warning(
            "--dist-bn %s has no effect: validation takes rank 0's BatchNorm statistics.", timm["dist-bn"]
        )


def _job(has_opt_level: bool, layers: ConfigLayers, world: World, started: float) -> None:
    from dali_imagenet.jobs.run import run_job  # late, so that --help does not wait for torch

    notes = [apex_note(layers) if has_opt_level else None, horovod_note(layers, world.size)]
    for note in filter(None, notes if world.is_main else ()):
        log.warning("%s", note)
    run_job(layers, world, started)
