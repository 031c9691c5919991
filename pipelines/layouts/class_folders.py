"""The class-folder layout: SPLIT/CLASS/**/IMAGE."""

from dataclasses import replace
from pathlib import Path

from dali_imagenet.pipelines.decode.formats import is_image_name
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import Tree, entries
from dali_imagenet.utils.errors import UserError, first_few

_NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".db", ".ini", ".cls", ".yaml", ".yml")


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
