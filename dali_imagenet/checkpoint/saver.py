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
    """One at a time. `after_epoch` writes what follows from a checkpoint, and so never runs ahead."""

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
        """Raises what the last save met."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _save(self, state: State) -> None:
        self._check_finite(state)
        try:
            replace_latest(self._folder, lambda scratch: retry(lambda: dump(state, scratch)))
            if state["progress"] is None:
                if best_record(state) is state["history"][-1]:
                    copy_atomic(self._folder / LATEST, self._folder / BEST)
                keep_snapshot(self._folder, state["epoch"], self._keep)
                self._after_epoch(state)
        except UserError as error:
            raise UserError(f"{error} What was saved before is whole: go on with --resume auto.") from error

    def _check_finite(self, state: State) -> None:
        # An infinite buffer may be an attention mask; a NaN never is.
        for key, tensor in state["state_dict"].items():
            if (~tensor.isfinite() if key in self._parameters else tensor.isnan()).any():
                raise diverged(
                    state["epoch"] + (state["progress"] is not None),
                    f"{key} is no longer finite",
                    self._folder,
                )


def diverged(epoch: int, sign: str, folder: Path, remedy: str = "a lower --lr") -> UserError:
    return UserError(
        f"Training diverged in epoch {epoch}: {sign}. That was not saved, and any earlier checkpoint in "
        f"{folder} stands. Try {remedy}."
    )


def replace_latest(folder: Path, write: Callable[[Path], object]) -> None:
    with atomic_write(folder / LATEST) as scratch:
        write(scratch)
        if (folder / LATEST).exists():
            with atomic_write(folder / PREVIOUS) as second_name:
                try:
                    os.link(folder / LATEST, second_name)
                except OSError:  # some file systems have no hard links
                    shutil.copyfile(folder / LATEST, second_name)


def keep_snapshot(folder: Path, epoch: int, keep: int) -> None:
    """The latest checkpoint must be that epoch's. Only the last `keep` snapshots stay."""
    if keep:
        copy_atomic(folder / LATEST, folder / snapshot_name(epoch))
        for _, path in snapshots(folder)[keep:]:
            with suppress(OSError):
                path.unlink()


def best_record(state: State) -> Mapping[str, Any] | None:
    """The first epoch with the highest top-1. None if an older script's run reached that before."""
    best = max(state["history"], key=lambda record: record["val_top1"], default=None)
    earlier = (state["earlier"] or {}).get("best_prec1")
    return None if best is None or (earlier is not None and earlier >= best["val_top1"]) else best
