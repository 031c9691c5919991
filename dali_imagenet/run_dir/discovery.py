"""Finding the checkpoint to resume or use. Each node may have its own folder, and any file may be damaged."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dali_imagenet.checkpoint.hub import UnavailableError, read_repository, repository_name
from dali_imagenet.checkpoint.schema import Checkpoint, read_checkpoint
from dali_imagenet.distributed.world import World
from dali_imagenet.run_dir.paths import snapshots
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.run_files import BEST, LATEST, PREVIOUS, SNAPSHOT_PREFIX
from dali_imagenet.utils.unpickling import DamagedFileError

log = logging.getLogger(__name__)

# The latest checkpoint of timm, of torchvision, DeiT and DINO, of Lightning, and of FFCV.
_OTHER_TRAINERS_LATEST = ("last.pth.tar", "checkpoint.pth", "last.ckpt", "final_weights.pt")


def newest(
    folder: Path, world: World, accepts: Callable[[Checkpoint], bool] | None = None
) -> Checkpoint | None:
    """The newest intact checkpoint in any node's folder. A node offers its newest only if `accepts` it."""
    return _newest_intact(_candidates_in(folder), world, accepts)


def named(name: str, folder: Path, world: World) -> Checkpoint | None:
    """`name` is a file or a run's folder (as given, or in `folder`), a snapshot's epoch, or `latest`."""
    return _newest_intact(_candidates_for_name(name, folder, _candidates_in), world)


def delivered(name: str, folder: Path, world: World, use_ema: bool | None) -> Checkpoint | None:
    """Like `named`, to use a model and not to resume it: a run's folder stands for its best weights.

    Unless `use_ema` says which, a best checkpoint has its EMA weights if those scored better. `name` may
    also be a model on the Hub, or a folder in its format, which rank 0 alone reads.
    """
    found = _newest_intact(_candidates_for_name(name, folder, _best_in), world)
    if found is None:
        return world.from_main(lambda: _from_repository(name))
    file = Path(found.origin).name
    is_named_last = name == "latest" or name.isdecimal() or (Path(name).name == file and _is_last_name(file))
    if use_ema is None and not is_named_last and found.best and found.best.is_ema:
        return found.with_ema_weights()
    return found


def _from_repository(name: str) -> Checkpoint | None:
    repository = repository_name(name)
    try:
        return read_repository(repository) if repository else None
    except UnavailableError as error:
        if ":" in name or Path(name).expanduser().exists():
            raise
        raise UnavailableError(f"There is no checkpoint {name}. {error}") from None


def _is_last_name(file: str) -> bool:
    return file in (LATEST, PREVIOUS) or file.startswith(SNAPSHOT_PREFIX)


def _best_in(folder: Path) -> Iterator[Path]:
    latest, best = peek(folder / LATEST), peek(folder / BEST)
    # A run may have been killed between saving its best epoch and copying it.
    is_behind = latest and latest.best and not (best and best.content.get("step") == latest.content["step"])
    if (folder / BEST).exists() and not is_behind:
        yield folder / BEST
    else:
        yield from _candidates_in(folder)


def peek(path: Path) -> Checkpoint | None:
    """Read a checkpoint without loading its tensors. None if it is missing or cannot be read."""
    try:
        return read_checkpoint(path, lazily=True)
    except UserError:
        return None


def _candidates_for_name(name: str, folder: Path, in_run: Callable[[Path], Iterator[Path]]) -> Iterator[Path]:
    given = Path(name).expanduser()
    for path in (given, folder / given):
        if path.is_file():
            yield path
            return
        found = list(in_run(path)) if path.is_dir() else []
        if found:
            yield from found
            return
    if name == "latest":
        yield from _candidates_in(folder)
    elif name.isdecimal():
        for epoch, path in snapshots(folder, include_legacy=True):
            if epoch == int(name):
                yield path
                return


def _candidates_in(folder: Path) -> Iterator[Path]:
    """The latest checkpoint of a run's folder, and then the others from newest to oldest."""
    if (folder / LATEST).exists():
        yield folder / LATEST
    others = [folder / name for name in (*_OTHER_TRAINERS_LATEST, PREVIOUS, BEST)]
    others += [path for _, path in snapshots(folder, include_legacy=True)]
    yield from sorted(filter(Path.exists, others), key=lambda path: _recency(peek(path)), reverse=True)


def _recency(checkpoint: Checkpoint | None) -> tuple[float, float]:
    """A sort key: the time of saving, which legacy files lack, and then the epoch."""
    if checkpoint is None:
        return 0.0, -1
    saved_at = checkpoint.content["saved_at"] if checkpoint.is_resumable else 0.0
    epoch = checkpoint.finished_epochs
    return saved_at, -1 if epoch is None else epoch


def _newest_intact(
    paths: Iterable[Path], world: World, accepts: Callable[[Checkpoint], bool] | None = None
) -> Checkpoint | None:
    """Each node offers its first choice. The newest offer is read in full, and if intact, sent to all."""
    remaining = iter(paths if world.is_local_main else ())
    damaged: list[str] = []
    offer = _next_offer(remaining, damaged, accepts)
    while any(offers := world.gather(_recency(offer) if offer else None)):
        owner = offers.index(max(filter(None, offers)))
        if chosen := world.from_rank(owner, lambda: _read_if_intact(offer, damaged)):  # noqa: B023
            break
        if world.rank == owner:
            offer = _next_offer(remaining, damaged, accepts)
    else:
        chosen = None
    damaged = list(dict.fromkeys(path for paths_of_rank in world.gather(damaged) for path in paths_of_rank))
    if damaged and chosen:
        log.warning("Damaged: %s. Continuing from %s instead.", first_few(damaged), chosen.origin)
    elif damaged and accepts is None:
        raise DamagedFileError(Path(damaged[0]))
    return chosen


def _next_offer(
    paths: Iterator[Path], damaged: list[str], accepts: Callable[[Checkpoint], bool] | None
) -> Checkpoint | None:
    for path in paths:
        try:
            checkpoint = read_checkpoint(path, lazily=True)
            return checkpoint if accepts is None or accepts(checkpoint) else None
        except DamagedFileError:
            damaged.append(str(path))
        except UserError:
            if accepts is None:  # such as a newer format, which must not make the run use an older file
                raise
            break
    return None


def _read_if_intact(offer: Checkpoint | None, damaged: list[str]) -> Checkpoint | None:
    assert offer is not None
    try:
        return read_checkpoint(Path(offer.origin))
    except DamagedFileError:
        damaged.append(offer.origin)
        return None
