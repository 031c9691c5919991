"""For --group-by: the patient, video or site of each image of a split."""

from contextlib import suppress

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.split import Split
from dali_imagenet.utils.errors import UserError


def image_groups(split: Split, index: DatasetIndex, group_by: str) -> list[str]:
    """Each image's group. An image with an empty one is alone."""
    paths = list(map(index.path, range(len(index))))
    if group_by == "folder":
        return _folder_groups(index, paths)
    if not hasattr(split.source, "column"):
        raise UserError(
            f"--group-by {group_by} names a column, but {index.root} has no table. If each group has a "
            "folder of its own, give --group-by folder."
        )
    value_of = split.source.column(group_by)  # type: ignore[union-attr]
    return [value_of.get(path, "") for path in paths]


def _folder_groups(index: DatasetIndex, paths: list[str]) -> list[str]:
    """The class folder is left out, so that cat/patient1 and dog/patient1 are one group."""
    groups = []
    for image_id, path in enumerate(paths):
        folders = path.split("/")[:-1]
        for name in index.classes_of(image_id):
            with suppress(ValueError):
                folders.remove(name)
        groups.append("/".join(folders))
    if len(set(groups)) < 2:
        raise UserError(
            f"--group-by folder needs a folder for each group, as in CLASS/PATIENT/photo.jpg. {index.root} "
            "has none."
        )
    return groups
