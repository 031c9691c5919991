"""Rolling a run's folder back to the checkpoint that it resumes. Other results move to a subfolder.

A file belongs to the run's history if it is a checkpoint of the same run at the same or an earlier step, or a
log that the resumed checkpoint's own log continues. If the folder has any other, those files and all results
move to earlier-N, and nothing is deleted. The logs are then written anew from the checkpoint.
"""

import filecmp
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.ranking import is_scored
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.distributed.world import World
from dali_imagenet.run_dir.discovery import peek
from dali_imagenet.run_dir.logs import log_contents
from dali_imagenet.run_dir.paths import snapshot_name, snapshots
from dali_imagenet.run_dir.saver import State, best_record, keep_snapshot, replace_latest
from dali_imagenet.utils.checkpoint import dump, is_intact
from dali_imagenet.utils.files import explain_os_errors, remove_partial_files, write_atomic
from dali_imagenet.utils.run_files import (
    BAD_FILES,
    BEST,
    CONFIG,
    CONFUSIONS,
    CURVES,
    EARLIER_RUN,
    EVALUATION,
    FINAL,
    FINAL_EMA,
    LATEST,
    OPEN_SET_METRICS,
    OPEN_SET_MODEL,
    OPEN_SET_PLOT,
    PER_CLASS,
    PREVIOUS,
    SPLIT,
    TENSORBOARD,
)

log = logging.getLogger(__name__)

_FINAL_FILES = [stem + extension for stem in (FINAL, FINAL_EMA) for extension in (".pth", ".json")]
_FINAL_FILES.append(f"{FINAL}.csv")  # each class's scores, in a run on tags
_EVALUATIONS = (EVALUATION, PER_CLASS, CONFUSIONS, OPEN_SET_METRICS, OPEN_SET_PLOT, OPEN_SET_MODEL)
_OTHER_RESULTS = (CONFIG, SPLIT, *_EVALUATIONS, BAD_FILES, CURVES, TENSORBOARD, *_FINAL_FILES)


def prepare_folder(
    folder: Path, resumed: Checkpoint | None, start: State, keep: int, world: World, is_writer: bool
) -> None:
    """Call it on every rank. `start` is the state that training starts from, as a checkpoint holds it."""
    with explain_os_errors(f"prepare the run's folder {folder}"):
        best = _fetch_missing_best(folder, resumed, start, world, is_writer) if resumed else None
        if not is_writer:
            return
        remove_partial_files(folder)
        logs = log_contents(start)
        verify = cache(is_intact)  # it reads the whole file, and LATEST is usually the resumed file too
        stale = _stale_files(folder, resumed, start, logs, verify)
        if resumed is None:
            _move_aside(folder, stale)
        else:
            _install_as_latest(folder, resumed, stale, verify)
            if best is not None:
                write_atomic(folder / BEST, best)
            is_epoch_end = _is_ancestor(resumed, start) and resumed.content["progress"] is None
            if is_epoch_end and not (folder / snapshot_name(resumed.content["epoch"])).exists():
                # The run was killed between the checkpoint and its snapshot.
                keep_snapshot(folder, resumed.content["epoch"], keep)
    for name, text in logs.items():
        write_atomic(folder / name, text)


def _stale_files(
    folder: Path,
    resumed: Checkpoint | None,
    start: State,
    logs: Mapping[str, str],
    verify: Callable[[Path], bool],
) -> list[Path]:
    """The files that are not part of the history of `start`. Logs that only lag behind it are kept."""
    latest = folder / LATEST
    saved = [latest, folder / PREVIOUS, folder / BEST, *(path for _, path in snapshots(folder))]
    found = [path for path in saved if path.exists() and not (resumed and _is_ancestor(peek(path), start))]
    if resumed and start["earlier"]:  # the run began with a legacy script, whose checkpoints are kept
        found = [path for path in found if path.name not in (BEST, PREVIOUS) or not _is_best_file(path, None)]
    if latest.exists() and latest not in found and not verify(latest.resolve()):
        found.append(latest)
    for name, text in logs.items():
        if (folder / name).exists() and not text.encode().startswith((folder / name).read_bytes()):
            found.append(folder / name)
    if resumed is None and (found or (folder / EVALUATION).exists()):
        return list({*found, *_existing(folder, [*logs, *_OTHER_RESULTS])})
    if not found:
        return []
    return [*found, *_existing(folder, _OTHER_RESULTS)]


def _existing(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _is_ancestor(checkpoint: Checkpoint | None, start: State) -> bool:
    """Whether the checkpoint is from the same run as `start`, at the same step or an earlier one."""
    if checkpoint is None or not checkpoint.is_resumable:
        return False
    content, epochs = checkpoint.content, len(checkpoint.content["history"])
    is_same_run = content["run"] == start["run"] or (content["run"] is None and epochs > 0)
    is_earlier = content["step"] <= start["step"] and content["epoch"] <= start["epoch"]
    own, shared = content["history"], start["history"][:epochs]
    if own and shared and not is_scored(own[-1]):  # a run that stopped there has validated it since
        shared[-1] = {name: value for name, value in shared[-1].items() if name in own[-1]}
    return is_same_run and is_earlier and _same_repr(own, shared)


def _same_repr(first: object, second: object) -> bool:
    return repr(first) == repr(second)  # by repr, since a NaN equals nothing


def _install_as_latest(
    folder: Path, resumed: Checkpoint, stale: Sequence[Path], verify: Callable[[Path], bool]
) -> None:
    origin, latest = Path(resumed.origin), folder / LATEST
    # Another node may have read the checkpoint, so this node's file can be missing or different.
    has_local_copy = _is_copy(peek(origin), resumed) and verify(origin.resolve())

    def write(temporary: Path) -> None:
        # Copy before moving anything, since the source may be one of the stale files.
        if has_local_copy:
            shutil.copyfile(origin, temporary)
        else:
            dump(resumed.content, temporary)
        _move_aside(folder, stale)

    if latest not in stale and has_local_copy and _has_same_bytes(origin, latest):
        _move_aside(folder, stale)
    else:
        replace_latest(folder, write)


def _has_same_bytes(origin: Path, other: Path) -> bool:
    return other.exists() and (origin.samefile(other) or filecmp.cmp(origin, other, shallow=False))


def _is_copy(checkpoint: Checkpoint | None, resumed: Checkpoint) -> bool:
    keys = ("saved_at", "epoch", "step", "history")
    return checkpoint is not None and all(
        _same_repr(checkpoint.content.get(key), resumed.content.get(key)) for key in keys
    )


def _is_best_file(path: Path, record: Mapping[str, Any] | None) -> bool:
    """Whether `path` was saved after the epoch of `record`. With no record, whether it is a legacy file."""
    checkpoint = peek(path)
    if checkpoint is None:
        return False
    if not checkpoint.is_resumable:
        return record is None
    return _same_repr(checkpoint.content["history"][-1:], [record]) and checkpoint.content["progress"] is None


def _fetch_missing_best(
    folder: Path, resumed: Checkpoint, start: State, world: World, is_writer: bool
) -> bytes | None:
    """The bytes of the best checkpoint, from any node that has it. None unless this rank needs them."""
    record = best_record(start)
    if record is None and not start["earlier"]:
        return None
    places = [folder / BEST, Path(resumed.origin).with_name(BEST)]
    if record:
        places.append(Path(resumed.origin))
    own = next((path for path in places if _is_best_file(path, record)), None) if is_writer else None
    lacks = is_writer and own != folder / BEST
    having, lacking = zip(*world.gather((own is not None, lacks)), strict=True)
    if not any(having) or not any(lacking):
        return None
    content = world.from_rank(having.index(True), lambda: own.read_bytes() if own else None)
    return content if lacks else None


def _move_aside(folder: Path, paths: Sequence[Path]) -> None:
    if not paths:
        return
    candidates = (folder / EARLIER_RUN.format(number=number) for number in count(1))
    earlier = next(path for path in candidates if not path.exists())
    earlier.mkdir()
    for path in paths:
        path.rename(earlier / path.name)
    log.info("Moved the earlier run's files to %s.", earlier)
