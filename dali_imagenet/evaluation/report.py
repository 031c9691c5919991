"""The results of `evaluate`, as a table and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dali_imagenet.evaluation.corruptions import SEVERITIES
from dali_imagenet.run_dir.tables import table
from dali_imagenet.run_dir.tag_tables import class_scores_text, left_out_sentence
from dali_imagenet.utils.terminal import escaped

Entry = Mapping[str, Any]

_COLUMNS = {"top1": ".2f", "top5": ".2f", "loss": ".4f", "ece": ".4f", "samples": "d"}
_TAG_COLUMNS = {"map": ".2f", "micro_f1": ".2f", "macro_f1": ".2f", "loss": ".4f", "samples": "d"}


def as_json(results: Entry) -> str:
    return json.dumps(_finite(results), indent=2) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: such a metric becomes null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(sets: Mapping[str, Entry]) -> str:
    """One row for each set. Before them, each ImageNet-C has its error by corruption and severity."""
    if any("map" in entry for entry in sets.values()):
        return _tags_as_text(sets)
    blocks = [_corruptions(name, entry) for name, entry in sets.items() if "corruptions" in entry]
    rows: list[Sequence[str]] = [["set", "top-1", "top-5", "loss", "ECE", "images", "protocol"]]
    for name, entry in sets.items():
        rows.append([name, *_cells(entry), "; ".join(protocol_notes(entry))])
        if "real" in entry:
            rows.append([name, *_cells(entry["real"]), "ReaL labels"])
    return "\n\n".join([*blocks, table(rows)])


def _tags_as_text(sets: Mapping[str, Entry]) -> str:
    """Each set's classes, and then one row for each set."""
    blocks = [f"{escaped(name)}:\n{tag_classes_text(entry)}" for name, entry in sets.items()]
    rows = [
        [name, *_cells(entry, _TAG_COLUMNS), "; ".join(protocol_notes(entry))] for name, entry in sets.items()
    ]
    header = ["set", "mAP", "micro F1", "macro F1", "loss", "images", "protocol"]
    return "\n\n".join([*blocks, table([header, *rows])])


def tag_classes_text(entry: Entry) -> str:
    classes = entry["classes"]
    return f"{class_scores_text(list(classes), list(classes.values()))}\n{entry['thresholds_note']}"


def tag_sentences(entry: Entry) -> list[str]:
    """How to read the scores of a set with tags."""
    empty = entry["classes_without_images"]
    return [entry["thresholds_note"], *([left_out_sentence(empty)] if empty else [])]


def _cells(entry: Entry, columns: Mapping[str, str] = _COLUMNS) -> list[str]:
    return [_number(entry.get(name), layout) for name, layout in columns.items()]


def protocol_notes(entry: Entry) -> list[str]:
    notes = [f"masked to {entry['restricted_to']}"] if entry["restricted_to"] else []
    if entry.get("is_imagenet_c"):
        notes.append("ImageNet-C" if entry["mce"] is None else f"ImageNet-C, mCE {entry['mce']:.2f}")
    elif "corruptions" in entry:
        notes.append(f"not ImageNet-C's images, so no mCE; {entry['crop_mode']} crop")
    if "packed_size" in entry:
        notes.append(f"packed at {entry['packed_size']} px")
    if "balanced_top1" in entry:
        notes.append(f"balanced top-1 {entry['balanced_top1']:.2f}")
    if entry["bad_files"]:
        notes.append(f"{entry['bad_files']} bad file(s) left out")
    return notes


def _corruptions(name: str, entry: Entry) -> str:
    rows = [[f"error on {name}", *SEVERITIES, "mean", "CE"]]
    for corruption, own in entry["corruptions"].items():
        values = [*map(own["errors"].get, SEVERITIES), own["error"], own["ce"]]
        rows.append([corruption, *(_number(value, ".2f") for value in values)])
    return table(rows)


def _number(value: float | None, layout: str) -> str:
    return "-" if value is None else format(value, layout)
