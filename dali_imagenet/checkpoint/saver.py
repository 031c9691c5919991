"""Writing a run's files in the background."""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_imagenet.run_dir.paths import snapshot_name, snapshots
from dali_imagenet.utils.checkpoint import copy_atomic, dump
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import atomic_write, retry
from dali_imagenet.utils.run_files import BEST, LATEST, PREVIOUS

State = Mapping[str, Any]


class Saver:
    """Saves one checkpoint at a time in a thread. `after_epoch` writes the logs, only after the save."""

    def __init__(
        self, folder: Path, keep: int, parameters: Collection[str], after_epoch: Callable[[State], None]
    ) -> None:
        self._folder, self._keep, self._parameters, self._after_epoch = folder, keep, parameters, after_epoch
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def start(self, state: State) -> None:
        self.wait()
        self._pending = self._thread.submit(self._save, state)

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _save(self, state: State) -> None:
        self._check_finite(state)
        try:
            replace_latest(self._folder, lambda temporary: retry(lambda: dump(state, temporary)))
            if state["progress"] is None:
                if best_record(state) is state["history"][-1]:
                    copy_atomic(self._folder / LATEST, self._folder / BEST)
                keep_snapshot(self._folder, state["epoch"], self._keep)
                self._after_epoch(state)
        except UserError as error:
            raise UserError(
                f"{error} Earlier checkpoints are intact: continue with --resume auto."
            ) from error

    def _check_finite(self, state: State) -> None:
        # An infinite buffer may be an attention mask; a NaN never is.
        for key, tensor in state["state_dict"].items():
            is_bad = ~tensor.isfinite() if key in self._parameters else tensor.isnan()
            if is_bad.any():
                epoch = state["epoch"] if state["progress"] is None else state["epoch"] + 1
                raise diverged(epoch, f"{key} is no longer finite", self._folder)


def diverged(epoch: int, symptom: str, folder: Path, remedy: str = "a lower --lr") -> UserError:
    return UserError(
        f"Training diverged in epoch {epoch}: {symptom}. That was not saved, and any earlier checkpoint in "
        f"{folder} is intact. Try {remedy}."
    )


def replace_latest(folder: Path, write: Callable[[Path], object]) -> None:
    """Replace the latest checkpoint with the file that `write` makes. The old one becomes the previous."""
    with atomic_write(folder / LATEST) as temporary:
        write(temporary)
        if (folder / LATEST).exists():
            with atomic_write(folder / PREVIOUS) as previous:
                try:
                    os.link(folder / LATEST, previous)
                except OSError:  # some file systems have no hard links
                    shutil.copyfile(folder / LATEST, previous)


def keep_snapshot(folder: Path, epoch: int, keep: int) -> None:
    """Copy the latest checkpoint to the snapshot of `epoch`, and delete all but the last `keep` snapshots."""
    if keep:
        copy_atomic(folder / LATEST, folder / snapshot_name(epoch))
        for _, path in snapshots(folder)[keep:]:
            with suppress(OSError):
                path.unlink()


def best_record(state: State) -> Mapping[str, Any] | None:
    """The first epoch with the highest top-1. None if the legacy run that was resumed did as well."""
    best = max(state["history"], key=lambda record: record["val_top1"], default=None)
    earlier = (state["earlier"] or {}).get("best_prec1")
    return None if best is None or (earlier is not None and earlier >= best["val_top1"]) else best
