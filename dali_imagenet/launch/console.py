"""Log messages on standard output and error, from one rank."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dali_imagenet.launch.environment import speaks_for_all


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
