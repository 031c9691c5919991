"""`dali-imagenet doctor`: the checks and measurements in order, and the flags that follow from them."""

import logging
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dali_imagenet.bench.step import CLASSES, Workload, by_epoch, our_trainer
from dali_imagenet.diagnostics.decoders import KERNEL_CHECK, DecodingMode, check_decoder, draw_photographs
from dali_imagenet.diagnostics.isolation import CheckFailedError, CheckResult, run_isolated, versions
from dali_imagenet.diagnostics.replay import check_replay
from dali_imagenet.distributed.world import World
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.hardware import loader_threads, own_cores, select_device, tune_for_speed
from dali_imagenet.launch.process_group import init_distributed
from dali_imagenet.pipelines.kernels import has_triton
from dali_imagenet.pipelines.loaders import has_dali, train_loader
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

ALL_REDUCE_MEGABYTES = 100  # ResNet-50's gradients in fp32
_SECONDS = 2.0


@dataclass
class Doctor:
    split: Path | None
    arch: str
    crop: int
    batch_size: int | None
    requested_device: str
    failures: list[str] = field(default_factory=list)

    def run(self) -> None:
        log.info("Versions")
        for name, version in versions().items():
            _say(name, version)
        device = self._open_device()
        ranks = torch.cuda.device_count() if device.type == "cuda" else 1
        cores = max(1, own_cores() // ranks)
        _say("cores", f"{cores} for each of {ranks} rank(s) on {device.type}")

        log.info("Decoding")
        triton = device.type == "cuda" and has_triton()
        triton = triton and self._report("Triton kernels", KERNEL_CHECK.run(str(device)))
        modes = [mode for mode in _modes(device, triton) if self._decodes_soundly(mode, device)]
        log.info("Communication")
        peers = ranks if device.type == "cuda" else 2
        text = f"{ALL_REDUCE_MEGABYTES} MB in {{:.3f}} s"
        self._measure(f"all-reduce, {peers} rank(s)", text, all_reduce_seconds, device.type, ranks=peers)

        batch_size = self.batch_size or (128 if device.type == "cuda" else 16)
        log.info(
            "Speed of one rank, at batch %d and %d px, on %s",
            batch_size,
            self.crop,
            self.split or "drawn JPEGs",
        )
        setting = (str(device), batch_size, self.crop)
        split = str(self.split) if self.split else None
        rates = {
            mode: self._measure(
                mode.flags(device),
                "{:.0f} img/s",
                loader_throughput,
                split,
                mode.backend,
                mode.on_gpu,
                *setting,
                loader_threads(cores, mode.on_gpu),
                triton,
            )
            for mode in modes
            if not mode.region  # a short check cannot rule out the crashes that are reported of it
        }
        model = self._measure(f"model {self.arch}", "{:.1f} img/s", model_throughput, self.arch, *setting)
        if device.type == "cuda":
            self._check_replay(*setting)
        self._conclude({mode: rate for mode, rate in rates.items() if rate}, model, device, ranks)

    def _open_device(self) -> torch.device:
        try:
            return select_device(self.requested_device, World())
        except UserError as error:
            self._fail("GPU", str(error))
            return torch.device("cpu")

    def _decodes_soundly(self, mode: DecodingMode, device: torch.device) -> bool:
        verdict = check_decoder(mode, device)
        if mode.region and not verdict.passed:
            _say(mode.flags(device), f"do not use it: {verdict.detail}")
            return False
        return self._report(mode.flags(device), verdict)

    def _check_replay(self, *setting: Any) -> None:
        try:
            verdict = CheckResult(*run_isolated(check_cuda_graphs, self.arch, *setting))
        except CheckFailedError as failure:
            verdict = CheckResult(False, str(failure))
        self._report("CUDA graphs", verdict)

    def _report(self, name: str, verdict: CheckResult) -> bool:
        if verdict.passed:
            _say(name, f"ok, {verdict.detail}")
        else:
            self._fail(name, verdict.detail)
        return verdict.passed

    def _measure(
        self, name: str, text: str, check: Callable[..., float], *arguments: Any, ranks: int = 1
    ) -> float:
        """0 if it fails."""
        try:
            result = run_isolated(check, *arguments, ranks=ranks)
        except CheckFailedError as failure:
            self._fail(name, str(failure))
            return 0.0
        _say(name, text.format(result))
        return result

    def _fail(self, name: str, detail: str) -> None:
        self.failures.append(name)
        _say(name, f"FAILED: {detail}")

    def _conclude(
        self, rates: dict[DecodingMode, float], model: float, device: torch.device, ranks: int
    ) -> None:
        if self.failures:
            log.info("\nFailed: %s.", "; ".join(self.failures))
        if not rates:
            log.info("No loader works here, so there are no flags to suggest.")
            return
        best = max(rates, key=rates.__getitem__)
        if model and rates[best] >= 1.2 * model:
            log.info("\nThe loader is %.1f times as fast as the model.", rates[best] / model)
        elif model:
            log.info(
                "\nThe loader will hold the model back. Give it more cores, or a pack (`data pack --size`)."
            )
        flags = [
            f"-a {shlex.quote(self.arch)}",
            best.flags(device),
            "--precision auto",
        ]
        flags += [f"--nproc {ranks}"] * (ranks > 1) + [
            "--compile" if device.type == "cuda" else "--device cpu"
        ]
        log.info("Flags to use: %s", " ".join(flags))


def _modes(device: torch.device, triton: bool) -> list[DecodingMode]:
    backends = ("dali", "torch") if has_dali() else ("torch",)
    places = (True, False) if device.type == "cuda" else (False,)
    regions = [DecodingMode("dali", region=True)] if has_dali() and device.type == "cuda" else []
    return [
        DecodingMode(backend, on_gpu, triton=triton and on_gpu and backend == "torch")
        for backend in backends
        for on_gpu in places
    ] + regions


def _say(name: str, detail: str) -> None:
    log.info("  %-34s %s", name, detail)


def all_reduce_seconds(device_type: str) -> float:
    with init_distributed(read_placement(), may_use_gpu=device_type == "cuda") as world:
        device = select_device(device_type, world)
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


def loader_throughput(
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


def model_throughput(arch: str, device: str, batch_size: int, crop: int) -> float:
    workload = Workload(
        arch, torch.device(device), "auto", batch_size, crop, steps=5 if device != "cpu" else 1
    )
    tune_for_speed(workload.device)
    step = by_epoch(our_trainer(workload.resolved()))
    step()
    return _rate(step, workload.device)


def check_cuda_graphs(arch: str, device: str, batch_size: int, crop: int) -> CheckResult:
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
