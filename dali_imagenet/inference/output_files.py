"""The files that `predict` writes: answers as CSV, and embeddings as NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dali_imagenet.openset.features import Features
from dali_imagenet.run_dir.outputs import claim_file
from dali_imagenet.run_dir.tables import write_csv
from dali_imagenet.run_dir.tag_tables import write_tag_answers
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import atomic_write


class AnswerFiles:
    """It keeps only what it will write, so that no batch stays in memory."""

    def __init__(self, table: str | None, features: str | None, cleanup: ExitStack) -> None:
        self._table = cleanup.enter_context(claim_file(table, "-o")) if table else None
        self._features = cleanup.enter_context(claim_file(features, "--features")) if features else None
        self._header = ["path", "class", "confidence"]
        self._rows: list[tuple[object, ...]] = []
        self._paths: list[str] = []
        self._values = bytearray()
        self._tagged: list[tuple[list[str], NDArray[np.float32]]] = []

    def add_tags(self, path: str, logits: Tensor, features: Features | None) -> None:
        if self._table:
            self._tagged.append(([path], logits.numpy().copy()))
        self._add_features(path, features)

    def add(self, entry: Mapping[str, Any], features: Features | None) -> None:
        """`entry` is what --json prints."""
        if self._table:
            cells = {"path": entry["path"]}
            for place, answer in enumerate(entry["top"], start=1):
                suffix = f"_{place}" * (place > 1)
                cells |= {f"class{suffix}": answer["class"], f"confidence{suffix}": answer["probability"]}
            if "unknown" in entry:
                cells["unknown"] = int(entry["unknown"])
            self._header = list(cells)
            self._rows.append(tuple(cells.values()))
        self._add_features(entry["path"], features)

    def _add_features(self, path: str, features: Features | None) -> None:
        if self._features:
            if features is None:
                raise UserError("--features takes the input of the model's classifier, and it has none.")
            self._paths.append(path)
            self._values += features.values.float().numpy().tobytes()

    def write(self, classes: Sequence[str], thresholds: Sequence[float] | None) -> Iterator[str]:
        """Yield a sentence for each file. If no image could be read, none is written."""
        if self._table and self._tagged and thresholds:
            with self._table.writing() as path:
                write_tag_answers(path, ["path"], classes, thresholds, self._tagged)
            yield f"Wrote {len(self._tagged)} answer(s) to {self._table.path}."
        if self._table and self._rows:
            with self._table.writing() as path:
                write_csv(path, self._header, self._rows)
            yield f"Wrote {len(self._rows)} answer(s) to {self._table.path}."
        if self._features and self._paths:
            values = np.frombuffer(self._values, np.float32).reshape(len(self._paths), -1)
            with (
                self._features.writing() as path,
                atomic_write(path) as temporary,
                temporary.open("wb") as file,
            ):
                np.savez(file, paths=np.array(self._paths), features=values)
            yield f"Wrote {len(values)} x {values.shape[1]} features to {self._features.path}."
