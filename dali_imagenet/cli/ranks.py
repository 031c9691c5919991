"""Running a command as one rank of several, and ending it when that fails."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from dali_imagenet.cli.output import FAILURE, INTERRUPTED, USER_ERROR, report
from dali_imagenet.launch.environment import Placement, is_lost_peer
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.utils.errors import UserError

if TYPE_CHECKING:
    from dali_imagenet.distributed.world import World


def on_this_rank(
    work: Callable[[World], object], placement: Placement, may_use_gpu: bool, timeout: float | None = None
) -> int:
    """Returns the exit status."""
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from dali_imagenet.distributed.world import SharedError
    from dali_imagenet.launch.process_group import joined

    with joined(placement, may_use_gpu, timeout) as world:
        try:
            work(world)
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
    elif is_lost_peer(error):
        report(f"Rank {rank} stops, because another rank has ended.")
    else:
        report(f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}")
    sys.stdout.flush()
    os._exit(status)
