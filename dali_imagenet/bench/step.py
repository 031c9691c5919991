"""Our training step beside hand-written loops, on one fixed batch."""

import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dali_imagenet.bench.plain_loops import SGD_SETTINGS, Step, channels_last, older_script
from dali_imagenet.bench.timing import Contender, ratios, spread, take_turns
from dali_imagenet.job.model import check_input
from dali_imagenet.launch.tuning import tune_for_speed
from dali_imagenet.models.registry import create_model, find_architecture
from dali_imagenet.pipelines.loaders import TrainLoader
from dali_imagenet.pipelines.sharding import TrainShard
from dali_imagenet.pipelines.synthetic import FixedBatch, synthetic_index
from dali_imagenet.precision.modes import choose_precision
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.schedules import step_schedule

_CLASSES = 1000
_ARITHMETIC = {"fp32": torch.float32, "bf16": torch.bfloat16, "amp": torch.float16, "fp16": torch.float16}


class Workload(NamedTuple):
    arch: str
    device: torch.device
    precision: str
    batch_size: int
    crop: int
    steps: int  # in a round

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model = create_model(self.arch, _CLASSES, image_size=self.crop)
        check_input(model, find_architecture(self.arch), self.crop, self.batch_size, training=True)
        return model.to(self.device)

    def batch(self) -> FixedBatch:
        dtype = choose_precision(self.precision, self.device).input_dtype
        return FixedBatch(self.batch_size, self.crop, _CLASSES, self.device, dtype)


def compare_steps(workload: Workload, compile_modes: Sequence[str], rounds: int) -> dict[str, Any]:
    tune_for_speed(workload.device)
    on_gpu, precision = (
        workload.device.type == "cuda",
        choose_precision(workload.precision, workload.device).name,
    )
    try:
        peers = {name: _repeating(step, workload) for name, step in _peers(workload, precision).items()}
        ours = {"ours": our_step(workload)}
        ours |= {f"ours, --compile {mode}": our_step(workload, mode) for mode in compile_modes}
        measured = take_turns(peers | ours, rounds)
    except torch.OutOfMemoryError:
        raise UserError(
            f"A batch of {workload.batch_size} does not fit in the GPU's memory. Lower -b."
        ) from None
    rates = {name: [rate.per_second for rate in turns] for name, turns in measured.items()}
    in_fp32 = "fp16 is slow on most CPUs, so the NCHW loop runs in fp32. --precision amp changes that."
    return {
        "arch": workload.arch,
        "device": torch.cuda.get_device_name(workload.device) if on_gpu else f"{platform.machine()} CPU",
        "torch_version": torch.__version__,
        "precision": precision,
        "batch_size": workload.batch_size,
        "crop_size": workload.crop,
        "rounds": rounds,
        "steps_per_round": workload.steps,
        "loops": {
            name: {"images_per_s": spread(own), "ratios": {peer: ratios(own, rates[peer]) for peer in peers}}
            for name, own in rates.items()
        },
        "notes": [] if on_gpu or _ARITHMETIC[precision] == torch.float16 else [in_fp32],
    }


def our_step(workload: Workload, compile_mode: str = "off") -> Contender:
    """A round is one epoch of the real Trainer, with its metrics, schedule and stopwatch."""
    model = workload.model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = workload.steps * workload.batch_size
    trainer = Trainer(
        model,
        torch.optim.SGD(model.parameters(), **SGD_SETTINGS, fused=True),  # type: ignore[arg-type]
        TrainLoader(
            synthetic_index(images, _CLASSES), TrainShard(images, workload.batch_size), workload.batch()
        ),
        precision=workload.precision,
        schedule=step_schedule(SGD_SETTINGS["lr"], 30, 0.1),
        compile=compile_mode,
    )
    return lambda: int(trainer.train_epoch()["samples"])  # reading the figures waits for the device


def _peers(workload: Workload, precision: str) -> dict[str, Step]:
    batch, own_dtype = workload.batch(), _ARITHMETIC[precision]
    inputs = (batch.images, batch.labels)
    half = workload.device.type == "cuda" or own_dtype == torch.float16
    dtype = torch.float16 if half else own_dtype
    name = "fp32" if dtype == torch.float32 else "autocast"
    return {
        f"eager NCHW {'fp16' if half else 'fp32'}": older_script(workload.model(), *inputs, half),
        f"eager channels-last {name}": channels_last(workload.model(), *inputs, dtype, fused=False),
        "bare loop": channels_last(workload.model(), *inputs, own_dtype, fused=True),
    }


def _repeating(step: Step, workload: Workload) -> Contender:
    def run() -> int:
        for _ in range(workload.steps):
            step()
        if workload.device.type == "cuda":
            torch.cuda.synchronize(workload.device)
        return workload.steps * workload.batch_size

    return run
