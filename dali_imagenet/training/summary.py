"""What a job prints about itself: its settings at the start, and advice on speed after each epoch."""

import logging
from typing import Any

import numpy as np

from dali_imagenet.assembly.loaders import describe_ranks
from dali_imagenet.config.options import Config
from dali_imagenet.config.recipe_files import recipe_settings
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.models.size import describe_size
from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.optim.registry import peak_lr
from dali_imagenet.pipelines.loaders import StepLoader
from dali_imagenet.pipelines.sampler import TrainShard
from dali_imagenet.training.setup import BaseJob, Job
from dali_imagenet.training.tags import describe_tags
from dali_imagenet.utils.errors import first_few

log = logging.getLogger(__name__)

_MIN_SHARE_FOR_ADVICE = 0.15  # of an epoch's time
_MIN_WAIT_FOR_PACK = 300  # seconds in the rest of the run. Packing reads all images, as an epoch does.
_MIN_REDUCTION = 1.25  # of the images' shorter side, for a resized pack to be clearly faster


def describe(job: Job, world: World) -> None:
    config, dataset = job.config, job.dataset
    log.info(
        "Data: %s, %d training and %d validation images, %d classes (%s).",
        "synthetic" if config.synthetic else config.data,
        len(dataset.train),
        len(dataset.val),
        len(dataset.classes),
        first_few(dataset.classes, 5),
    )
    if dataset.train.is_multi_label:
        describe_tags(config, dataset)
    if config.recipe:
        log.info("Recipe: %s.", config.recipe)
    log.info("Model: %s in %s, at %s.", config.arch, config.precision, _describe_sizes(config))
    log.info("Size: %s.", describe_size(job.size, config.val_crop_size or config.crop_size or 0))
    if not config.synthetic:
        _describe_curriculum(Curriculum.of(config))
    if config.compile != "off":
        log.info("The first step compiles the model, which can take minutes.")
    describe_ranks(world, job.device, job.loaders.backend, job.loaders.threads)
    describe_start(job, job.loaders.train, world)


def describe_start(job: BaseJob, train: StepLoader | None, world: World) -> None:
    """The batch, the checkpoint and the folder, of any kind of job."""
    config = job.config
    if train:
        _describe_batch(config, train.shard)
    if train and world.size == 1 and config.compressor_in_use in ("topk", "powersgd"):
        log.warning(
            "On one rank, %s changes the gradients as it would on several, and saves no time.",
            config.compressor_in_use,
        )
    if job.resumed:
        saved, finished = job.resumed.content, job.resumed.finished_epochs
        if job.resumed.is_resumable and saved["progress"]:
            log.info(
                "Loaded %s, saved in epoch %d after step %d.",
                job.resumed.origin,
                saved["epoch"] + 1,
                saved["step"],
            )
        else:
            log.info(
                "Loaded %s, saved after epoch %s.", job.resumed.origin, "?" if finished is None else finished
            )
    if not config.prof:
        log.info("Results: %s", job.folder)


def _describe_batch(config: Config, shard: TrainShard) -> None:
    wanted, split = config.global_batch_size, ""
    if wanted:
        least, remainder = divmod(shard.global_batch, shard.world_size)
        per_rank = f"{least} or {least + 1}" if remainder else f"{least}"
        parts = len(shard.step_batch_sizes())
        noun = "batches" if parts > 1 else "batch"
        split = f" ({per_rank} on each rank, in {parts} {noun})"
    lr = peak_lr(config, shard.global_batch)
    kind = "a peak" if config.warmup_epochs or config.schedule == "one-cycle" else "an initial"
    scaled = f", scaled from {config.lr:g} for a batch of {config.lr_batch_size}" if lr != config.lr else ""
    log.info("Global batch: %d%s, at %s learning rate of %g%s.", shard.global_batch, split, kind, lr, scaled)
    recipe = recipe_settings(config.recipe)
    recipe_batch = recipe.get("global_batch_size", shard.global_batch)
    if recipe_batch != shard.global_batch and lr == recipe["lr"]:
        log.warning("The recipe's learning rate is meant for a global batch of %d.", recipe_batch)
    if config.warmup_epochs >= config.epochs:
        log.warning("The run ends within its %g epochs of warm-up.", config.warmup_epochs)
    if wanted and wanted < shard.world_size:
        log.warning(
            "A global batch of %d is too small for %d ranks, since each needs an image. Using %d instead.",
            wanted,
            shard.world_size,
            shard.global_batch,
        )


def _describe_sizes(config: Config) -> str:
    smallest = min(Curriculum.of(config).sizes)
    first = f"{smallest} to " if smallest != config.crop_size else ""
    validated = f", validated at {config.val_crop_size} px" if config.val_crop_size else ""
    return f"{first}{config.crop_size} px{validated}"


def _describe_curriculum(curriculum: Curriculum) -> None:
    if len(curriculum.sizes) > 1:
        log.info(
            "Epochs: %s, which is the compute of %.1f at %d px.",
            ", ".join(f"{len(stage.epochs)} at {stage.size} px" for stage in curriculum.stages),
            curriculum.compute(curriculum.epochs),
            curriculum.crop_size,
        )


class Advice(Hook):
    """After each epoch, says how to remove the largest bottleneck. Runs on rank 0 only."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        job, config = self._job, self._job.config
        advice = {
            "data_share": f"Data loading is the bottleneck. Try {_data_advice(job, record)}.",
            "communication_share": f"Communication is the bottleneck. Try {_communication_advice(config)}.",
            "host_share": f"The GPU waits for the host. Try {_host_advice(trainer, job)}.",
        }
        if config.synthetic:
            del advice["data_share"]
        largest = max(advice, key=lambda name: record.get(name, 0))
        if record.get(largest, 0) >= _MIN_SHARE_FOR_ADVICE:
            print(f"  {advice[largest]}", flush=True)


def _data_advice(job: Job, record: dict[str, Any]) -> str:
    config, advice = job.config, []
    if job.device.type == "cpu" and job.loaders.backend == "dali":
        advice.append("--loader torch")
    if job.device.type == "cuda" and config.dali_cpu:
        advice.append("leaving out --dali-cpu")
    if config.transform:
        advice.append("leaving out --transform")
    epochs_left = config.epochs - record["epoch"]
    waiting = epochs_left * record.get("data_share", 0) * record["train_samples"] / record["images_per_s"]
    pays = epochs_left > 1 and waiting > _MIN_WAIT_FOR_PACK
    train, size = job.dataset.train if pays else None, config.val_size
    if train and not train.is_pack:
        advice.append("a pack (dali-imagenet data pack SRC DST)")
    if train and size and np.median(train.sizes.min(axis=1)) > _MIN_REDUCTION * size:
        advice.append(f"a resized pack, which is lossy (data pack --size {size})")
    advice.append("more threads (-j)" if advice else "more threads (-j), or a local disk")
    return ", or ".join(advice)


def _host_advice(trainer: Trainer, job: Job) -> str:
    if trainer.is_replaying:
        return "a larger -b, or a larger -p, since a progress line makes the host wait"
    graphs_failed = job.config.cuda_graph or (job.config.cuda_graph is None and not job.has_custom_code)
    return "a larger -b, or --compile" if graphs_failed else "--cuda-graph, or a larger -b"


def _communication_advice(config: Config) -> str:
    overlap = "--merge adaptive, " if config.threshold is None and config.merge != "adaptive" else ""
    return f"{overlap}a larger -b or --nsteps-update, or what `dali-imagenet bench comm` suggests"
