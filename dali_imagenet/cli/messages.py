"""What commands say, on which stream, and from which rank."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dali_imagenet.launch.environment import speaks_for_all, speaks_for_its_node

FAILURE, USER_ERROR, INTERRUPTED = 1, 2, 130
_WAIT_FOR_FIRST_RANK_SECONDS = 10


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@contextmanager
def show_log_messages() -> Iterator[None]:
    """Rank 0 speaks for all."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path that the locale cannot print must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("dali_imagenet")
    handler = _Console() if speaks_for_all() else logging.NullHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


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
