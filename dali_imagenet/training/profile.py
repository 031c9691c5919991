"""--prof: a few steps under torch's profiler."""

import logging

from dali_imagenet.assembly.tracing import PROFILED_STEPS, tracing
from dali_imagenet.distributed.world import World
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.training.images import ImageTraining, make_trainer
from dali_imagenet.training.setup import Job

log = logging.getLogger(__name__)

_STEPS_TO_COMPILE = 4  # CUDA graphs are warmed up, then recorded, then replayed


def profile_job(job: Job, world: World) -> dict[str, float]:
    config, training = job.config, ImageTraining(job, world)
    start = {**training.starting_state(), "progress": None}
    trainer = make_trainer(job, cuda_graph=bool(config.cuda_graph))
    training.resume(trainer, start)
    if config.compile != "off" or config.fuse == "on" or config.cuda_graph:
        trainer.train_epoch(_STEPS_TO_COMPILE)  # compile first, so that it does not fill the trace
    first_traced = trainer.step + config.prof_start
    while trainer.step < first_traced:
        trainer.train_epoch(first_traced - trainer.step)
    trainer.hooks = training.measures({})
    if world.is_main:
        trainer.hooks.append(Progress(None, job.config.print_freq))
    with tracing(job.folder, job.device, world):
        trained = trainer.train_epoch(PROFILED_STEPS)
        val = trainer.validate(PROFILED_STEPS)
    return training.results(val, trained["images_per_s"])
