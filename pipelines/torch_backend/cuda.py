"""The torch backend's GPU path: nvJPEG decodes through torchvision, and the GPU resizes."""

import threading
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.io import ImageReadMode

from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.decode.bulk_headers import JPEG
from dali_imagenet.pipelines.decode.orientation import stored_crops
from dali_imagenet.pipelines.decode.regions import needed_regions
from dali_imagenet.pipelines.executor import OutputSpec, normalized
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import Samples
from dali_imagenet.utils.device import upload
from dali_imagenet.utils.preprocessing import INTERPOLATIONS

TORCH_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", "nearest": "nearest-exact"}
# Past these limits an image is resized on the host: CUDA's `interpolate` keeps its weights in shared
# memory, and validation resizes the whole image.
_MAX_REDUCTION, _MAX_ASPECT = 24, 16
# torchvision has one decoder, and Triton compiles at a kernel's first launch.
_DECODING, _RESIZING = threading.Lock(), threading.Lock()


def decode_jpegs(jpegs: list[Tensor], device: torch.device) -> list[Tensor]:
    """torchvision's `decode_jpeg` on a GPU, without its three Python calls for each image.

    If torchvision removes its decoder, the check before training moves decoding to the CPU.
    """
    return torch.ops.image.decode_jpegs_cuda(jpegs, ImageReadMode.RGB.value, device)


class Sources(NamedTuple):
    jpegs: list[Tensor]  # the bytes of those images that nvJPEG decodes well
    others: dict[int, Tensor]  # the pixels (RGB x H x W) of the rest, by their rising place in the batch
    boxes: NDArray[np.float64]  # in those images, which may have been cut


class DeviceImages:
    """Reads, decodes and resizes. Different threads' batches may be at different stages at once."""

    def __init__(
        self,
        index: DatasetIndex,
        output: OutputSpec,
        device: torch.device,
        threads: int,
        training: bool,
        triton: bool = False,
    ) -> None:
        self._index, self._reader = index, BatchReader(index.for_decoding(), threads)
        self._output, self._device = output, device
        self._training, self._triton = training, triton

    def read(self, samples: Samples) -> Sources:
        ids, boxes = samples.ids, stored_crops(self._index, *samples).boxes
        regions, output = None, self._output
        # Without the kernels, validation resizes the whole image.
        if self._index.is_cut and (self._training or self._triton):
            regions = needed_regions(boxes, output.crop, output.interpolation, self._training)
        parts = self._reader.read(ids, regions)
        is_other = (parts.kinds != JPEG) | self._reader.index.is_turned(ids)
        places = np.flatnonzero(is_other).tolist()
        others = dict(zip(places, self._through_pillow(ids[places]), strict=True))
        jpegs = list(map(torch.from_numpy, compress(parts.contents, ~is_other)))
        return Sources(jpegs, others, boxes - np.hstack([parts.corners, 0 * parts.corners]))

    def batch(self, samples: Samples, sources: Sources) -> Tensor:
        """Decode and resize to N x RGB x H x W. The stream must be idle: the hardware decoder ignores it."""
        with _DECODING:
            images, boxes = self.decode(samples, sources)
        with _RESIZING:
            return self.resize(images, samples._replace(boxes=boxes))

    def resize(self, images: list[Tensor], samples: Samples) -> Tensor:
        """The samples' boxes are those in `images`, as `decode` returns them."""
        _, _, flips, row_flips, transposes = stored_crops(self._index, *samples)
        if self._triton:
            from dali_imagenet.pipelines.kernels.resize import resize_batch

            samples = samples._replace(flips=flips)
            return resize_batch(images, samples, self._output, self._training, row_flips, transposes)
        resized = torch.cat(
            [self._resize_one(*pair) for pair in zip(images, samples.boxes.tolist(), strict=True)]
        )
        resized = self._where(flips, resized.flip(3), resized)
        if row_flips.any():
            resized = self._where(row_flips, resized.flip(2), resized)
        if transposes.any():
            resized = self._where(transposes, resized.transpose(2, 3), resized)
        return normalized(resized.round_().clamp_(0, 255), self._output)

    def _where(self, is_chosen: NDArray[np.bool_], chosen: Tensor, others: Tensor) -> Tensor:
        mask = torch.from_numpy(is_chosen).to(self._device, non_blocking=True)
        return torch.where(mask[:, None, None, None], chosen, others)

    def _through_pillow(self, ids: NDArray[np.int64]) -> list[Tensor]:
        decoded = self._reader.pool.map(self._reader.single.pixels, ids.tolist())
        return [torch.tensor(pixels).permute(2, 0, 1) for pixels in decoded]

    def decode(self, samples: Samples, sources: Sources) -> tuple[list[Tensor], NDArray[np.float64]]:
        """The images on the device, and the boxes in them."""
        try:
            images = decode_jpegs(sources.jpegs, self._device) if sources.jpegs else []
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # one odd file fails the whole batch. Pillow reads it, or names it.
            whole = [image.to(self._device) for image in self._through_pillow(samples.ids)]
            return whole, stored_crops(self._index, *samples).boxes
        for place, pixels in sources.others.items():
            images.insert(place, pixels.to(self._device))
        return images, sources.boxes

    def _resize_one(self, image: Tensor, box: list[float]) -> Tensor:
        left, top, width, height = box
        crop = self._output.crop
        sides = image.shape[1:]
        if max(width, height) > _MAX_REDUCTION * crop or max(sides) > _MAX_ASPECT * min(sides):
            return self._resized_on_host(image, box)
        if self._training:
            return self._cropped_then_scaled(image, box)
        # A validation box's edges are whole pixels after the image is resized, except in the mode "unscaled".
        placed = np.array([(left, sides[1]), (top, sides[0])]) * crop / [[width], [height]]
        if not np.allclose(placed, placed.round(), rtol=0, atol=1e-3):
            return self._cropped_then_scaled(image, box)
        (x, columns), (y, rows) = placed.round().astype(int).tolist()
        resized = self._scaled(image, rows, columns)
        # Negative padding crops. The crop mode "border" needs both.
        return pad(resized, (-x, x + crop - columns, -y, y + crop - rows))

    def _cropped_then_scaled(self, image: Tensor, box: list[float]) -> Tensor:
        left, top, width, height = box
        region = image[:, int(top) : int(top + height), int(left) : int(left + width)]
        return self._scaled(region, self._output.crop, self._output.crop)

    def _resized_on_host(self, image: Tensor, box: list[float]) -> Tensor:
        from dali_imagenet.pipelines.torch_backend.resample import resample  # slow to import

        crop, interpolation = self._output.crop, INTERPOLATIONS.index(self._output.interpolation)
        rows = image.permute(1, 2, 0).contiguous().flatten(1).cpu().numpy()
        resized, ones = np.empty((crop, 3 * crop), np.float32), np.ones(3, np.float32)
        resample(rows, tuple(box), self._training, False, interpolation, ones, 0 * ones, resized)
        return upload(resized, self._device).view(1, crop, crop, 3).permute(0, 3, 1, 2)

    def _scaled(self, image: Tensor, height: int, width: int) -> Tensor:
        mode = TORCH_FILTERS[self._output.interpolation]
        return interpolate(image[None].float(), (height, width), mode=mode, antialias=mode != "nearest-exact")
