"""Where the data is when -d does not say."""

import os
from pathlib import Path

from dali_imagenet.utils.errors import UserError


def data_folder(given: str | None, stored: str | None = None) -> Path:
    """-d, else $IMAGENET_DIR, else a resumed run's `stored` folder if it still exists, else data/imagenet."""
    last_resort = stored if stored and Path(stored).is_dir() else "data/imagenet"
    return Path(given or os.environ.get("IMAGENET_DIR") or last_resort).expanduser()


def find_split(given: str | None) -> Path:
    """For measuring: the training set, else the validation set, else the folder itself."""
    data = data_folder(given)
    if not data.is_dir():
        raise UserError(f"There is no data folder {data}. Give -d DIR, or set IMAGENET_DIR.")
    return next(split for split in (data / "train", data / "val", data) if split.is_dir())
