"""The torch loader's batched kernels beside torch's operators, and the whole loader, on a GPU.

python benchmarks/gpu_loader.py DIR/train [THREADS...]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

from dali_imagenet.pipelines import Augmentation, train_loader
from dali_imagenet.pipelines.augment.executor import AugmentExecutor
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import TrainPlan
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.torch_backend.cuda import DeviceImages

BATCH, BATCHES, ROUNDS = 256, 20, 9
GPU, OUTPUT = torch.device("cuda", 0), OutputSpec(224, dtype=torch.float16)


def milliseconds(work: Callable[[], object]) -> float:
    """The median time of `work`, including the wait for the GPU."""
    times = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - started))
    return median(times[1:])


def stages(index: DatasetIndex, triton: bool) -> dict[str, float]:
    positions = np.arange(BATCH)
    samples = TrainPlan(index).samples(0, positions)
    images = DeviceImages(index, OUTPUT, GPU, 8, training=True, triton=triton)
    sources = images.read(samples)
    decoded, boxes = images.decode(samples, sources)
    settings = Augmentation(auto_augment="randaugment", random_erase=0.25)
    augmenter = AugmentExecutor(lambda _: None, OUTPUT, settings, 0, triton)  # type: ignore[arg-type,return-value]
    pixels = torch.randint(256, (BATCH, 224, 224, 3), dtype=torch.uint8, device=GPU).permute(0, 3, 1, 2)
    return {
        "read": milliseconds(partial(images.read, samples)),
        "decode": milliseconds(partial(images.decode, samples, sources)),
        "resize": milliseconds(partial(images.resize, decoded, samples._replace(boxes=boxes))),
        "RandAugment with erasing": milliseconds(partial(augmenter.apply, pixels, 0, positions)),
    }


def throughput(index: DatasetIndex, threads: int, triton: bool) -> float:
    loader = train_loader(
        index, BATCH, threads=threads, device=GPU, backend="torch", dtype=OUTPUT.dtype, triton=triton
    )
    throughputs = []
    for epoch in range(3):
        started = time.perf_counter()
        throughputs.append(
            sum(len(ids) for _, _, ids in loader.epoch(epoch)) / (time.perf_counter() - started)
        )
    return median(throughputs)


def main(split: str, *threads: str) -> None:
    index = open_index(split).spread_sample(BATCH * BATCHES)
    print(f"{torch.cuda.get_device_name(GPU)}, batch {BATCH}")
    for name, triton in (("Triton", True), ("--no-triton", False)):
        print(f"{name}:", ", ".join(f"{stage} {ms:.1f} ms" for stage, ms in stages(index, triton).items()))
        for count in map(int, threads or ["8"]):
            print(f"  {count} thread(s): {throughput(index, count, triton):.0f} img/s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
