"""Planned samples as pixels, decoded by nvJPEG through torchvision and resized on the same device."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.io import ImageReadMode, decode_jpeg

from dali_imagenet.pipelines.image_formats import whole_jpeg_size
from dali_imagenet.pipelines.output import Output
from dali_imagenet.pipelines.plan import Samples
from dali_imagenet.pipelines.reader import ImageReader

TORCH_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", "nearest": "nearest-exact"}

# Once torchvision drops its decoder, the check before training moves decoding to the CPU.
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities", DeprecationWarning)


class DeviceImages:
    """`read` works on the host and `grey_levels` on the device, so that two batches can overlap."""

    def __init__(
        self, reader: ImageReader, output: Output, device: torch.device, threads: int, training: bool
    ) -> None:
        self._reader, self._output, self._device = reader, output, device
        self._training = training
        self._pool = ThreadPoolExecutor(threads, "reader")

    def read(self, samples: Samples) -> list[Tensor]:
        """A JPEG's bytes, or the pixels (RGB x H x W) of what nvJPEG cannot be trusted with."""
        ids = samples.ids.tolist()
        self._reader.announce(ids)
        return list(self._pool.map(self._read_one, ids))

    def grey_levels(self, samples: Samples, sources: list[Tensor]) -> Tensor:
        """N x RGB x H x W. The stream must be idle: nvJPEG's hardware decoder does not wait for it."""
        images = self._decode(samples.ids.tolist(), sources)
        resized = torch.cat(
            [self._resize(*pair) for pair in zip(images, samples.boxes.tolist(), strict=True)]
        )
        flips = torch.from_numpy(samples.flips).to(self._device, non_blocking=True)
        return torch.where(flips[:, None, None, None], resized.flip(3), resized).round_().clamp_(0, 255)

    def _read_one(self, image_id: int) -> Tensor:
        content = self._reader.read(image_id)
        if whole_jpeg_size(content, content) == tuple(self._reader.index.sizes[image_id].tolist()):
            return torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return self._through_pillow(image_id)

    def _through_pillow(self, image_id: int) -> Tensor:
        return torch.tensor(self._reader.pixels(image_id)).permute(2, 0, 1)

    def _decode(self, ids: list[int], sources: list[Tensor]) -> list[Tensor]:
        encoded = [source for source in sources if source.dim() == 1]
        try:
            decoded = iter(decode_jpeg(encoded, ImageReadMode.RGB, self._device) if encoded else [])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # one odd file fails the whole batch. Pillow reads it, or names it.
            return [image.to(self._device) for image in self._pool.map(self._through_pillow, ids)]
        return [next(decoded) if source.dim() == 1 else source.to(self._device) for source in sources]

    def _resize(self, image: Tensor, box: list[float]) -> Tensor:
        left, top, width, height = box
        crop = self._output.crop
        if self._training:
            return self._scaled(
                image[:, int(top) : int(top + height), int(left) : int(left + width)], crop, crop
            )
        # A validation box lies on whole pixels only once the image is resized.
        down, across = crop / height, crop / width
        resized = self._scaled(image, round(image.shape[1] * down), round(image.shape[2] * across))
        return resized.narrow(2, round(top * down), crop).narrow(3, round(left * across), crop)

    def _scaled(self, image: Tensor, height: int, width: int) -> Tensor:
        mode = TORCH_FILTERS[self._output.interpolation]
        return interpolate(image[None].float(), (height, width), mode=mode, antialias=mode != "nearest-exact")
