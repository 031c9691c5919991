"""Loss, accuracy, rate and throughput by epoch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dali_imagenet.run_dir.logs import History
from dali_imagenet.utils.files import atomic_write

_PANELS = {
    "Loss": ("val_loss", "train_loss", "ema_loss"),
    "Top-1 accuracy (%)": ("val_top1", "train_top1", "ema_top1"),
    "Learning rate, at the epoch's end": ("lr",),
    "Training images a second": ("images_per_s",),
}
_LINES: dict[str, Any] = {"validation": "-", "training": "--", "moving average": ":"}
_MOST_MARKED_EPOCHS = 30


def draw_curves(runs: Mapping[str, History], path: Path) -> None:
    """Not through pyplot, whose state belongs to the user's program and its main thread."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 7.5))
    figure.subplots_adjust(left=0.07, right=0.98, top=0.95, bottom=0.13 + 0.03 * (len(runs) // 4), hspace=0.3)
    colours, kinds = {}, {}
    for axes, (title, keys) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for number, (name, history) in enumerate(runs.items()):
            marker = "." if len(history) <= _MOST_MARKED_EPOCHS else ""
            for key, (kind, line) in zip(keys, _LINES.items(), strict=False):
                if points := [(record["epoch"], _number(record[key])) for record in history if key in record]:
                    (colours[name],) = axes.plot(
                        *zip(*points, strict=True), linestyle=line, marker=marker, color=f"C{number}"
                    )
                    kinds[kind] = Line2D([], [], color="grey", linestyle=line)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(keys) == 1:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    labels = [name.encode(errors="replace").decode().replace("$", r"\$") for name in colours]
    figure.legend(
        [*colours.values(), *kinds.values()], [*labels, *kinds], loc="lower center", ncols=4, frameon=False
    )
    with atomic_write(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan
