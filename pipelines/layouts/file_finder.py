"""Which file a label file's row means."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from dali_imagenet.pipelines.decode.formats import is_image_name


class FileFinder:
    """A row may give less of the path than there is, or more, as from another machine; and no extension."""

    def __init__(self, files: Iterable[str], folder: str) -> None:
        """`folder` is where the files' root lies within the dataset: empty, or ending in a slash."""
        self.images = {file for file in files if is_image_name(file)}
        self._folder = folder

    def names_image(self, cell: str) -> int:
        """2 if the image is there, and 1 if the cell only looks like one's name."""
        return 2 if self.find(cell) else int(is_image_name(cell))

    def find(self, written: str) -> list[str]:
        """The best matches. More than one means that the row is ambiguous."""
        if written in self.images:
            return [written]
        path = "/".join(part for part in written.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        if (within := path.removeprefix(self._folder)) in self.images:
            return [within]
        bare = _loose(_without_suffix(path))
        found = []
        for file in self._by_stem.get(bare.rpartition("/")[2], ()):
            whole = _loose(self._folder + _without_suffix(file))
            if f"/{whole}".endswith(f"/{bare}") or f"/{bare}".endswith(f"/{whole}"):
                found.append(file)
        name = path.rpartition("/")[2]
        if is_image_name(name):  # another extension would be another file
            found = [file for file in found if _loose(file.rpartition("/")[2]) == _loose(name)]
        exact = [file for file in found if path in (file[-len(path) :], _without_suffix(file)[-len(path) :])]
        return exact or found

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for file in sorted(self.images):
            by_stem[_loose(_without_suffix(file.rpartition("/")[2]))].append(file)
        return by_stem


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def _loose(text: str) -> str:
    """Without what Windows, macOS and spreadsheets change: letter case, accents' form, kinds of space."""
    return unicodedata.normalize("NFKC", text).casefold()
