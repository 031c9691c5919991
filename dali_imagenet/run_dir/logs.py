"""Writing and reading log.txt and metrics.jsonl."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explain_os_errors, read_text, write_atomic
from dali_imagenet.utils.logger import format_row
from dali_imagenet.utils.run_files import LOG, METRICS

_COLUMNS = {
    "Learning Rate": "lr",
    "Train Loss": "train_loss",
    "Valid Loss": "val_loss",
    "Train Acc.": "train_top1",
    "Valid Acc.": "val_top1",
    "Valid Top5.": "val_top5",
}
_TAG_COLUMNS = {
    **dict(list(_COLUMNS.items())[:3]),
    "Valid mAP": "val_map",
    "Valid Micro F1": "val_micro_f1",
    "Valid Macro F1": "val_macro_f1",
}

History = Sequence[Mapping[str, Any]]


def update_logs(folder: Path, state: Mapping[str, Any]) -> None:
    """Bring the logs up to a checkpoint's state. Appending, where that is enough, keeps `tail -f` working."""
    for name, text in log_contents(state).items():
        path, content = folder / name, text.encode()
        with explain_os_errors(f"write {path}"), path.open("a+b") as file:
            file.seek(0)
            if content.startswith(written := file.read(len(content) + 1)):
                file.write(content[len(written) :])
                continue
        write_atomic(path, content)


def log_contents(state: Mapping[str, Any]) -> dict[str, str]:
    """The text of both logs at a checkpoint, by file name. log.txt starts with a legacy run's rows."""
    history = state["history"]
    columns = _TAG_COLUMNS if "thresholds" in state else _COLUMNS
    rows = [list(columns), *(state["earlier"] or {}).get("rows", [])]
    rows += [_row(record, columns) for record in history]
    return {LOG: "".join(map(format_row, rows)), METRICS: "".join(map(json_line, history))}


def read_rows(path: Path, columns: Mapping[str, str] = _COLUMNS) -> list[list[float]]:
    """The complete rows of a log.txt. Empty if its columns are not the expected ones."""
    header, *lines = (line.rstrip().split("\t") for line in read_text(path, "log").split("\n"))
    if [name.rstrip(".") for name in header] != [name.rstrip(".") for name in columns]:
        return []
    rows = []
    for line in lines:
        with suppress(ValueError):  # some scripts write the header again whenever they resume
            if len(line) == len(columns):
                rows.append([float(cell) for cell in line])
    return rows


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity: such a metric becomes null."""
    values = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(values) + "\n"


def read_history(path: Path) -> History:
    """Read the epochs of a run's folder, a metrics.jsonl, or a log.txt, which may be a legacy script's."""
    if path.is_dir():
        logs = [path / name for name in (METRICS, LOG) if (path / name).exists()]
        if not logs:
            raise UserError(f"{path} is not a run's folder: it has neither {METRICS} nor {LOG}.")
        path = logs[0]
    history = _read_json_lines(path) if path.suffix == ".jsonl" else _read_table(path)
    if not history:
        raise UserError(f"{path} has no finished epoch to draw.")
    return history


def _read_table(path: Path) -> list[dict[str, float]]:
    """The rows of a log.txt, with the keys of metrics.jsonl."""
    history = []
    tag_rows = read_rows(path, _TAG_COLUMNS)
    columns = _TAG_COLUMNS if tag_rows else _COLUMNS
    for epoch, row in enumerate(tag_rows or read_rows(path), start=1):
        record = {"epoch": epoch, **dict(zip(columns.values(), row, strict=True))}
        scores = [name for name in record if name.startswith("val_")]
        if all(math.isnan(record[name]) for name in scores):  # the epoch was not validated
            record = {name: value for name, value in record.items() if name not in scores}
        history.append(record)
    return history


def _row(record: Mapping[str, Any], columns: Mapping[str, str]) -> list[Any]:
    """A user's task may have no accuracy, and an epoch no validation."""
    return [record.get(name, math.nan) for name in columns.values()]


def _read_json_lines(path: Path) -> History:
    *lines, unfinished = read_text(path, "log").split("\n")
    history = []
    for number, line in enumerate([*lines, unfinished], start=1):
        try:
            record = json.loads(line)
            history.append({**record, "epoch": int(record["epoch"])})
        except (ValueError, TypeError, KeyError):
            if line.strip() and number <= len(lines):  # the run may still be writing the last line
                raise UserError(f"Line {number} of {path} is not an epoch's record.") from None
    return history
