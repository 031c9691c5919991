"""What a pack stores for one image."""

import io
import os

import numpy as np
from PIL import Image

from dali_imagenet.pipelines.decode.formats import needs_pillow
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.packs.manifest import PackSettings
from dali_imagenet.pipelines.sources.packs import PackedImage

DEFAULT_QUALITY = 90
_LONGEST_JPEG_SIDE = 65500


def convert(reader: ImageReader, image_id: int, settings: PackSettings) -> PackedImage:
    index = reader.index
    own_size = tuple(index.sizes[image_id].tolist())
    size = capped_size(own_size, settings.size)
    content = reader.read(image_id)
    is_kept = settings.encoding == "jpeg" and size == own_size and not index.is_raw
    if not is_kept or (min(size) == settings.size and needs_pillow(content)):
        image = Image.fromarray(reader.pixels(image_id, content)).resize(size, Image.Resampling.BILINEAR)
        content = image.tobytes() if settings.encoding == "raw" else _encoded(image, settings.quality)
    return PackedImage(bytes(content), size, int(index.labels[image_id]), os.fsencode(index.path(image_id)))


def capped_size(size: tuple[int, ...], cap: int | None) -> tuple[int, int]:
    """Rounded as torchvision's Resize rounds, so that validation at this size only has to crop."""
    (width, height), shorter = size, min(size)
    if cap is None or shorter <= cap:
        return width, height
    return cap * width // shorter, cap * height // shorter


def estimate_bytes(reader: ImageReader, ids: range, settings: PackSettings) -> int:
    """From a sample, scaled by area: a few very large images would otherwise be missed."""
    sample = [convert(reader, image_id, settings) for image_id in ids[:: -(-len(ids) // 8)]]
    pixels = sum(np.prod(capped_size(size, settings.size)) for size in reader.index.sizes[ids].tolist())
    return int(pixels * sum(len(image.content) for image in sample) / sum(np.prod(i.size) for i in sample))


def _encoded(image: Image.Image, quality: int | None) -> bytes:
    file = io.BytesIO()
    if max(image.size) > _LONGEST_JPEG_SIDE:
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=quality or DEFAULT_QUALITY)
    return file.getvalue()
