"""Which checkpoint a run takes up, when nodes have their own folders and any file may be damaged."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dali_imagenet.distributed.world import World
from dali_imagenet.run_dir.paths import snapshots
from dali_imagenet.utils.checkpoint import Checkpoint, DamagedFileError, read_checkpoint
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.run_files import BEST, LATEST, PREVIOUS

log = logging.getLogger(__name__)


def newest(
    folder: Path, world: World, accepts: Callable[[Checkpoint], bool] | None = None
) -> Checkpoint | None:
    """The newest sound checkpoint in any node's folder. With `accepts`, unless that says no to it."""
    return _newest_sound(_in_order_of_trust(folder), world, accepts)


def named(name: str, folder: Path, world: World) -> Checkpoint | None:
    """A file, as given or in the run's folder; a run's folder; an epoch's snapshot; or `latest`."""
    return _newest_sound(_readings(name, folder), world)


def peek(path: Path) -> Checkpoint | None:
    """A quick look. None if it is missing or cannot be read."""
    try:
        return read_checkpoint(path, lazily=True)
    except UserError:
        return None


def _readings(name: str, folder: Path) -> Iterator[Path]:
    given = Path(name).expanduser()
    for path in (given, folder / given):
        if found := [*_in_order_of_trust(path)] if path.is_dir() else [path] if path.is_file() else []:
            yield from found
            return
    if name == "latest":
        yield from _in_order_of_trust(folder)
    elif name.isdecimal():
        yield from [path for epoch, path in snapshots(folder, True) if epoch == int(name)][:1]


def _in_order_of_trust(folder: Path) -> Iterator[Path]:
    if (folder / LATEST).exists():
        yield folder / LATEST
    others = [folder / PREVIOUS, folder / BEST, *(path for _, path in snapshots(folder, True))]
    yield from sorted(filter(Path.exists, others), key=lambda path: _recency(peek(path)), reverse=True)


def _recency(checkpoint: Checkpoint | None) -> tuple[float, float]:
    content = checkpoint.content if checkpoint else {}
    epoch = content.get("epoch")
    return content["saved_at"] if checkpoint and checkpoint.is_ours else 0.0, epoch if isinstance(
        epoch, int
    ) else -1


def _newest_sound(
    paths: Iterable[Path], world: World, accepts: Callable[[Checkpoint], bool] | None = None
) -> Checkpoint | None:
    """Each node offers its first choice. The newest offer is read in full, and sent to all if it is sound."""
    remaining = iter(paths if world.is_local_main else ())
    damaged: list[str] = []
    offer = _next_offer(remaining, damaged, accepts)
    while any(offers := world.gather(_recency(offer) if offer else None)):
        owner = offers.index(max(filter(None, offers)))
        if chosen := world.from_rank(owner, lambda: _read_if_sound(offer, damaged)):  # noqa: B023
            break
        offer = _next_offer(remaining, damaged, accepts) if world.rank == owner else offer
    else:
        chosen = None
    damaged = list(dict.fromkeys(path for paths_of_rank in world.gather(damaged) for path in paths_of_rank))
    if damaged and chosen:
        log.warning("Damaged: %s. Going on from %s instead.", first_few(damaged), chosen.origin)
    elif damaged and accepts is None:
        raise DamagedFileError(Path(damaged[0]))
    return chosen


def _next_offer(
    paths: Iterator[Path], damaged: list[str], accepts: Callable[[Checkpoint], bool] | None
) -> Checkpoint | None:
    for path in paths:
        try:
            glance = read_checkpoint(path, lazily=True)
            return glance if accepts is None or accepts(glance) else None
        except DamagedFileError:
            damaged.append(str(path))
        except UserError:
            if accepts is None:  # such as a later format: an older file must not stand in for it
                raise
            break
    return None


def _read_if_sound(offer: Checkpoint | None, damaged: list[str]) -> Checkpoint | None:
    assert offer is not None
    try:
        return read_checkpoint(Path(offer.origin))
    except DamagedFileError:
        damaged.append(offer.origin)
        return None
