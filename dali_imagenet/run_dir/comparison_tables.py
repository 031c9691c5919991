"""Comparisons as text for a terminal, with a column for each group, and as files, with a row for each."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dali_imagenet.config.options import OPTIONS
from dali_imagenet.run_dir.comparison import (
    CONFIDENCE,
    WEIGHTS,
    Comparison,
    Difference,
    Spread,
    spread,
    training_seconds,
)
from dali_imagenet.run_dir.groups import Group
from dali_imagenet.run_dir.tables import latex_table, markdown_table, table, write_csv
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.run_files import CONFIG
from dali_imagenet.utils.terminal import escaped

TABLE_SUFFIXES = (".csv", ".md", ".tex")

_TITLES = {
    "top1": "top-1",
    "map": "mAP",
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    "perplexity": "perplexity",
    "wer": "WER",
    "top5": "top-5",
    "balanced_top1": "balanced top-1",
    "loss": "loss",
}
_UNKNOWN = "-"
_EPOCHS_NOTE = (
    "Best is each run's best epoch, which these same images chose. Last is its last validated epoch."
)
_SEEDS_NOTE = (
    "Figures are the mean ± standard deviation over seeds. A difference is from the first group, with its "
    f"{CONFIDENCE:.0%} interval (Welch)."
)


def as_terminal_text(comparisons: Sequence[Comparison]) -> str:
    parts = []
    for number, comparison in enumerate(comparisons, start=1):
        heading = ""
        if len(comparisons) > 1 or (len(comparison.groups) > 1 and not comparison.is_comparable):
            heading = escaped(_heading(comparison, number) + _data_flags(comparison)) + "\n"
        parts.append(heading + table(_terminal_rows(comparison)))
        parts.append("\n".join(map(escaped, _verdicts(comparison))))
    notes = _notes(comparisons)
    if len(comparisons) > 1:
        notes.append("Scores from different validation sets cannot be compared, so each has its own table.")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def write_table(comparisons: Sequence[Comparison], path: Path) -> None:
    """The suffix, one of TABLE_SUFFIXES, chooses the format."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        records = [
            _csv_record(comparison, group, number)
            for number, comparison in enumerate(comparisons, start=1)
            for group in comparison.groups
        ]
        header = list(dict.fromkeys(name for record in records for name in record))
        write_csv(path, header, ([record.get(name) for name in header] for record in records))
        return
    as_text = markdown_table if suffix == ".md" else latex_table
    tables = []
    for number, comparison in enumerate(comparisons, start=1):
        heading = _heading(comparison, number if len(comparisons) > 1 else None)
        tables.append(as_text(_paper_rows(comparison), " ".join([heading, *_notes([comparison])])))
    write_atomic(path, "\n".join(tables))


def _heading(comparison: Comparison, number: int | None) -> str:
    if not comparison.is_comparable:
        return f"Without a readable {CONFIG}, it is not known what these were validated on."
    samples = comparison.groups[0].runs[0].val_samples
    size = f"{samples:,} samples" if samples else "one set"
    return f"Validation set {number}: {size}." if number else f"Validated on {size}."


def _data_flags(comparison: Comparison) -> str:
    """What chose the first run's validation set. It has a path, so it is not for a paper."""
    settings = comparison.groups[0].runs[0].settings
    flags = [
        f"{OPTIONS[name].flag} {_as_typed(settings[name])}"
        for name in ("data", "val", "val_split", "split_seed", "group_by")
        if name in settings and settings[name] != OPTIONS[name].default
    ]
    return f" From {' '.join(flags)}" if flags else ""


def _notes(comparisons: Sequence[Comparison]) -> list[str]:
    has_seeds = any(len(group.runs) > 1 for comparison in comparisons for group in comparison.groups)
    return [_EPOCHS_NOTE, _SEEDS_NOTE] if has_seeds else [_EPOCHS_NOTE]


def _verdicts(comparison: Comparison) -> list[str]:
    """A sentence for each group but the first."""
    first, metric, lines = comparison.groups[0], comparison.metric, []
    for group in comparison.groups[1:]:
        differences = {weights: comparison.difference(group, weights) for weights in WEIGHTS}
        found = {weights: change for weights, change in differences.items() if change}
        if not found:
            continue
        if any(change.interval is None for change in found.values()):
            verdict = "cannot tell with one seed. Train each again with another --seed and -c"
        else:
            verdict = "; ".join(
                f"{weights} {_title(metric)} {_verdict(change)}" for weights, change in found.items()
            )
        lines.append(f"{group.name} against {first.name}: {verdict}.")
    return lines


def _verdict(change: Difference) -> str:
    if not change.is_clear:
        return "is within the noise of the seeds"
    return "is higher" if change.mean > 0 else "is lower"


def _terminal_rows(comparison: Comparison) -> list[list[str]]:
    groups = comparison.groups
    rows = [["", *(group.name for group in groups)], *_score_rows(comparison, "best")]
    rows += _best_epoch_rows(comparison)
    rows += _score_rows(comparison, "last")
    rows.append(["epochs finished", *map(_epochs, groups)])
    rows.append(["training time", *map(_training_time, groups)])
    if any(len(group.runs) > 1 for group in groups):
        rows.append(["runs", *(str(len(group.runs)) for group in groups)])
    seeds = [_seeds(group) for group in groups]
    if len(set(seeds)) > 1 or any(len(group.runs) > 1 for group in groups):
        rows.append(["--seed", *seeds])
    for name, values in comparison.differing_settings().items():
        rows.append([OPTIONS[name].flag, *map(_as_typed, values)])
    for name, values in comparison.other_differences().items():
        rows.append([name, *map(_as_typed, values)])
    return rows


def _score_rows(comparison: Comparison, weights: str) -> list[list[str]]:
    """The compared metric, and under it the differences, if there are any."""
    groups, metric = comparison.groups, comparison.metric
    scores = [_spread_text(comparison.score(group, weights), metric) for group in groups]
    rows = [[f"{weights} {_title(metric)}", *scores]]
    changes = [comparison.difference(group, weights) for group in groups]
    if any(changes):
        rows.append(["  difference", *(_difference_text(change, metric) for change in changes)])
    return rows


def _best_epoch_rows(comparison: Comparison) -> list[list[str]]:
    """The other figures of the best weights, and what they are."""
    groups, rows = comparison.groups, []
    best = [[run.best for run in group.runs if run.best] for group in groups]
    metrics = {own.metric for of_group in best for own in of_group}
    for name in dict.fromkeys([*sorted(metrics), *_TITLES]):
        scores = [comparison.score(group, "best", name) for group in groups]
        if name != comparison.metric and any(scores):
            rows.append([f"its {_title(name)}", *(_spread_text(score, name) for score in scores)])
    rows.append(["its epoch", *(_listed([own.record["epoch"] for own in of_group]) for of_group in best)])
    if any(own.is_ema for of_group in best for own in of_group):
        kinds = [["EMA" if own.is_ema else "plain" for own in of_group] for of_group in best]
        rows.append(["its weights", *map(_listed, kinds)])
    if len(metrics) > 1:
        rows.append(["chosen by", *(_listed([_title(own.metric) for own in of_group]) for of_group in best)])
    return rows


def _paper_rows(comparison: Comparison) -> list[Sequence[str]]:
    groups = comparison.groups
    columns = [["group", *(group.name for group in groups)]]
    for name, values in (comparison.differing_settings() | comparison.other_differences()).items():
        columns.append([name.replace("_", " "), *map(_as_typed, values)])
    if any(group.runs[0].unfinished_at for group in groups):
        columns.append(["epochs finished", *map(_epochs, groups)])
    columns.append(["runs", *(str(len(group.runs)) for group in groups)])
    for weights in WEIGHTS:
        columns += [[title.strip(), *cells] for title, *cells in _score_rows(comparison, weights)]
    return list(zip(*columns, strict=True))


def _csv_record(comparison: Comparison, group: Group, number: int) -> dict[str, Any]:
    record: dict[str, Any] = {
        "group": group.name,
        "validation_set": number if comparison.is_comparable else None,
        "runs": len(group.runs),
        "metric": comparison.metric,
    }
    for weights in WEIGHTS:
        score, change = comparison.score(group, weights), comparison.difference(group, weights)
        low, high = change.interval if change and change.interval else (None, None)
        record |= {
            f"{weights}_mean": score and score.mean,
            f"{weights}_std": score and score.std,
            f"{weights}_difference": change and change.mean,
            f"{weights}_difference_low": low,
            f"{weights}_difference_high": high,
        }
    seconds = spread([training_seconds(run) for run in group.runs])
    record |= {"unfinished_at": group.runs[0].unfinished_at, "training_seconds": seconds and seconds.mean}
    for name, values in (comparison.differing_settings() | comparison.other_differences()).items():
        value = values[comparison.groups.index(group)]
        # As a Decimal, a number stays a number in the file, and keeps all its digits.
        record[name.replace(" ", "_")] = (
            Decimal(repr(value)) if type(value) in (int, float) else _as_typed(value)
        )
    return record


def _title(metric: str) -> str:
    return _TITLES.get(metric, metric)


def _digits(metric: str) -> int:
    """Percentages need fewer than a loss, or a user's own metric, which may be a fraction."""
    return 2 if metric in _TITLES and metric != "loss" else 4


def _spread_text(score: Spread | None, metric: str) -> str:
    if score is None:
        return _UNKNOWN
    digits = _digits(metric)
    return f"{score.mean:.{digits}f}" + ("" if score.std is None else f" ± {score.std:.{digits}f}")


def _difference_text(change: Difference | None, metric: str) -> str:
    if change is None:
        return ""
    layout = f"+.{_digits(metric)}f"
    if change.interval is None:
        return f"{change.mean:{layout}} (one seed)"
    low, high = change.interval
    return f"{change.mean:{layout}} ({low:{layout}} to {high:{layout}})"


def _epochs(group: Group) -> str:
    finished, first = _listed([run.history[-1]["epoch"] for run in group.runs]), group.runs[0]
    return f"{finished} of {first.settings['epochs']}" if first.unfinished_at else finished


def _training_time(group: Group) -> str:
    seconds = spread([training_seconds(run) for run in group.runs])
    if seconds is None:
        return _UNKNOWN
    return f"{seconds.mean:.1f} s" if seconds.mean < 60 else tqdm.format_interval(seconds.mean)


def _seeds(group: Group) -> str:
    return _listed([run.settings["seed"] for run in group.runs if run.settings])


def _listed(values: Sequence[object]) -> str:
    """Each run's value, or only one if they agree."""
    return ", ".join(map(str, values[:1] if len(set(values)) == 1 else values)) or _UNKNOWN


def _as_typed(value: object) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(_as_typed, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
