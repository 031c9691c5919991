"""--rank-logs: what one rank did and met, in a file of its own."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explaining_os_errors

file_only = logging.getLogger("dali_imagenet_rank")
"""For what the console has no need of, or is told in another way."""
file_only.propagate = False
file_only.addHandler(logging.NullHandler())
file_only.setLevel(logging.INFO)


@contextmanager
def rank_log(folder: Path, rank: int) -> Iterator[None]:
    path = folder / "logs" / f"rank-{rank}.log"
    with explaining_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    loggers = (file_only, logging.getLogger("dali_imagenet"))
    for logger in loggers:
        logger.addHandler(handler)
    file_only.info("Rank %d is process %d on %s.", rank, os.getpid(), socket.gethostname())
    try:
        yield
    except Exception as error:
        file_only.error("%s", error, exc_info=not isinstance(error, UserError))
        raise
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()
