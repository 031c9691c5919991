"""`dali-imagenet train`."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dali_imagenet.cli.output import on_this_rank
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.config.precedence import ConfigLayers
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.launch.environment import is_launched, read_placement
from dali_imagenet.launch.spawn import spawn_ranks
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import require


def main(argv: Sequence[str]) -> int:
    flags = parse_train_flags(argv)
    nproc, settings_file, ray_address = (flags.pop(name, None) for name in ("nproc", "config", "ray"))
    file_settings = {} if settings_file is None else read_config(Path(settings_file).expanduser())
    layers = ConfigLayers(flags, file_settings)
    config = layers.given
    if ray_address is not None:
        if is_launched():
            raise UserError("--ray starts its own ranks. Run it without a launcher.")
        require("ray", "--ray", "ray")
        from dali_imagenet.ray_backend.train import train_on_ray

        return train_on_ray(layers, ray_address or None, nproc)
    if nproc not in (None, 1) and not is_launched():
        return spawn_ranks(nproc, ["train", *argv])
    placement = read_placement(config.local_rank)
    if nproc not in (None, placement.world_size):
        raise UserError(
            f"--nproc is {nproc}, but a launcher has started {placement.world_size}. Leave it out."
        )
    started = time.time()
    from dali_imagenet.jobs.run import run_job  # late, so that --help does not wait for torch

    work = partial(run_job, layers, started=started)
    return on_this_rank(work, placement, config.device != "cpu", config.seconds("timeout"))
