"""Progress on standard output: a bar on a terminal, plain lines in a pipe."""

import sys
from itertools import count
from typing import Any, Self

from tqdm import tqdm

from dali_imagenet.checkpoint.ranking import is_scored
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.launch.logging import file_only

_REDRAW_SECONDS = 0.1
_MAIN_SCORES = {"top1": "top-1", "map": "mAP", "perplexity": "perplexity", "wer": "WER"}
_VAL_SCORES = {**_MAIN_SCORES, "top5": "top-5", "balanced_top1": "balanced", "cer": "CER"}
_VAL_SCORES |= {"micro_f1": "micro F1", "macro_f1": "macro F1"}


class Progress(Hook):
    """Runs on rank 0. During a phase, it shows that rank's loss and accuracy every `print_freq` steps."""

    def __init__(self, epochs: int | None, print_freq: int, name: str = "", unit: str = "img") -> None:
        self._epochs, self._name, self._unit = epochs, name, unit
        self._print_freq = print_freq
        self._bar: tqdm[Any] | None = None
        self._steps = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._steps = 0
        epoch = _epoch_number(trainer, phase)
        self._title = (
            f"epoch {epoch}/{self._epochs} {phase.name}" if self._epochs else self._name or phase.name
        )
        if phase.uses_ema:
            self._title += " (ema)"
        if sys.stdout.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left"
            self._bar = tqdm(
                desc=self._title,
                total=phase.batches,
                initial=phase.batches_done,
                bar_format=layout,
                file=sys.stdout,
                leave=False,
                mininterval=_REDRAW_SECONDS,
                dynamic_ncols=True,
            )

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        is_due = self._steps % self._print_freq == 0
        self._steps += 1
        if self._bar is not None:
            if is_due:
                self._bar.set_postfix_str(_status(trainer, phase, self._unit), refresh=False)
            self._bar.update(phase.batches_done - self._bar.n)
        elif is_due:
            status = _status(trainer, phase, self._unit)
            left = tqdm.format_interval(phase.seconds * (phase.batches / phase.batches_done - 1))
            print(f"{self._title} {phase.batches_done}/{phase.batches}, {status}, {left} left", flush=True)

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        self._close_bar()

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        summary = "epoch {epoch}/{epochs}: lr {lr:.4g}, train loss {train_loss:.4f}"
        summary += _scores(record, "train")
        if is_scored(record):
            summary += ", val loss {val_loss:.4f}" + _scores(record, "val")
        summary += f", {{images_per_s:.0f}} {self._unit}/s"
        if ema := _scores(record, "ema"):
            summary += f", ema{ema}"
        if "loss_scale" in record:
            summary += ", loss scale {loss_scale:g} ({skipped_steps} of {steps} steps skipped so far)"
        summary += "\n  time: {data_share:.0%} waiting for data, "
        if "host_share" in record:
            summary += "{host_share:.0%} waiting for the host, "
        summary += "{compute_share:.0%} computing, {communication_share:.0%} communicating"
        print(summary.format(epochs=self._epochs, steps=trainer.step, **record), flush=True)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class RankProgress(Hook):
    """Runs on every rank, and writes that rank's metrics to its own log every `print_freq` steps."""

    def __init__(self, print_freq: int, unit: str = "img") -> None:
        self._print_freq, self._unit = print_freq, unit

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._steps = count()

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        if next(self._steps) % self._print_freq == 0:
            epoch = _epoch_number(trainer, phase)
            position = f"epoch {epoch} {phase.name} {phase.batches_done}/{phase.batches}"
            file_only.info("%s, %s", position, _status(trainer, phase, self._unit))


def _scores(record: dict[str, Any], prefix: str) -> str:
    titles = _VAL_SCORES if prefix == "val" else _MAIN_SCORES
    keys = {f"{prefix}_{name}": title for name, title in titles.items()}
    return "".join(f" {title} {record[key]:.2f}" for key, title in keys.items() if key in record)


def _epoch_number(trainer: Trainer, phase: Phase) -> int:
    """Counted from 1. `trainer.epoch` has already advanced when validation starts."""
    return trainer.epoch + 1 if phase.name == "train" else trainer.epoch


def _status(trainer: Trainer, phase: Phase, unit: str) -> str:
    means = phase.means()
    throughput = phase.samples * trainer.world.size / phase.seconds
    top1 = f"top-1 {means['top1']:.2f}, " if "top1" in means else ""
    loss = f"loss {means['loss']:.4f}, " if means["loss"] or top1 else ""  # a pass for features has neither
    return f"{loss}{top1}{throughput:.0f} {unit}/s"
