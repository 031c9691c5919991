"""How fast the ranks talk, the loader feeds and the model trains. Each runs in a process of its own."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from dali_imagenet.bench.step import CLASSES, Workload, by_epoch, our_trainer
from dali_imagenet.diagnostics.decoders import draw_photographs
from dali_imagenet.diagnostics.isolation import Verdict
from dali_imagenet.diagnostics.replay import check_replay
from dali_imagenet.launch.devices import claim_device
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import joined
from dali_imagenet.launch.tuning import tune_for_speed
from dali_imagenet.pipelines.loaders import train_loader
from dali_imagenet.pipelines.splits import open_index

ALL_REDUCE_MEGABYTES = 100  # ResNet-50's gradients in fp32
_SECONDS = 2.0


def all_reduce_seconds(device_type: str) -> float:
    with joined(read_placement(), may_use_gpu=device_type == "cuda") as world:
        device = claim_device(device_type, world)
        if world.size == 1:  # one GPU: this still shows that NCCL starts
            dist.init_process_group("nccl")
        seconds = []
        for _ in range(4):
            values = torch.full((ALL_REDUCE_MEGABYTES * 250_000,), world.rank + 1.0, device=device)
            _finish(device)
            world.barrier()
            start = time.perf_counter()
            dist.all_reduce(values)
            _finish(device)
            seconds.append(time.perf_counter() - start)
            if not (values == world.size * (world.size + 1) / 2).all():
                raise ArithmeticError("the sum is wrong")
        return min(seconds)


def loader_rate(
    split: str | None,
    backend: str,
    on_gpu: bool,
    device: str,
    batch_size: int,
    crop: int,
    threads: int,
    triton: bool,
) -> float:
    """Images a second, from `split` or else from drawn JPEGs."""
    with tempfile.TemporaryDirectory() as scratch:
        index = open_index(split) if split else draw_photographs(Path(scratch))
        index = index.spread_sample(max(len(index), 10_000, 200 * batch_size))  # outlasts the measurement
        loader = train_loader(
            index,
            batch_size,
            crop,
            threads=threads,
            device=device,
            backend=backend,
            dali_cpu=not on_gpu,
            triton=triton,
            seed=time.time_ns(),  # other images each time, or the page cache would favour later modes
        )
        batches = (len(images) for epoch in range(10**6) for images, _, _ in loader.epoch(epoch))
        for _ in range(4):  # past what was made in advance
            next(batches)
        rate = _rate(batches.__next__, torch.device(device))
        batches.close()
        return rate


def model_rate(arch: str, device: str, batch_size: int, crop: int) -> float:
    workload = Workload(
        arch, torch.device(device), "auto", batch_size, crop, steps=5 if device != "cpu" else 1
    )
    tune_for_speed(workload.device)
    step = by_epoch(our_trainer(workload.resolved()))
    step()
    return _rate(step, workload.device)


def replay_verdict(arch: str, device: str, batch_size: int, crop: int) -> Verdict:
    workload = Workload(arch, torch.device(device), "auto", batch_size, crop, steps=1)
    tune_for_speed(workload.device)
    return check_replay(our_trainer(workload.resolved()), [batch_size], crop, CLASSES)


def _rate(work: Callable[[], int], device: torch.device) -> float:
    images, start = 0, time.perf_counter()
    while time.perf_counter() - start < _SECONDS:
        images += work()
    _finish(device)
    return images / (time.perf_counter() - start)


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
