"""The results of `evaluate`, as a table and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dali_imagenet.evaluation.corruptions import SEVERITIES
from dali_imagenet.run_dir.tables import table

Entry = Mapping[str, Any]

_COLUMNS = {"top1": ".2f", "top5": ".2f", "loss": ".4f", "ece": ".4f", "samples": "d"}


def as_json(results: Entry) -> str:
    return json.dumps(_finite(results), indent=2) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: such a metric becomes null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(sets: Mapping[str, Entry]) -> str:
    """One row for each set. Before them, each ImageNet-C has its error by corruption and severity."""
    blocks = [_corruptions(name, entry) for name, entry in sets.items() if "corruptions" in entry]
    rows: list[Sequence[str]] = [["set", "top-1", "top-5", "loss", "ECE", "images", "protocol"]]
    for name, entry in sets.items():
        rows.append([name, *_cells(entry), "; ".join(protocol_notes(entry))])
        if "real" in entry:
            rows.append([name, *_cells(entry["real"]), "ReaL labels"])
    return "\n\n".join([*blocks, table(rows)])


def _cells(entry: Entry) -> list[str]:
    return [_number(entry.get(name), layout) for name, layout in _COLUMNS.items()]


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
