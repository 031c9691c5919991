"""Indexes on disk, named by their files' fingerprint and so independent of where those lie."""

import json
import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dali_imagenet.pipelines.index import BadFile, DatasetIndex, Extents
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import replacing

log = logging.getLogger(__name__)

_VERSION = 1  # raise it whenever the same files would be indexed differently
_ARRAYS = ("path_spans", "sizes", "labels", "needs_pillow")


def load_index(cache: Path, root: Path, fingerprint: str) -> DatasetIndex | None:
    """None if it is missing or damaged. The zip format has a checksum for every array."""
    try:
        with zipfile.ZipFile(_file(cache, fingerprint)) as archive:
            facts = json.loads(archive.read("facts.json"))

            def array(name: str) -> Any:
                with archive.open(f"{name}.npy") as member:
                    return np.lib.format.read_array(member)

            return DatasetIndex(
                root,
                tuple(facts["classes"]),
                archive.read("paths"),
                **{name: array(name) for name in _ARRAYS},
                extents=Extents(tuple(facts["shards"]), array("spans")) if facts["shards"] else None,
                is_numbered=facts["is_numbered"],
                numbers=dict(facts["numbers"]),
                bad_files=tuple(BadFile(*pair) for pair in facts["bad_files"]),
                notes=tuple(facts["notes"]),
                fingerprint=fingerprint,
            )
    except Exception:  # damaged bytes surface as almost any exception type
        return None


def save_index(cache: Path, index: DatasetIndex) -> None:
    facts = {name: getattr(index, name) for name in ("classes", "is_numbered", "bad_files", "notes")}
    facts |= {"numbers": list(index.numbers.items()), "shards": index.extents and index.extents.files}
    arrays = {name: getattr(index, name) for name in _ARRAYS}
    arrays |= {"spans": index.extents.spans} if index.extents else {}
    try:
        with replacing(_file(cache, index.fingerprint)) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.writestr("facts.json", json.dumps(facts))
            archive.writestr("paths", index.path_bytes)
            for name, values in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values)
    except UserError as error:
        log.warning(
            "%s The next run will index again; --index-cache or XDG_CACHE_HOME moves the cache.", error
        )


def _file(cache: Path, fingerprint: str) -> Path:
    return cache / f"index-{_VERSION}-{fingerprint}.zip"
