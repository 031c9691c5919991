"""One line of advice when an epoch waited for data, the network or the host."""

from typing import Any

from dali_imagenet.config.options import Config
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.jobs.setup import Job

_WORTH_ADVICE = 0.15


class Advice(Hook):
    """For rank 0."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        config = self._job.config
        remedies = {
            "data_share": f"Data holds the run back. Try {_for_data(self._job)}.",
            "communication_share": f"Communication holds the run back. Try {_for_communication(config)}.",
            "host_share": f"The GPU waits for the host. Try {_for_host(trainer, self._job)}.",
        }
        if config.synthetic:
            del remedies["data_share"]
        largest = max(remedies, key=lambda name: record.get(name, 0))
        if record.get(largest, 0) >= _WORTH_ADVICE:
            print(f"  {remedies[largest]}", flush=True)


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


def _for_host(trainer: Trainer, job: Job) -> str:
    if trainer.is_replaying:
        return "a larger -b, or a larger -p, since a progress line makes the host wait"
    was_refused = job.config.cuda_graph or (job.config.cuda_graph is None and not job.has_own_code)
    return "a larger -b, or --compile" if was_refused else "--cuda-graph, or a larger -b"


def _for_communication(config: Config) -> str:
    overlap = "--merge adaptive, " if config.threshold is None and config.merge != "adaptive" else ""
    return f"{overlap}a larger -b or --nsteps-update, or what `dali-imagenet bench comm` suggests"
