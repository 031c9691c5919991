"""`dali-imagenet train`."""

import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dali_imagenet.cli.messages import FAILURE, INTERRUPTED, USER_ERROR, report
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.config.layers import Layers
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.launch.environment import Placement, is_launched, read_placement
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.launch.spawn import spawn_ranks
from dali_imagenet.utils.errors import UserError

# gloo has no exception type for it.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*Broken pipe")


def main(argv: Sequence[str]) -> int:
    flags = parse_train_flags(argv)
    nproc, settings_file = flags.pop("nproc", None), flags.pop("config", None)
    layers = Layers(flags, {} if settings_file is None else read_config(Path(settings_file).expanduser()))
    config = layers.merge()
    if nproc not in (None, 1) and not is_launched():
        return spawn_ranks(nproc, ["train", *argv])
    placement = read_placement(config.local_rank)
    if nproc not in (None, placement.world_size):
        raise UserError(
            f"--nproc is {nproc}, but a launcher has started {placement.world_size}. Leave it out."
        )
    return _run_rank(layers, placement, config.device != "cpu", config.seconds("timeout"))


def _run_rank(layers: Layers, placement: Placement, may_use_gpu: bool, timeout: float | None) -> int:
    started = time.time()
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from dali_imagenet.job.run import run_as_rank
    from dali_imagenet.launch.process_group import joined
    from dali_imagenet.parallel.world import SharedError

    with joined(placement, may_use_gpu, timeout) as world:
        try:
            run_as_rank(layers, world, started)
        except Stopped as stop:
            return stop.status
        except SharedError as error:
            if world.local_rank == 0:
                report(error)
            return USER_ERROR
        except (Exception, KeyboardInterrupt) as error:
            if world.size == 1:
                raise
            _fail_alone(error, world.rank)
    return 0


def _fail_alone(error: BaseException, rank: int) -> NoReturn:
    """Exit at once. The peers are inside a collective, and an orderly shutdown would wait for them."""
    status = FAILURE
    if isinstance(error, KeyboardInterrupt):
        status = INTERRUPTED
    elif isinstance(error, UserError):
        report(f"On rank {rank}: {error}")
        status = USER_ERROR
    elif isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        report(f"Rank {rank} stops, because another rank has ended.")
    else:
        report(f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}")
    sys.stdout.flush()
    os._exit(status)
