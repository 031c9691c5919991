"""Class folders (SPLIT/CLASS/**/IMAGE), and the listing of a folder tree."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm
from xxhash import xxh3_128

from dali_imagenet.pipelines.decode.formats import is_image_name
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import explain_os_errors, retry

_MOST_FILES_ASKED = 20_000  # asking for a million sizes takes seconds, or over a network, minutes
_SEPARATOR = "\0"
_PICTURES_OF_A_RUN = {"curves.png": "metrics.jsonl", "openset.png": "openset.json"}

_NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".db", ".ini", ".cls", ".yaml", ".yml")


def is_hidden(name: str) -> bool:
    return name[:1] == "." or name == "__MACOSX"


def entries(folder: Path) -> list[os.DirEntry[str]]:
    def attempt() -> list[os.DirEntry[str]]:
        with os.scandir(folder) as found:
            return [entry for entry in found if not is_hidden(entry.name)]

    with explain_os_errors(f"list the folder {folder}"):
        return retry(attempt)


class Tree:
    """Symlinks are followed, but for those that lead back up. Threads would only contend for the GIL."""

    def __init__(self, root: Path, images_only: bool = False) -> None:
        self.root, self._images_only = root, images_only
        self._names: dict[str, str] = {}  # by folder, sorted and joined: a string for each would cost more
        self._count = 0
        with tqdm(desc="listing", unit=" files", delay=2, leave=False, disable=None) as bar:
            self._walk("", (root.resolve(),), bar)

    def files(self) -> Iterator[str]:
        """Relative to the root."""
        for folder, names in self._names.items():
            yield from (folder + name for name in names.split(_SEPARATOR) if name)

    def top_folders(self) -> list[str]:
        return sorted(folder[:-1] for folder in self._names if folder.count("/") == 1)

    def fingerprint(self) -> str:
        """Of every name, and the size and time of every file, or in a large tree of an even sample."""
        digest, stride = xxh3_128(), -(-self._count // _MOST_FILES_ASKED) or 1
        for folder, names in self._names.items():
            digest.update(os.fsencode(f"{folder}{_SEPARATOR}{names}{_SEPARATOR * 2}"))
            for name in names.split(_SEPARATOR)[::stride] if names else ():
                with suppress(OSError):  # such as a symlink to nothing, which probing reports
                    status = os.stat(f"{self.root}/{folder}{name}")  # noqa: PTH116  (a Path costs as much again)
                    digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
        return digest.hexdigest()

    def _walk(self, folder: str, above: tuple[Path, ...], bar: tqdm) -> None:
        names: list[str] = []
        subfolders: list[str] = []
        for entry in entries(self.root / folder):
            try:
                is_folder = entry.is_dir()
            except OSError:  # a loop of symlinks
                is_folder = False
            (subfolders if is_folder else names).append(entry.name)
        if self._images_only:  # so that a run's files in the same folder do not change the fingerprint
            drawn = [picture for picture, beside in _PICTURES_OF_A_RUN.items() if beside in names]
            names = [name for name in names if is_image_name(name) and name not in drawn]
        if names or not self._images_only:
            self._names[folder] = _SEPARATOR.join(sorted(names))
        self._count += len(names)
        bar.update(len(names))
        for name in sorted(subfolders):
            real = (above[-1] / name).resolve()
            if not any(earlier.is_relative_to(real) for earlier in above):
                self._walk(f"{folder}{name}/", (*above, real), bar)


class ClassFolders:
    def __init__(self, tree: Tree) -> None:
        self.root, self._tree = tree.root, tree

    def fingerprint(self) -> str:
        return self._tree.fingerprint()

    def listing(self) -> DatasetIndex:
        classes = self._tree.top_folders()
        paths: dict[str, list[str]] = {name: [] for name in classes}
        loose: list[str] = []
        strange: list[str] = []
        for path in self._tree.files():
            folder, is_within, _ = path.partition("/")
            if is_image_name(path):
                (paths[folder] if is_within else loose).append(path)
            elif is_within and not path.lower().endswith(_NEVER_IMAGES):
                strange.append(path)
        if not any(paths.values()):
            raise UserError(self._why_empty(loose, strange))

        notes = [f"{len(loose)} image(s) outside any class folder are not used: {first_few(loose)}."] * bool(
            loose
        )
        if strange:
            notes.append(
                f"{len(strange)} file(s) have no image's extension, and are not used: {first_few(strange)}."
            )
        ordered = [path for name in classes for path in sorted(paths[name])]
        labels = [label for label, name in enumerate(classes) for _ in paths[name]]
        return replace(DatasetIndex.of(self.root, classes, ordered, None, labels), notes=tuple(notes))

    def _why_empty(self, loose: list[str], strange: list[str]) -> str:
        if loose:
            return (
                f"{self.root} holds images but no class folders, so they have no labels. Sort them into a "
                f"folder for each class, or list them in {self.root.name}.csv beside it. For ImageNet's "
                "validation images, `dali-imagenet data prepare` does the sorting."
            )
        found = f" These have no image's extension: {first_few(strange)}." if strange else ""
        return f"{self.root} has no images. Each class needs a folder of them, as in CLASS/photo.jpg.{found}"


def class_folders(root: Path) -> list[str]:
    return sorted(entry.name for entry in entries(root) if entry.is_dir())
