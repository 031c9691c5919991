"""`Logger`, the tab-separated log of the legacy scripts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, SupportsFloat

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike, read_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Logger:
    """A tab-separated table of numbers with a header row, such as log.txt. It is also a context manager.

    Args:
        path: The file to write.
        title: A prefix for the labels in `plot`.
        resume: Load the file's rows and append to them, instead of overwriting the file.

    Attributes:
        names: The column names.
        numbers: Each column's values, by name.
    """

    def __init__(self, path: PathLike, title: str | None = None, resume: bool = False) -> None:
        self.path = Path(path)
        self.title = title or ""
        self.names: list[str] = []
        self.numbers: dict[str, list[float]] = {}
        unfinished_line = self._load_rows() if resume and self.path.exists() else False
        self.file = self.path.open("a" if resume else "w", encoding="utf-8")
        if unfinished_line:
            self.file.write("\n")

    def set_names(self, names: Sequence[str]) -> None:
        """Write the header row. Setting the same names again, as after a resume, does nothing.

        Args:
            names: The column names. Different names from those already set raise `UserError`.
        """
        if list(names) == self.names:
            return
        if self.names:
            raise UserError(f"{self.path} already has the columns {self.names}, not {list(names)}.")
        self._start_columns(names)
        self._write_row(names)

    def append(self, numbers: Sequence[SupportsFloat]) -> None:
        """Write a row and flush the file.

        Args:
            numbers: A value for each column.
        """
        if len(numbers) != len(self.names):
            raise UserError(f"Got {len(numbers)} values for the {len(self.names)} columns of {self.path}.")
        values = [float(number) for number in numbers]
        self._store_row(values)
        self._write_row(values)

    def plot(self, names: Sequence[str] | None = None) -> Figure:
        """Draw columns on pyplot's current figure, ready for `pyplot.savefig`.

        Args:
            names: The columns to draw; by default, all.

        Returns:
            The figure.
        """
        from matplotlib import pyplot

        for name in names or self.names:
            pyplot.plot(self.numbers[name], label=f"{self.title} ({name})" if self.title else name)
        pyplot.legend()
        pyplot.grid(True)
        return pyplot.gcf()

    def close(self) -> None:
        """Close the file."""
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_rows(self) -> bool:
        """Load the file's rows. Return whether its last line lacks a line end."""
        text = read_text(self.path, "log")
        for number, line in enumerate(text.split("\n"), start=1):
            if not line.strip():
                continue
            cells = line.rstrip().split("\t")
            if not self.names:
                self._start_columns(cells)
                continue
            try:
                self._store_row([float(cell) for cell in cells])
            except ValueError:
                raise UserError(
                    f"Line {number} of {self.path} is not a row of {len(self.names)} numbers. "
                    "Fix or delete that line."
                ) from None
        return bool(text) and not text.endswith("\n")

    def _start_columns(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.numbers = {name: [] for name in names}

    def _store_row(self, values: Sequence[float]) -> None:
        for name, value in zip(self.names, values, strict=True):
            self.numbers[name].append(value)

    def _write_row(self, cells: Sequence[str | float]) -> None:
        self.file.write(format_row(cells))
        self.file.flush()


def format_row(cells: Sequence[str | float]) -> str:
    return "".join(f"{cell}\t" if isinstance(cell, str) else f"{cell:.6f}\t" for cell in cells) + "\n"
