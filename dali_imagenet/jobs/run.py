"""Running the job: training or evaluation, on one rank or as one of many."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack

from dali_imagenet.config.options import Config
from dali_imagenet.config.precedence import ConfigLayers
from dali_imagenet.config.resolution import layers_of
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.task import Task
from dali_imagenet.jobs.evaluate import evaluate
from dali_imagenet.jobs.openset import evaluate_open_set
from dali_imagenet.jobs.profile import profile_job
from dali_imagenet.jobs.resume import Start
from dali_imagenet.jobs.sequences import run_sequence_job
from dali_imagenet.jobs.setup import begin, set_up
from dali_imagenet.jobs.summary import describe
from dali_imagenet.jobs.train import train
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import init_distributed
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.launch.streams import lossy_output

_RESULT_LINES = {
    "top1": "##Top-1 {:.6f}",
    "top5": "##Top-5 {:.6f}",
    "perplexity": "##Perplexity {:.6f}",
    "wer": "##WER {:.6f}",
    **dict.fromkeys(("images_per_s", "samples_per_s"), "##Perf {:.2f}"),
}


def run(config: Config, hooks: Sequence[Hook] = (), *, task: Task | None = None) -> dict[str, float]:
    """Do what `dali-imagenet train` does, in this process. Under a launcher, call it on every rank.

    A signal or the time limit saves a checkpoint, and then raises KeyboardInterrupt or SystemExit.

    Args:
        config: The settings. Those that differ from the defaults, or from the recipe's, count as flags, and
            so override the settings of a resumed checkpoint.
        hooks: Custom hooks. They run after those of `config.hooks`.
        task: Your own objective, in the place of `config.task`. Its `step(model, batch)` gets
            `(images, labels, ids)`, and returns a `StepResult`.

    Returns:
        The last validation's `top1` and `top5`, in percent, and `images_per_s`. For text and speech,
        its `perplexity` or `wer`, and `samples_per_s`.
    """
    layers = layers_of(config)
    started, placement = time.time(), read_placement(config.local_rank)
    timeout = config.seconds("timeout")
    with lossy_output(), init_distributed(placement, config.device != "cpu", timeout) as world:
        try:
            return run_job(layers, world, started, hooks, task)
        except Stopped as stop:
            status = stop.status
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(status)


def run_job(
    layers: ConfigLayers, world: World, started: float, hooks: Sequence[Hook] = (), task: Task | None = None
) -> dict[str, float]:
    """The entry point of every rank: the command, `run` and Ray's workers all call it."""
    with ExitStack() as cleanup:
        with world.share_errors():
            start, named_hooks = begin(layers, world, cleanup, started)
        results = _JOBS[start.config.modality](start, layers, world, cleanup, [*named_hooks, *hooks], task)
    if world.is_main:
        lines = (_RESULT_LINES[name].format(value) for name, value in results.items())
        print("\n".join(lines), flush=True)
    return results


def _run_image_job(
    start: Start,
    layers: ConfigLayers,
    world: World,
    cleanup: ExitStack,
    hooks: Sequence[Hook],
    task: Task | None,
) -> dict[str, float]:
    with world.share_errors():
        job = set_up(start, layers, world, cleanup, hooks, task)
    if world.is_main:
        describe(job, world)
    if job.config.prof:
        top1, top5, images_per_s = profile_job(job, world)
    elif job.config.openset:
        top1, top5, images_per_s = evaluate_open_set(job, world)
    elif job.config.evaluate:
        top1, top5, images_per_s = evaluate(job, world)
    else:
        top1, top5, images_per_s = train(job, world)
    return {"top1": top1, "top5": top5, "images_per_s": images_per_s}


_JOBS = {"image": _run_image_job, "text": run_sequence_job, "speech": run_sequence_job}
