"""Whether the input or the step limits training on real photographs, with each loader that is installed.

python benchmarks/gpu_photographs.py DIR/train [ARCH [BATCH [CROP [STEPS [ROUNDS]]]]]

It times the step alone (`--synthetic`), nvJPEG alone, each loader alone, and training with each loader.
A small folder is read again and again, so its files are in the page cache.
"""

import sys
from functools import partial
from itertools import count
from statistics import median

import torch

from dali_imagenet.bench.step import Workload, by_epoch, our_trainer
from dali_imagenet.bench.timer import Candidate, ratios, spread, time_interleaved
from dali_imagenet.cli.output import format_ratio, format_throughput
from dali_imagenet.launch.hardware import loader_threads, own_cores, tune_for_speed
from dali_imagenet.pipelines import train_loader
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import Loader
from dali_imagenet.pipelines.sampler import TrainPlan, TrainShard
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.torch_backend.cuda import DeviceImages
from dali_imagenet.run_dir.tables import table
from dali_imagenet.utils.installing import has_dali

GPU, SYNTHETIC = torch.device("cuda", 0), "--synthetic"


def nvjpeg_alone(index: DatasetIndex, workload: Workload, threads: int) -> Candidate:
    """Decodes one batch that has been read already, as the torch loader does, once for each step."""
    samples = TrainPlan(index).samples(0, next(TrainShard(len(index), workload.batch_size).batches()))
    images = DeviceImages(index, OutputSpec(workload.crop), GPU, threads, training=True)
    sources = images.read(samples)

    def decode() -> int:
        for _ in range(workload.steps):
            images.decode(samples, sources)
            torch.cuda.synchronize()
        return workload.steps * workload.batch_size

    return decode


def load_epoch(loader: Loader, epochs: count) -> int:
    return sum(len(ids) for _, _, ids in loader.epoch(next(epochs)))


def verdict(flag: str, loading: float, step: float) -> str:
    limit = "the input" if loading < step else "the step"
    return f"With {flag}, {limit} is the limit: the loader alone has {loading / step:.2f}x the step's speed."


def main(
    split: str,
    arch: str = "resnet50",
    batch: str = "256",
    crop: str = "224",
    steps: str = "100",
    rounds: str = "3",
) -> None:
    tune_for_speed(GPU)
    workload = Workload(arch, GPU, "fp16", int(batch), int(crop), int(steps))
    index = open_index(split).spread_sample(workload.steps * workload.batch_size)
    speedups, threads = workload.speedups(), loader_threads(own_cores(), True)
    candidates = {SYNTHETIC: by_epoch(our_trainer(workload, speedups))}
    candidates["nvJPEG alone"] = nvjpeg_alone(index, workload, threads)
    flags = {backend: f"--loader {backend}" for backend in (("dali", "torch") if has_dali() else ("torch",))}
    for backend, flag in flags.items():
        options = {"threads": threads, "device": GPU, "backend": backend, "dtype": torch.float16}
        loader = train_loader(index, workload.batch_size, workload.crop, **options)
        candidates[f"{flag}, alone"] = partial(load_epoch, loader, count())
        candidates[f"{flag}, training"] = by_epoch(our_trainer(workload, speedups, loader=loader))
    measured = time_interleaved(candidates, int(rounds))
    speeds = {name: [result.per_second for result in results] for name, results in measured.items()}
    rows = [["input", "images per second", f"over {SYNTHETIC}"]]
    for name, own in speeds.items():
        rows.append([name, format_throughput(spread(own)), format_ratio(ratios(own, speeds[SYNTHETIC]))])
    print(f"{torch.cuda.get_device_name(GPU)}, {arch} at {crop} px, batch {batch}")
    print(f"fp16, --fuse {speedups.fuse}, -j {threads}")
    print(table(rows))
    for flag in flags.values():
        print(verdict(flag, median(speeds[f"{flag}, alone"]), median(speeds[SYNTHETIC])))


if __name__ == "__main__":
    main(*sys.argv[1:])
