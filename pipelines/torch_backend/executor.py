"""Executes the sample plan without DALI."""

import threading
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from dali_imagenet.pipelines import kernels
from dali_imagenet.pipelines.bad_files import BadSampleTracker
from dali_imagenet.pipelines.executor import (
    BATCHES_AHEAD,
    OutputSpec,
    loader_pool,
    normalized,
    on_own_stream,
    record_stream,
)
from dali_imagenet.pipelines.sampler import Plan, Positions, Samples, TrainPlan, plan_batches
from dali_imagenet.pipelines.threads import map_ahead
from dali_imagenet.pipelines.torch_backend.cuda import TORCH_FILTERS, DeviceImages
from dali_imagenet.utils.device import CAPTURE_LOCK


class TorchExecutor:
    """Makes batches in background threads, of which on a GPU each has its own stream."""

    def __init__(
        self,
        plan: Plan,
        bad_samples: BadSampleTracker,
        output: OutputSpec,
        device: torch.device,
        threads: int,
        decode_on_cpu: bool,
        region_decode: bool,
        triton: bool = True,
    ) -> None:
        self._plan, self._output, self._device = plan, output, device
        self._bad_samples = bad_samples
        self._batch_makers = loader_pool(BATCHES_AHEAD, "batch", device)
        self._on_device: DeviceImages | None = None
        self._per_thread = threading.local()
        if device.type == "cuda" and not (decode_on_cpu or plan.index.is_raw):
            triton = triton and kernels.can_launch(device)
            if triton or output.interpolation in TORCH_FILTERS:
                self._on_device = DeviceImages(
                    plan.index, output, device, threads, training=isinstance(plan, TrainPlan), triton=triton
                )
        if self._on_device is None:
            from dali_imagenet.pipelines.torch_backend.cpu import HostImages  # slow to import

            self._on_host = HostImages(plan.index, output, region_decode, threads)

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        planned = plan_batches(self._plan, epoch, batches)
        make = partial(self._bad_samples.make_batch, self._make, epoch)
        for images, labels, ids in filter(None, map_ahead(self._batch_makers, make, planned, BATCHES_AHEAD)):
            record_stream(images, labels)
            yield images, labels, ids

    def _make(self, samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
        labels, dtype = torch.from_numpy(self._plan.index.labels[samples.ids]).long(), self._output.dtype
        if self._device.type == "cuda":
            images, labels = self._make_on_gpu(samples, labels.pin_memory())
        elif dtype == torch.uint8:
            images = self._resized_on_host(samples, pinned=False)
        else:
            images = torch.from_numpy(self._on_host.normalized(samples)).permute(0, 3, 1, 2).to(dtype)
        return images, labels, torch.from_numpy(samples.ids)

    def _make_on_gpu(self, samples: Samples, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._on_device is not None:
            sources = self._on_device.read(samples)
        else:  # uint8 pixels are a quarter of the transfer that floats would be
            pixels = self._resized_on_host(samples, pinned=True)
        if not hasattr(self._per_thread, "stream"):
            with CAPTURE_LOCK.shared():
                self._per_thread.stream = torch.cuda.Stream(self._device)
        with on_own_stream(self._per_thread.stream):
            if self._on_device is not None:
                images = self._on_device.batch(samples, sources)
            else:
                images = normalized(pixels.to(self._device, non_blocking=True), self._output)
            return images, labels.to(self._device, non_blocking=True)

    def _resized_on_host(self, samples: Samples, pinned: bool) -> Tensor:
        crop = self._output.crop
        pixels = torch.empty((len(samples.ids), crop, crop, 3), dtype=torch.uint8, pin_memory=pinned)
        self._on_host.fill_uint8(pixels.numpy(), samples)
        return pixels.permute(0, 3, 1, 2)
