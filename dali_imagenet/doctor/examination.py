"""The doctor's checks in order, and the flags that follow from them."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dali_imagenet.diagnostics.isolation import Verdict
from dali_imagenet.distributed.world import World
from dali_imagenet.doctor.decoding import KERNEL_CHECK, DecodingMode, check_decoder
from dali_imagenet.doctor.isolation import CheckFailedError, run_isolated
from dali_imagenet.doctor.rates import (
    ALL_REDUCE_MEGABYTES,
    all_reduce_seconds,
    loader_rate,
    model_rate,
    replay_verdict,
)
from dali_imagenet.doctor.versions import versions
from dali_imagenet.launch.cores import loader_threads, own_cores
from dali_imagenet.launch.devices import claim_device
from dali_imagenet.pipelines.kernels import has_triton
from dali_imagenet.pipelines.loaders import has_dali
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Examination:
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
                loader_rate,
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
        model = self._measure(f"model {self.arch}", "{:.1f} img/s", model_rate, self.arch, *setting)
        if device.type == "cuda":
            self._check_replay(*setting)
        self._conclude({mode: rate for mode, rate in rates.items() if rate}, model, device, ranks)

    def _open_device(self) -> torch.device:
        try:
            return claim_device(self.requested_device, World())
        except UserError as error:
            self._fail("GPU", str(error))
            return torch.device("cpu")

    def _decodes_soundly(self, mode: DecodingMode, device: torch.device) -> bool:
        verdict = check_decoder(mode, device)
        if mode.region and not verdict.is_sound:
            _say(mode.flags(device), f"do not use it: {verdict.finding}")
            return False
        return self._report(mode.flags(device), verdict)

    def _check_replay(self, *setting: Any) -> None:
        try:
            verdict = Verdict(*run_isolated(replay_verdict, self.arch, *setting))
        except CheckFailedError as failure:
            verdict = Verdict(False, str(failure))
        self._report("CUDA graphs", verdict)

    def _report(self, name: str, verdict: Verdict) -> bool:
        if verdict.is_sound:
            _say(name, f"ok, {verdict.finding}")
        else:
            self._fail(name, verdict.finding)
        return verdict.is_sound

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

    def _fail(self, name: str, finding: str) -> None:
        self.failures.append(name)
        _say(name, f"FAILED: {finding}")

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


def _say(name: str, finding: str) -> None:
    log.info("  %-34s %s", name, finding)
