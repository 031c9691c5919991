"""A run's folder: where it is, which checkpoint to resume, and keeping earlier results safe."""

import filecmp
import logging
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from dali_imagenet.config.options import Config
from dali_imagenet.hooks.bad_files import REPORT
from dali_imagenet.hooks.logs import METRICS, TABLE, log_contents
from dali_imagenet.utils.checkpoint import BEST, LATEST, Checkpoint, read_checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explaining_os_errors, remove_partial_files, replacing, write_whole

log = logging.getLogger(__name__)

SETTINGS = "config.yaml"
EVALUATION = "evaluation.json"
_RUN_FILES = (LATEST, BEST, TABLE, METRICS, SETTINGS, EVALUATION, REPORT)
_HOME = Path("checkpoints/imagenet")


def run_folder(config: Config, resumed: Checkpoint | None = None) -> Path:
    """-c; else the folder of the resumed checkpoint, if that is a run's; else the default."""
    if config.checkpoint:
        return Path(config.checkpoint).expanduser()
    signs = (METRICS, TABLE) if config.evaluate else (METRICS,)  # the older scripts' runs have only log.txt
    if resumed and any((Path(resumed.origin).parent / name).exists() for name in signs):
        return Path(resumed.origin).parent
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', config.arch)}_{config.precision.upper()}"
    return _HOME / (f"{name}_synthetic" if config.synthetic else name)


def find_resumed(config: Config) -> Checkpoint | None:
    if config.resume is None:
        return None
    folder = run_folder(config)
    if config.resume == "auto":
        if (folder / LATEST).exists():
            return read_checkpoint(folder / LATEST)
        log.info("There is no checkpoint in %s to resume.", folder)
        return None
    given = Path(config.resume).expanduser()
    for candidate in (given, folder / given):
        path = candidate / LATEST if candidate.is_dir() else candidate
        if path.is_file():
            return read_checkpoint(path)
    elsewhere = sorted(str(run / given.name) for run in _HOME.glob("*") if (run / given.name).is_file())
    hint = f" Did you mean {' or '.join(elsewhere[:3])}?" if elsewhere else ""
    also = "" if given.is_absolute() else f", here or in {folder}"
    raise UserError(f"Cannot resume: there is no checkpoint {given}{also}.{hint}")


def check_writable(folder: Path, flag: str) -> None:
    """Fail now, and not after an epoch. Nothing is created."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with explaining_os_errors(f"write in {folder} (name another place with {flag})"):
        tempfile.TemporaryFile(dir=existing).close()


def prepare_folder(folder: Path, resumed: Checkpoint | None, history: Sequence[Mapping[str, Any]]) -> None:
    """Make the folder stand at the end of `history`. What that would overwrite moves to a subfolder."""
    logs = log_contents(history)
    with explaining_os_errors(f"prepare the run's folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        if resumed is None:
            _move_aside(folder)
        elif len(history) < len(resumed.content["history"]) or not _goes_on_in_place(folder, resumed, logs):
            _start_from(resumed, folder)
    for name, text in logs.items():
        write_whole(folder / name, text)


def _goes_on_in_place(folder: Path, resumed: Checkpoint, logs: Mapping[str, str]) -> bool:
    """A killed run's logs may lag behind its checkpoint. If they say anything else, they are not its own."""
    present = [name for name in logs if (folder / name).exists()]
    return _same_content(Path(resumed.origin), folder / LATEST) and all(
        logs[name].encode().startswith((folder / name).read_bytes()) for name in present
    )


def _start_from(resumed: Checkpoint, folder: Path) -> None:
    # The copies are made before anything moves, since their sources may be among the files that do.
    with ExitStack() as pending:
        for name, source in ((LATEST, Path(resumed.origin)), (BEST, _best_until(resumed))):
            if source is not None:
                shutil.copyfile(source, pending.enter_context(replacing(folder / name)))
        _move_aside(folder)


def _same_content(first: Path, second: Path) -> bool:
    return second.exists() and (first.samefile(second) or filecmp.cmp(first, second, shallow=False))


def _best_until(resumed: Checkpoint) -> Path | None:
    """The file that holds the best epoch up to the resumed one, if it is still to be had."""
    history = resumed.content["history"]
    best_epoch = max(history, key=lambda record: record["val_top1"])
    if best_epoch is history[-1]:
        return Path(resumed.origin)
    beside = Path(resumed.origin).with_name(BEST)
    try:
        last = read_checkpoint(beside).content.get("history", [{}])[-1]
    except UserError:
        return None
    return beside if repr(last) == repr(best_epoch) else None  # by repr, since a NaN equals nothing


def _move_aside(folder: Path) -> None:
    present = [name for name in _RUN_FILES if (folder / name).exists()]
    if not present:
        return
    earlier = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
    earlier.mkdir()
    for name in present:
        (folder / name).rename(earlier / name)
    log.info("Moved the earlier run's files to %s.", earlier)
