"""A split with all the rows of its label file, all its folders' images, or all the shards that have its name.

No flag chooses this reading. A resumed run may have begun with it, before split columns were followed and
train_mini was told from train.
"""

from dataclasses import replace

from xxhash import xxh3_128

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import ClassFolders, Tree
from dali_imagenet.pipelines.sources.label_columns import label_columns
from dali_imagenet.pipelines.sources.label_file import FileFinder, ImageList, labelled_images, match_rows
from dali_imagenet.pipelines.sources.label_table import read_table
from dali_imagenet.pipelines.sources.registry import register_source
from dali_imagenet.pipelines.sources.shards import Shards
from dali_imagenet.pipelines.sources.split import Source, Split, files_by_name, split_in_name
from dali_imagenet.pipelines.sources.table_search import label_files
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import read_chunks

UNDIVIDED = "undivided"  # a value of `labels_from`


@register_source(UNDIVIDED)
def _find_undivided(split: Split) -> Source | None:
    if split.options.labels_from != UNDIVIDED:
        return None
    usual = replace(split, options=replace(split.options, labels_from=None, label_column=None))
    if isinstance(shards := usual.source, Shards) and split.folder is None:
        files = files_by_name(shards.folder).items()
        named = (path for name, path in files if shards.is_shard(name) and split_in_name(name) in split.names)
        return type(shards)(sorted({*named, *shards.files}), usual)
    if not label_files(split):
        if split.tree is not None and not split.options.label_column:
            return ClassFolders(split.tree, is_stated=True)
        raise UserError(f"{split.dataset} has no label file for {split.names[0]}.")
    return _WholeTable(split)


class _WholeTable:
    def __init__(self, split: Split) -> None:
        self._options, self._table = split.options, label_files(split)[0]
        self._tree = split.tree or Tree(split.dataset, images_only=True)
        self._folder = f"{split.folder.name}/" if split.folder else ""
        self.root = self._tree.root

    def fingerprint(self) -> str:
        settings = (UNDIVIDED, self._options.text_encoding, self._options.label_column)
        digest = xxh3_128(ascii((self._tree.fingerprint(), settings)).encode())
        for chunk in read_chunks(self._table, "label file"):
            digest.update(chunk)
        return digest.hexdigest()

    def listing(self) -> DatasetIndex:
        finder = FileFinder(self._tree.files(), self._folder)
        table = read_table(self._table, finder.names_image, self._options.text_encoding)
        if not (columns := label_columns(table, self._options.label_column)):
            raise UserError(f"{self._table} has no labels.")
        images = ImageList(table, match_rows(table, finder, None, is_of_split=True), is_of_split=True)
        return labelled_images(images, columns[0], self.root, self._options.tags)
