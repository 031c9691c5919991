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
from dali_imagenet.diagnostics.isolation import CheckFailedError, run_isolated
from dali_imagenet.diagnostics.trials import CheckResult
from dali_imagenet.diagnostics.versions import versions
from dali_imagenet.diagnostics.wheels import find_mismatch, installed_names
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.graph_check import check_replay
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.hardware import loader_threads, own_cores, select_device, tune_for_speed
from dali_imagenet.launch.process_group import init_distributed, join_group
from dali_imagenet.launch.spawn import rank_environments
from dali_imagenet.pipelines.checks import KERNEL_CHECK, NVJPEG_CHECK, DecodingMode, best_share, share_trial
from dali_imagenet.pipelines.loaders import train_loader
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.tools.pixel_distances import draw_photographs
from dali_imagenet.tuning.choice import Speedups, fusion_check
from dali_imagenet.utils.device import synchronize
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.installing import driver_cuda, has_dali, has_triton

log = logging.getLogger(__name__)

_ALL_REDUCE_MEGABYTES = 100  # ResNet-50's gradients in fp32
_MEASURE_SECONDS = 2.0


@dataclass
class Doctor:
    """Runs every check and prints its result. `failures` collects the names of the checks that failed."""

    split: Path | None
    arch: str
    crop: int
    batch_size: int | None
    requested_device: str
    failures: list[str] = field(default_factory=list)
    _cure: str | None = field(default=None, init=False)

    def run(self) -> None:
        log.info("Versions")
        for name, version in versions().items():
            _print_row(name, version)
        self._check_wheels()
        device = self._open_device()
        ranks = torch.cuda.device_count() if device.type == "cuda" else 1
        cores = max(1, own_cores() // ranks)
        _print_row("cores", f"{cores} for each of {ranks} rank(s) on {device.type}")

        log.info("Decoding")
        triton = False
        if device.type == "cuda" and has_triton():
            triton = self._report("Triton kernels", KERNEL_CHECK.run(str(device)))
        modes = [mode for mode in _decoding_modes(device, triton) if self._decodes_correctly(mode, device)]
        on_gpu = self._modes_on_gpu(modes, device)
        if any(mode.backend == "dali" for mode in on_gpu):
            _time_hardware_share(device, loader_threads(cores, True))

        log.info("Communication")
        world_size = ranks if device.type == "cuda" else 2
        name, template = f"all-reduce, {world_size} rank(s)", f"{_ALL_REDUCE_MEGABYTES} MB in {{:.3f}} s"
        self._measure(name, template, all_reduce_seconds, device.type, ranks=world_size)

        batch_size = self.batch_size or (128 if device.type == "cuda" else 16)
        images = self.split or "synthetic JPEGs"
        log.info("Speed of one rank, at batch %d and %d px, on %s", batch_size, self.crop, images)
        workload = (str(device), batch_size, self.crop)
        split = str(self.split) if self.split else None
        loaders = {}
        for mode in modes:
            if mode.region:  # a short check cannot rule out the crashes reported for GPU region decoding
                continue
            threads = loader_threads(cores, mode in on_gpu)
            arguments = (split, mode.backend, mode.on_gpu, *workload, threads, triton)
            throughput = self._measure(mode.flags(device), "{:.0f} img/s", loader_throughput, *arguments)
            if throughput:
                loaders[mode] = throughput
        model = self._measure(f"model {self.arch}", "{:.1f} img/s", model_throughput, self.arch, *workload)
        if device.type == "cuda":
            self._check_model("CUDA graphs", check_cuda_graphs, *workload)
        if device.type == "cuda" and has_triton():
            self._check_model("fused blocks", check_fused_blocks, *workload)
        self._conclude(loaders, model, device, ranks)

    def _check_wheels(self) -> None:
        driver = None if self.requested_device == "cpu" else driver_cuda()
        name = "driver, torch and DALI"
        mismatch = find_mismatch(driver, torch.version.cuda, installed_names())
        if mismatch is None:
            _print_row(name, f"ok, the driver runs CUDA {driver}" if driver else "ok for a CPU")
        elif mismatch.is_fatal:
            self._fail(name, mismatch.problem)
            _print_row("to fix it", mismatch.cure)
            self._cure = mismatch.cure
        else:
            _print_row(name, mismatch.problem)
            _print_row("to match them", mismatch.cure)

    def _open_device(self) -> torch.device:
        try:
            if self.requested_device == "cpu" or not torch.cuda.is_available():
                return select_device(self.requested_device, World())
            # A GPU that this process had opened might refuse the checks' processes.
            return torch.device(run_isolated(first_device, self.requested_device))
        except (UserError, CheckFailedError) as error:
            self._fail("GPU", str(error))
            return torch.device("cpu")

    def _decodes_correctly(self, mode: DecodingMode, device: torch.device) -> bool:
        result = mode.check.run(str(device))
        if mode.region and not result.passed:
            _print_row(mode.flags(device), f"do not use it: {result.detail}")
            return False
        return self._report(mode.flags(device), result)

    def _modes_on_gpu(self, modes: list[DecodingMode], device: torch.device) -> list[DecodingMode]:
        """Those that really decode there. It also checks a pack's cut JPEGs in each."""
        on_gpu = [mode for mode in modes if mode.on_gpu and not mode.region]
        for mode in on_gpu:
            self._report(f"{mode.flags(device)}, cut JPEGs", mode.cut_check.run(str(device)))
        if any(mode.backend == "dali" for mode in on_gpu):
            passed, detail = NVJPEG_CHECK.run(str(device))
            _print_row(
                "DALI's mixed decoder", f"ok, {detail}" if passed else f"falls back to the CPU: {detail}"
            )
            return [mode for mode in on_gpu if passed or mode.backend != "dali"]
        return on_gpu

    def _check_model(self, name: str, check: Callable[..., CheckResult], *workload: Any) -> None:
        try:
            result = CheckResult(*run_isolated(check, self.arch, *workload))
        except CheckFailedError as failure:
            result = CheckResult(False, str(failure))
        self._report(name, result)

    def _report(self, name: str, result: CheckResult) -> bool:
        if result.passed:
            _print_row(name, f"ok, {result.detail}")
        else:
            self._fail(name, result.detail)
        return result.passed

    def _measure(
        self, name: str, template: str, check: Callable[..., float], *arguments: Any, ranks: int = 1
    ) -> float:
        """Run `check` in a subprocess, and print and return its result. Returns 0 if the check fails."""
        try:
            result = run_isolated(check, *arguments, environments=rank_environments(ranks))
        except CheckFailedError as failure:
            self._fail(name, str(failure))
            return 0.0
        _print_row(name, template.format(result))
        return result

    def _fail(self, name: str, detail: str) -> None:
        self.failures.append(name)
        _print_row(name, f"FAILED: {detail}")

    def _conclude(
        self, throughputs: dict[DecodingMode, float], model: float, device: torch.device, ranks: int
    ) -> None:
        if self.failures:
            log.info("\nFailed: %s.", "; ".join(self.failures))
        if self._cure:
            log.info("Fix the installation first: %s", self._cure)
        if not throughputs:
            log.info("No loader works here, so there are no flags to suggest.")
            return
        best = max(throughputs, key=throughputs.__getitem__)
        if model and throughputs[best] >= 1.2 * model:
            log.info("\nThe loader is %.1f times as fast as the model.", throughputs[best] / model)
        elif model:
            log.info("\nThe loader will hold the model back. Give it more cores, or a pack (`data pack`).")
        flags = [f"-a {shlex.quote(self.arch)}", best.flags(device), "--precision auto"]
        if ranks > 1:
            flags.append(f"--nproc {ranks}")
        if device.type == "cpu":
            flags.append("--device cpu")
        log.info("Flags to use: %s", " ".join(flags))


def _decoding_modes(device: torch.device, triton: bool) -> list[DecodingMode]:
    backends = ("dali", "torch") if has_dali() else ("torch",)
    on_gpu_choices = (True, False) if device.type == "cuda" else (False,)
    modes = [
        DecodingMode(backend, on_gpu, triton=triton and on_gpu and backend == "torch")
        for backend in backends
        for on_gpu in on_gpu_choices
    ]
    if has_dali() and device.type == "cuda":
        modes.append(DecodingMode("dali", region=True))
    return modes


def _time_hardware_share(device: torch.device, threads: int) -> None:
    speeds, error = share_trial(threads).run(str(device))
    if speeds:
        listed = ", ".join(f"{speed:.0f} img/s at {share:.0%}" for share, speed in speeds)
        _print_row("JPEG engines", f"DALI gives them {best_share(speeds):.0%} of the images ({listed})")
    else:
        _print_row("JPEG engines", f"not timed: {error}" if error else "this GPU has none")


def _print_row(name: str, detail: str) -> None:
    log.info("  %-34s %s", name, detail)


def first_device(requested: str) -> str:
    return str(select_device(requested, World()))


def all_reduce_seconds(device_type: str) -> float:
    with init_distributed(read_placement(), may_use_gpu=device_type == "cuda") as world:
        device = select_device(device_type, world)
        if world.size == 1:  # one GPU: this still shows that NCCL starts
            join_group(read_placement(), "nccl")
        seconds = []
        for _ in range(4):
            values = torch.full((_ALL_REDUCE_MEGABYTES * 250_000,), world.rank + 1.0, device=device)
            synchronize(device)
            world.barrier()
            start = time.perf_counter()
            dist.all_reduce(values)
            synchronize(device)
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
    """Images per second, from `split` or else from synthetic JPEGs."""
    with tempfile.TemporaryDirectory() as temp_dir:
        index = open_index(split) if split else draw_photographs(Path(temp_dir))
        # Repeat images, so that one epoch lasts longer than the measurement.
        index = index.spread_sample(max(len(index), 10_000, 200 * batch_size))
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
        for _ in range(4):  # skip the prefetched batches
            next(batches)
        throughput = _images_per_second(batches.__next__, torch.device(device))
        batches.close()
        return throughput


def model_throughput(arch: str, device: str, batch_size: int, crop: int) -> float:
    steps = 1 if device == "cpu" else 5
    workload = Workload(arch, torch.device(device), "auto", batch_size, crop, steps).resolved()
    tune_for_speed(workload.device)
    step = by_epoch(our_trainer(workload, workload.speedups()))
    step()
    return _images_per_second(step, workload.device)


def check_cuda_graphs(arch: str, device: str, batch_size: int, crop: int) -> CheckResult:
    workload = Workload(arch, torch.device(device), "auto", batch_size, crop, steps=1)
    tune_for_speed(workload.device)
    return check_replay(our_trainer(workload.resolved(), Speedups()), [batch_size], crop, CLASSES)


def check_fused_blocks(arch: str, device: str, batch_size: int, crop: int) -> CheckResult:
    workload = Workload(arch, torch.device(device), "auto", batch_size, crop, steps=1).resolved()
    if not workload.can_fuse():
        return CheckResult(True, "there is nothing to fuse")
    return fusion_check(workload.spec()).run(device)


def _images_per_second(work: Callable[[], int], device: torch.device) -> float:
    images, start = 0, time.perf_counter()
    while time.perf_counter() - start < _MEASURE_SECONDS:
        images += work()
    synchronize(device)
    return images / (time.perf_counter() - start)
