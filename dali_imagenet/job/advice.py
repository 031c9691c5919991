"""One line of advice when an epoch waited for data or for the network."""

from typing import Any

from dali_imagenet.config.options import Config
from dali_imagenet.hooks.base import Hook
from dali_imagenet.job.setup import Job
from dali_imagenet.trainer import Trainer

_WORTH_ADVICE = 0.15


class Advice(Hook):
    """For rank 0."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        data, communication = record["data_share"], record["communication_share"]
        if data >= max(communication, _WORTH_ADVICE) and not self._job.config.synthetic:
            print(f"  Data holds the run back. Try {_for_data(self._job)}.", flush=True)
        elif communication >= _WORTH_ADVICE:
            print(
                f"  Communication holds the run back. Try {_for_communication(self._job.config)}.", flush=True
            )


def _for_data(job: Job) -> str:
    config, remedies = job.config, []
    if job.device.type == "cpu" and job.loaders.backend == "dali":
        remedies.append("--loader torch")
    if job.device.type == "cuda" and config.dali_cpu:
        remedies.append("leaving out --dali-cpu")
    if job.dataset.train and not job.dataset.train.is_pack:
        remedies.append(f"a pack (dali-imagenet data pack SRC DST --size {config.val_size})")
    return ", or ".join(
        [*remedies, "more threads (-j)" if remedies else "more threads (-j), or a local disk"]
    )


def _for_communication(config: Config) -> str:
    overlap = "--merge adaptive, " if config.threshold is None and config.merge != "adaptive" else ""
    return f"{overlap}a larger -b or --nsteps-update, or what `dali-imagenet bench comm` suggests"
