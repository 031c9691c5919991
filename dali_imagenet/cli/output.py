"""How commands report errors, and from which rank."""

import sys
import time

from dali_imagenet.launch.environment import speaks_for_its_node

FAILURE, USER_ERROR, INTERRUPTED = 1, 2, 130
_WAIT_FOR_FIRST_RANK_SECONDS = 10


def report(message: object) -> None:
    # On a terminal, start by clearing any progress bar. One write, so that ranks do not interleave.
    clear = "\r\033[K" if sys.stderr.isatty() else ""
    sys.stderr.write(f"{clear}error: {message}\n")
    sys.stderr.flush()


def report_once_per_node(error: Exception) -> None:
    """For a fault found before the ranks can talk, such as a bad flag, which each of them finds."""
    if not speaks_for_its_node():
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)  # the launcher ends this rank as soon as that one has spoken
    report(error)
