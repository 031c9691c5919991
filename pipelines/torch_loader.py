"""Executes the sample plan without DALI."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from dali_imagenet.pipelines.bad_files import Casualties
from dali_imagenet.pipelines.device_images import TORCH_FILTERS, DeviceImages
from dali_imagenet.pipelines.output import Output
from dali_imagenet.pipelines.plan import Plan, Samples, TrainPlan, plan_batches
from dali_imagenet.pipelines.reader import ImageReader
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.threads import map_ahead

_BATCHES_AHEAD = 2


class TorchExecutor:
    """Makes batches in the background: on a GPU, on a stream of their own."""

    def __init__(
        self,
        plan: Plan,
        casualties: Casualties,
        output: Output,
        device: torch.device,
        threads: int,
        decode_on_cpu: bool,
        region_decode: bool,
    ) -> None:
        self._plan, self._output, self._device = plan, output, device
        self._casualties = casualties
        self._dtype = torch.float16 if output.half else torch.float32
        # A new thread starts on GPU 0, and would open a second context there.
        enter_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._batch_makers = ThreadPoolExecutor(_BATCHES_AHEAD, "batch", enter_device)
        reader = ImageReader(plan.index)
        self._on_device: DeviceImages | None = None
        if device.type == "cuda":
            self._stream, self._stream_is_free = torch.cuda.Stream(device), threading.Lock()
            if not (decode_on_cpu or plan.index.is_raw) and output.interpolation in TORCH_FILTERS:
                self._on_device = DeviceImages(reader, output, device, threads, isinstance(plan, TrainPlan))
        if self._on_device is None:
            from dali_imagenet.pipelines.host_images import HostImages  # it takes a second to load

            self._on_host = HostImages(reader, output, region_decode, threads)

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        planned = plan_batches(self._plan, epoch, batches)
        make = partial(self._casualties.making, self._make, epoch)
        for images, labels, ids in filter(None, map_ahead(self._batch_makers, make, planned, _BATCHES_AHEAD)):
            if images.is_cuda:  # or their memory would be used again while the step still reads it
                images.record_stream(torch.cuda.current_stream(self._device))
                labels.record_stream(torch.cuda.current_stream(self._device))
            yield images, labels, ids

    def _make(self, samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
        labels = torch.from_numpy(self._plan.index.labels[samples.ids]).long()
        if self._device.type == "cuda":
            images, labels = self._make_on_gpu(samples, labels.pin_memory())
        else:
            images = torch.from_numpy(self._on_host.normalised(samples)).permute(0, 3, 1, 2).to(self._dtype)
        return images, labels, torch.from_numpy(samples.ids)

    def _make_on_gpu(self, samples: Samples, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._on_device is not None:
            sources = self._on_device.read(samples)
        else:  # bytes cross the bus, a quarter of what floats would
            crop = self._output.crop
            pinned = torch.empty((len(labels), crop, crop, 3), dtype=torch.uint8, pin_memory=True)
            self._on_host.fill_with_grey_levels(pinned.numpy(), samples)
        with self._stream_is_free, torch.cuda.stream(self._stream):
            try:
                if self._on_device is not None:
                    levels = self._on_device.grey_levels(samples, sources)
                else:
                    levels = pinned.to(self._device, non_blocking=True).permute(0, 3, 1, 2)
                return self._normalised(levels), labels.to(self._device, non_blocking=True)
            finally:
                self._stream.synchronize()  # only this thread waits, and the next decode finds it idle

    def _normalised(self, levels: Tensor) -> Tensor:
        gain, bias = (
            torch.from_numpy(values).to(self._device, non_blocking=True)[:, None, None]
            for values in self._output.gain_and_bias()
        )
        images = torch.empty_like(levels, dtype=self._dtype, memory_format=torch.channels_last)
        return torch.addcmul(bias, levels, gain, out=images)
