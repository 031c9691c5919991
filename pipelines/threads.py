"""Thread pool helpers: prefetching, and mapping over many files with a progress bar."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

_FILE_THREADS = 16  # little gain on a local disk, but a network file system serves them in parallel
LOG_INTERVAL_SECONDS = 30

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Like `pool.map`, but it computes at most `ahead` results before they are needed."""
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
    """Prefetch from a generator in `thread`, a pool with one thread. No item may be None.

    When the consumer stops, the generator is closed as soon as it is not running.
    """
    pending: deque[Future[Item | None]] = deque()
    try:
        while True:
            while len(pending) <= ahead:
                pending.append(thread.submit(next, items, None))
            if (item := pending[0].result()) is None:
                return
            pending.popleft()
            yield item
    finally:
        # The garbage collector may run this inside any pool's `submit`, so submitting here could deadlock.
        if started := [future for future in pending if not future.cancel()]:
            started[-1].add_done_callback(lambda _: items.close())
        else:
            items.close()


@contextmanager
def progress(title: str, total: int, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds to the count. It is a bar on a terminal, and else a periodic log line."""
    done, last_logged = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_logged
        bar.update(count)
        done += count
        if is_shown and bar.disable and time.monotonic() - last_logged > LOG_INTERVAL_SECONDS:
            log.info("%s: %d of %d", title, done, total)
            last_logged = time.monotonic()

    with tqdm(desc=title, total=total, delay=1, leave=False, disable=None if is_shown else True) as bar:
        yield advance


def map_with_progress(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    is_shown: bool = True,
    chunk_size: int = 256,
) -> Iterator[Result]:
    """Map over many files in threads, and show the progress."""
    length = max(1, min(chunk_size, len(items) // _FILE_THREADS))
    tasks = (items[start : start + length] for start in range(0, len(items), length))
    with ThreadPoolExecutor(_FILE_THREADS) as pool, progress(title, len(items), is_shown) as advance:
        for results in map_ahead(pool, lambda task: list(map(function, task)), tasks, 2 * _FILE_THREADS):
            yield from results
            advance(len(results))


def run_with_progress(
    function: Callable[[Item], object],
    items: Sequence[Item],
    title: str,
    is_shown: bool = True,
    chunk_size: int = 256,
) -> None:
    for _ in map_with_progress(function, items, title, is_shown, chunk_size):
        pass
