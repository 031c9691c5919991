"""Finding a job's dataset and its splits, and the options with which those are opened."""

from dataclasses import dataclass, replace
from pathlib import Path

from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.index import DatasetIndex, PixelRules
from dali_imagenet.pipelines.sources.dataset_splits import locate_split, only_split
from dali_imagenet.pipelines.sources.names import TRAIN, VAL
from dali_imagenet.pipelines.sources.reading import SeveralReadingsError
from dali_imagenet.pipelines.sources.unsupported import explain_missing_folder, explain_missing_split
from dali_imagenet.pipelines.splits.fetching import local_dataset
from dali_imagenet.pipelines.splits.open import IndexOptions
from dali_imagenet.pipelines.splits.staging import stage
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.urls import is_url


@dataclass(frozen=True)
class DataFolder:
    """The folder of -d, on this node."""

    path: Path
    config: Config
    options: IndexOptions

    def find(self, role: str) -> Path | None:
        """The split of --train-split or -v. With --val-split, the training split is the one to divide."""
        config, reading = self.config, self.options.reading
        if role == TRAIN and config.val_split:
            try:
                return only_split(self.path, config.train_split, reading)
            except SeveralReadingsError:
                if not config.resume:
                    raise
                return self.path  # its checkpoint tells which reading it has
        return locate_split(self.path, self._name(role), role, reading)

    def split(self, role: str) -> tuple[Path, IndexOptions]:
        """Its path, and the options with which to open it."""
        if path := self.find(role):
            return path, replace(self.options, role=role)
        raise UserError(
            f"{explain_missing_split(self.path, self._name(role))} -d names the folder above train/ and "
            "val/, and --train-split and -v rename those. For a dataset that is not split, add --val-split "
            "0.2."
        )

    def _name(self, role: str) -> str:
        return self.config.train_split if role == TRAIN else self.config.val


def index_options(config: Config, world: World) -> IndexOptions:
    return IndexOptions(
        cache_folder(config.index_cache),
        config.max_bad_files,
        world,
        text_encoding=config.text_encoding,
        pixels=PixelRules(config.exif_rotate, config.pixel_range, config.transparency),
        stage_to=Path(config.stage_to).expanduser().absolute() if config.stage_to else None,
        labels_from=config.labels_from,
        label_column=config.label_column,
        multi_label=config.multi_label,
        uncertain_tags=config.uncertain_tags,
        allow_missing_shards=config.allow_missing_shards,
        train_split=config.train_split,
    )


def find_data(config: Config, run_folder: Path, world: World) -> DataFolder:
    """Call it on every rank, since a URL is fetched."""
    trains = config.openset or not config.evaluate
    names = [config.train_split, config.val] if trains else [config.val]
    path = local_dataset(str(config.data), config.stage_to, world, () if config.val_split else names)
    if not path.is_dir():
        raise UserError(
            f"{explain_missing_folder(path)} Give -d DIR or set IMAGENET_DIR to a folder that holds train/ "
            "and val/. To try things out without a dataset, run `dali-imagenet demo`."
        )
    path = path.absolute()
    data = DataFolder(path, config, replace(index_options(config, world), dataset=path))
    if config.val_split:
        if data.split(TRAIN)[0] == path and run_folder.resolve().is_relative_to(path.resolve()):
            raise UserError(f"The run's folder would be taken for a class of {path}. Name another with -c.")
        return data
    for role in (TRAIN, VAL) if trains else (VAL,):
        data.split(role)
    return data


def stage_if_asked(index: DatasetIndex, config: Config, world: World) -> DatasetIndex:
    if not config.stage_to or is_url(config.data):  # a URL has been fetched to that folder
        return index
    return stage(index, Path(config.stage_to).expanduser(), world)
