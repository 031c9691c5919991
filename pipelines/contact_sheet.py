"""A picture of training samples as the model would get them, with their labels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import train_loader
from dali_imagenet.utils.files import replacing

_COLUMNS, _ROWS, _SIDE, _CAPTION, _GAP = 8, 4, 160, 20, 4


def draw_contact_sheet(index: DatasetIndex, path: Path) -> None:
    count = min(len(index), _COLUMNS * _ROWS)
    loader = train_loader(
        index, count, _SIDE, backend="torch", mean=(0, 0, 0), std=(1 / 255,) * 3, max_bad_files="100%"
    )
    images, labels, _ = next(loader.epoch(0))
    step = (_SIDE + _GAP, _SIDE + _CAPTION + _GAP)
    sheet = Image.new(
        "RGB", (min(count, _COLUMNS) * step[0] + _GAP, -(-count // _COLUMNS) * step[1] + _GAP), "white"
    )
    font = _font()
    for place, (pixels, label) in enumerate(
        zip(images.permute(0, 2, 3, 1).numpy(), labels.tolist(), strict=True)
    ):
        tile = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
        tile.paste(Image.fromarray(np.rint(pixels).astype(np.uint8)))
        caption = index.classes[label].encode(errors="replace").decode()
        ImageDraw.Draw(tile).text((2, _SIDE + 2), caption, "black", font)
        sheet.paste(tile, (_GAP + place % _COLUMNS * step[0], _GAP + place // _COLUMNS * step[1]))
    with replacing(path) as scratch:
        sheet.save(scratch, "PNG")


def _font() -> ImageFont.FreeTypeFont:
    """The one that matplotlib ships, which has far more scripts than Pillow's."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 13)
