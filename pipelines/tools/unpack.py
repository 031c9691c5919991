"""Writing a lossless pack's image files out again, byte for byte, and their tags if they have any."""

import json
from pathlib import Path, PurePath

from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.packs import is_pack, read_manifest
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.threads import run_with_progress
from dali_imagenet.pipelines.tools.access import readers_of_split
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import atomic_write, explain_os_errors, remove_partial_files
from dali_imagenet.utils.terminal import escaped

_TAG_TABLE = "metadata.jsonl"


def open_lossless_pack(split: Path) -> DatasetIndex:
    if not is_pack(split):
        raise UserError(f"{split} is not a pack.")
    settings = read_manifest(split).settings
    if not settings.is_lossless:
        raise UserError(
            f"{split} was packed with {settings.flags()}, so it does not hold the original files."
        )
    index = open_index(split)
    for path in map(PurePath, map(index.path, range(len(index)))):
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"The image {escaped(path)} of {split} would be written outside the new folder.")
    return index


def write_files(index: DatasetIndex, folder: Path) -> None:
    """Files that are there already are kept if they are the same, and never overwritten."""
    reader, by_path = ImageReader(index), dict[str, list[int]]()
    for image_id in range(len(index)):  # two tar shards may hold the same name
        by_path.setdefault(index.path(image_id), []).append(image_id)
    readers = readers_of_split(index)
    with explain_os_errors(f"write in {folder}"):
        for below in sorted({parent for name in by_path for parent in PurePath(name).parents}):
            readers.make_folder(folder / below)
            remove_partial_files(folder / below)

    def write(name: str) -> None:
        for content in map(reader.read, by_path[name]) if name in by_path else [_tag_table(index)]:
            with explain_os_errors(f"write {escaped(folder / name)}"):
                if not (folder / name).exists():
                    with atomic_write(folder / name, private=True) as temporary:
                        temporary.write_bytes(content)
                        readers.grant(temporary)
                elif (folder / name).read_bytes() != content:
                    raise UserError(f"{escaped(folder / name)} is there already, with other content.")

    names = [*by_path, _TAG_TABLE] if index.is_multi_label else list(by_path)
    run_with_progress(write, names, "unpacking")


def _tag_table(index: DatasetIndex) -> bytes:
    """No folder can say what an image's tags are, so they go in a label file, in Hugging Face's form."""
    rows = ({"file_name": index.path(i), "labels": index.classes_of(i)} for i in range(len(index)))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
