"""Running the job: training or evaluation, on one rank or as one of many."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack

from dali_imagenet.assembly.start import Start, begin
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import layers_of
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.task import Task
from dali_imagenet.evaluation.validation_set import evaluate, open_validation
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import init_distributed
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.launch.streams import lossy_output
from dali_imagenet.openset.job import evaluate_open_set
from dali_imagenet.sequences.job import run_sequence_job
from dali_imagenet.training.images import train
from dali_imagenet.training.profile import profile_job
from dali_imagenet.training.setup import set_up
from dali_imagenet.training.summary import describe
from dali_imagenet.utils.errors import UserError

_RESULT_LINES = {
    "top1": "##Top-1 {:.6f}",
    "top5": "##Top-5 {:.6f}",
    "map": "##mAP {:.6f}",
    "micro_f1": "##Micro-F1 {:.6f}",
    "macro_f1": "##Macro-F1 {:.6f}",
    "perplexity": "##Perplexity {:.6f}",
    "wer": "##WER {:.6f}",
    **dict.fromkeys(("images_per_s", "samples_per_s"), "##Perf {:.2f}"),
}


def run(config: Config, hooks: Sequence[Hook] = (), *, task: Task | None = None) -> dict[str, float]:
    """Do what `dali-imagenet train` does, in this process. Under a launcher, call it on every rank.

    A signal or the time limit saves a checkpoint, and then raises KeyboardInterrupt or SystemExit.

    Args:
        config: The settings. Those that it was given count as flags, and so override the settings of a
            resumed checkpoint.
        hooks: Custom hooks. They run after those of `config.hooks`.
        task: Your own objective, in the place of `config.task`. Its `step(model, batch)` gets
            `(images, labels, ids)`, and returns a `StepResult`.

    Returns:
        The last validation's `top1` and `top5`, in percent, and `images_per_s`. For images with tags,
        `map`, `micro_f1` and `macro_f1` take the place of the first two. For text and speech, it returns
        `perplexity` or `wer`, and `samples_per_s`.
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
    if start.config.evaluate:
        metrics = _evaluate(start, layers, world, cleanup, hooks, task)
        return {name: metrics[name] for name in _RESULT_LINES if name in metrics}
    with world.share_errors():
        job = set_up(start, layers, world, cleanup, hooks, task)
    if world.is_main:
        describe(job, world)
    return profile_job(job, world) if job.config.prof else train(job, world)


def _evaluate(
    start: Start,
    layers: ConfigLayers,
    world: World,
    cleanup: ExitStack,
    hooks: Sequence[Hook],
    task: Task | None,
) -> dict[str, float]:
    with world.share_errors():
        if task is not None or start.config.task:
            raise UserError("A task of your own is for training. An evaluation scores the model's logits.")
        validation = open_validation(start, layers, world, cleanup, hooks)
    return evaluate_open_set(validation) if start.config.openset else evaluate(validation)


_JOBS = {"image": _run_image_job, "text": run_sequence_job, "speech": run_sequence_job}
