"""Where the data is when -d does not say."""

import os
from pathlib import Path


def data_folder(given: str | None, stored: str | None = None) -> Path:
    """-d, else $IMAGENET_DIR, else a resumed run's `stored` folder if it still exists, else data/imagenet."""
    last_resort = stored if stored and Path(stored).is_dir() else "data/imagenet"
    return Path(given or os.environ.get("IMAGENET_DIR") or last_resort).expanduser()
