"""Plots of loss, accuracy, learning rate and throughput by epoch."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_imagenet.pipelines.tools.fonts import drawable, printable
from dali_imagenet.run_dir.logs import History
from dali_imagenet.utils.files import atomic_write

_SCORES = {
    "top1": "Top-1 accuracy (%)",
    "map": "mAP (%)",
    "perplexity": "Perplexity",
    "wer": "Word error rate (%)",
}
_LINE_STYLES: dict[str, Any] = {"validation": "-", "training": "--", "EMA": ":"}
_MAX_EPOCHS_WITH_MARKERS = 30


def draw_curves(runs: Mapping[str, History], path: Path) -> None:
    """Plot the runs in one image."""
    draw_groups({name: [history] for name, history in runs.items()}, path)


def draw_groups(groups: Mapping[str, Sequence[History]], path: Path) -> None:
    """Each group is a line for its runs' mean, in a band of one standard deviation to either side."""
    # Not pyplot, whose state belongs to the user's main thread.
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 7.5))
    bottom = min(0.13 + 0.03 * (len(groups) // 4), 0.6)
    figure.subplots_adjust(left=0.07, right=0.98, top=0.95, bottom=bottom, hspace=0.3)
    run_lines, style_lines = {}, {}
    for axes, (title, keys) in zip(figure.subplots(2, 2).flat, _panels(groups).items(), strict=True):
        for number, (name, histories) in enumerate(groups.items()):
            for key, (kind, style) in zip(keys, _LINE_STYLES.items(), strict=False):
                epochs, values = _values(histories, key)
                if not epochs:
                    continue
                marker, color = "." if len(epochs) <= _MAX_EPOCHS_WITH_MARKERS else "", f"C{number}"
                mean = values.mean(axis=0)
                (run_lines[name],) = axes.plot(epochs, mean, linestyle=style, marker=marker, color=color)
                if len(histories) > 1:
                    std = values.std(axis=0, ddof=1)
                    axes.fill_between(epochs, mean - std, mean + std, color=color, alpha=0.2, linewidth=0)
                style_lines[kind] = Line2D([], [], color="grey", linestyle=style)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(keys) == 1:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    names, handles = [*run_lines, *style_lines], [*run_lines.values(), *style_lines.values()]
    legend = figure.legend(handles, ["name"] * len(names), loc="lower center", ncols=4, frameon=False)
    kind = path.suffix[1:].lower()
    for label, name in zip(legend.get_texts(), names, strict=True):
        if kind == "svg":
            label.set(text=printable(name), parse_math=False)
        else:
            text, font = drawable(name)
            label.set(text=text, parse_math=False)
            label.get_fontproperties().set_file(font)
    with atomic_write(path) as temporary:
        if kind == "svg":
            _save_svg(figure, temporary)
        else:
            figure.savefig(temporary, format=kind)


def _save_svg(figure: Any, path: Path) -> None:
    """Its text stays text, which the viewer draws with its own fonts."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format="svg")


def _values(histories: Sequence[History], key: str) -> tuple[list[int], np.ndarray]:
    """The epochs for which every run has `key`, and its values as runs x epochs."""
    runs = [{record["epoch"]: record[key] for record in history if key in record} for history in histories]
    epochs = [epoch for epoch in runs[0] if all(epoch in run for run in runs)]
    return epochs, np.array([[_number(run[epoch]) for epoch in epochs] for run in runs], float)


def _panels(groups: Mapping[str, Sequence[History]]) -> dict[str, tuple[str, ...]]:
    histories = [history for group in groups.values() for history in group]
    logged = {key for history in histories for record in history for key in record}
    score = next((name for name in _SCORES if f"val_{name}" in logged), "top1")
    return {
        "Loss": ("val_loss", "train_loss", "ema_loss"),
        _SCORES[score]: (f"val_{score}", f"train_{score}", f"ema_{score}"),
        "Learning rate, at the epoch's end": ("lr",),
        f"Training {'images' if score in ('top1', 'map') else 'samples'} per second": ("images_per_s",),
    }


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan
