"""The JSON file beside exported weights, with their classes and preprocessing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from dali_imagenet.utils.files import write_whole

DESCRIPTION_KEYS = {"arch", "settings", "classes", "left_out_classes", "num_classes"}


def write_description(path: Path, description: Mapping[str, Any], files: Sequence[Path]) -> Path:
    """The files share their name but for the ending. Checksums tie the description to them."""
    checksums = {file.suffix: _checksum(file) for file in files}
    for ending in {".pth", ".safetensors"} - checksums.keys():  # an earlier export may have left the other
        if all(
            read_description(other := path.with_suffix(ending)).get(key) == description[key]
            for key in DESCRIPTION_KEYS
        ):
            checksums[ending] = _checksum(other)
    write_whole(
        path, json.dumps({"export_version": 1, **description, "checksums": checksums}, indent=1) + "\n"
    )
    return path


def read_description(weights: Path) -> dict[str, Any]:
    """Empty if there is none, or it is that of other weights."""
    try:
        description = json.loads(weights.with_suffix(".json").read_bytes())
        is_theirs = _checksum(weights) in description["checksums"].values()
        return {key: description[key] for key in DESCRIPTION_KEYS} if is_theirs else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _checksum(path: Path) -> str:
    return xxh3_64_hexdigest(path.read_bytes())
