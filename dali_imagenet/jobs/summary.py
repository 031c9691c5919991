"""What a job prints about itself: its settings at the start, and advice on speed after each epoch."""

import logging
from typing import Any

from dali_imagenet.config.options import Config
from dali_imagenet.config.precedence import recipe_settings
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.jobs.setup import Job
from dali_imagenet.optim.registry import peak_lr
from dali_imagenet.pipelines.sampler import TrainShard

log = logging.getLogger(__name__)

_WORTH_ADVICE = 0.15


def describe(job: Job, world: World) -> None:
    config, dataset = job.config, job.dataset
    training = f"{len(dataset.train)} training and " if dataset.train else ""
    log.info(
        "Data: %s, %s%d validation images, %d classes.",
        "synthetic" if config.synthetic else config.data,
        training,
        len(dataset.val),
        len(dataset.classes),
    )
    if config.recipe:
        log.info("Recipe: %s.", config.recipe)
    log.info("Model: %s in %s, at %s.", config.arch, config.precision, _sizes(config))
    if config.compile != "off" and job.loaders.train:
        log.info("The first step compiles the model, which can take minutes.")
    threads = f"{job.loaders.threads} {'DALI' if job.loaders.backend == 'dali' else 'torch loader'} thread(s)"
    log.info(
        "Ranks: %d on %s, each with %s.",
        world.size,
        job.device.type,
        "one fixed batch" if config.synthetic else threads,
    )
    if job.loaders.train:
        _describe_batch(config, job.loaders.train.shard)
    if job.loaders.train and world.size == 1 and config.compressor_in_use in ("topk", "powersgd"):
        log.warning(
            "On one rank, %s changes the gradients as it would on several, and saves no time.",
            config.compressor_in_use,
        )
    if job.resumed:
        saved = job.resumed.content
        if job.resumed.is_ours and saved["progress"]:
            log.info(
                "Loaded %s, saved in epoch %d after step %d.",
                job.resumed.origin,
                saved["epoch"] + 1,
                saved["step"],
            )
        else:
            log.info("Loaded %s, saved after epoch %s.", job.resumed.origin, saved.get("epoch", "?"))
    if not config.prof:
        log.info("Results: %s", job.folder)


def _describe_batch(config: Config, shard: TrainShard) -> None:
    wanted, parts = config.global_batch_size, len(shard.step_batch_sizes())
    least, most = shard.global_batch // shard.world_size, -(-shard.global_batch // shard.world_size)
    share = f"{least}" if least == most else f"{least} or {most}"
    split = f" ({share} on each rank, in {parts} batch{'es' * (parts > 1)})" if wanted else ""
    rate = peak_lr(config, shard.global_batch)
    kind = "a peak" if config.warmup_epochs or config.schedule == "one-cycle" else "an initial"
    scaled = f", scaled from {config.lr:g} for a batch of {config.lr_batch_size}" * (rate != config.lr)
    log.info("Global batch: %d%s, at %s rate of %g%s.", shard.global_batch, split, kind, rate, scaled)
    recipe = recipe_settings(config.recipe)
    if recipe.get("global_batch_size", shard.global_batch) != shard.global_batch and rate == recipe["lr"]:
        log.warning("The recipe's rate is meant for a global batch of %d.", recipe["global_batch_size"])
    if config.warmup_epochs >= config.epochs:
        log.warning("The run ends within its %g epochs of warm-up.", config.warmup_epochs)
    if wanted and wanted < shard.world_size:
        log.warning(
            "A global batch of %d cannot be held on %d ranks, since each needs an image. The nearest is %d.",
            *(wanted, shard.world_size, shard.global_batch),
        )


def _sizes(config: Config) -> str:
    if config.evaluate:
        return f"{config.val_crop_size or config.crop_size} px"
    first = f"{config.start_crop_size} to " if config.start_crop_size else ""
    validated = f", validated at {config.val_crop_size} px" if config.val_crop_size else ""
    return f"{first}{config.crop_size} px{validated}"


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
    was_refused = job.config.cuda_graph or (job.config.cuda_graph is None and not job.has_custom_code)
    return "a larger -b, or --compile" if was_refused else "--cuda-graph, or a larger -b"


def _for_communication(config: Config) -> str:
    overlap = "--merge adaptive, " if config.threshold is None and config.merge != "adaptive" else ""
    return f"{overlap}a larger -b or --nsteps-update, or what `dali-imagenet bench comm` suggests"
