"""Working in threads, ahead of a consumer."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

_FILE_THREADS = 16  # little gain on a local disk, but a network file system answers them side by side
_SECONDS_BETWEEN_LINES = 30

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Like `pool.map`, but only `ahead` results are made before they are asked for."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def iterate_ahead(thread: Executor, items: Generator[Item, None, None], ahead: int) -> Iterator[Item]:
    """Run a generator in `thread`, a pool of one. No item may be None. Once left, it is closed there."""
    pending: deque[Future[Item | None]] = deque()
    try:
        while True:
            while len(pending) <= ahead:
                pending.append(thread.submit(next, items, None))
            if (item := pending.popleft().result()) is None:
                return
            yield item
    finally:
        for future in pending:
            future.cancel()
        with suppress(RuntimeError):  # the interpreter is shutting down
            thread.submit(items.close)


def map_with_progress(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    is_shown: bool = True,
    items_in_a_task: int = 256,
) -> Iterator[Result]:
    """For work on many files. Progress is a bar on a terminal, and now and then a line in a log."""
    length = max(1, min(items_in_a_task, len(items) // _FILE_THREADS))
    tasks = (items[start : start + length] for start in range(0, len(items), length))
    done, last_line = 0, time.monotonic()
    with (
        ThreadPoolExecutor(_FILE_THREADS) as pool,
        tqdm(desc=title, total=len(items), delay=1, leave=False, disable=None if is_shown else True) as bar,
    ):
        for results in map_ahead(pool, lambda task: list(map(function, task)), tasks, 2 * _FILE_THREADS):
            yield from results
            bar.update(len(results))
            done += len(results)
            if is_shown and bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info("%s: %d of %d", title, done, len(items))
                last_line = time.monotonic()


def run_with_progress(
    function: Callable[[Item], object], items: Sequence[Item], title: str, is_shown: bool = True
) -> None:
    deque(map_with_progress(function, items, title, is_shown), maxlen=0)
