"""torch's DistributedDataParallel, plain and with its compression hooks."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from dali_imagenet.bench.baselines.loops import SGD_SETTINGS
from dali_imagenet.bench.step import Workload
from dali_imagenet.config.options import OPTIONS
from dali_imagenet.engine.task import logits_of

_ONE_BUCKET_MB = 2**16  # with more than one, its PowerSGD hook hangs on gloo
_STEPS_BEFORE_POWERSGD = 2


def ddp_peers(workload: Workload) -> dict[str, Callable[[int], float]]:
    plain, halved, factored = (_wrapped(workload, cap) for cap in (None, None, _ONE_BUCKET_MB))
    halved.register_comm_hook(None, default_hooks.fp16_compress_hook)
    state = powerSGD_hook.PowerSGDState(None, OPTIONS["powersgd_rank"].default, _STEPS_BEFORE_POWERSGD)
    factored.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    models = {"torch DDP": plain, "torch DDP, fp16 hook": halved, "torch DDP, PowerSGD hook": factored}
    return {name: _stepping(model, workload) for name, model in models.items()}


def _wrapped(workload: Workload, bucket_megabytes: int | None) -> DistributedDataParallel:
    model = workload.model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name needs a newer torch
        options: dict[str, Any] = {
            "broadcast_buffers": False,
            "init_sync": False,
            "gradient_as_bucket_view": True,
        }
        return DistributedDataParallel(model, bucket_cap_mb=bucket_megabytes, **options)


def _stepping(model: DistributedDataParallel, workload: Workload) -> Callable[[int], float]:
    optimizer, batch = torch.optim.SGD(model.parameters(), **SGD_SETTINGS, fused=True), workload.batch()
    device = workload.device
    dtype = torch.bfloat16 if workload.precision == "bf16" else torch.float16

    def steps(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=workload.precision != "fp32"):
                loss = functional.cross_entropy(logits_of(model(batch.images)), batch.labels)
            loss.backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    steps(_STEPS_BEFORE_POWERSGD)  # it also regroups its buckets after the first
    return steps
