"""What every training job does: prepare the run's folder, attach the hooks, resume, and fit."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from dali_imagenet.assembly.monitors import monitor_hooks
from dali_imagenet.checkpoint.ranking import BEST_SINCE, Ranking, is_scored
from dali_imagenet.checkpoint.schema import THRESHOLDS, for_weights
from dali_imagenet.config.yaml_file import write_config
from dali_imagenet.distributed.factory import make_sync
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.best import BestSince, EarlyStopping, KnownMetric
from dali_imagenet.hooks.checkpoints import CheckpointPolicy, Checkpoints
from dali_imagenet.hooks.failures import HookFailures
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.hooks.services import MLflow, WeightsAndBiases
from dali_imagenet.hooks.trackers import Curves, Expendable, TensorBoard
from dali_imagenet.hooks.watchdog import Divergence
from dali_imagenet.launch.signals import OUT_OF_TIME, Stopped, StopRequests
from dali_imagenet.optim.registry import make_optimizer, make_schedule
from dali_imagenet.pipelines.loaders import StepLoader
from dali_imagenet.run_dir import discovery
from dali_imagenet.run_dir.export import write_weights
from dali_imagenet.run_dir.rollback import prepare_folder
from dali_imagenet.run_dir.saver import Saver
from dali_imagenet.training.setup import BaseJob
from dali_imagenet.training.tags import write_final_scores
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import CONFIG, FINAL, FINAL_EMA

log = logging.getLogger(__name__)

_NEW_RUN: dict[str, Any] = {"epoch": 0, "step": 0, "history": [], "progress": None, "earlier": None}


class Training:
    """One rank's part of a run. A subclass supplies the trainer, and what is particular to its data."""

    unit = "img"  # of the throughput

    def __init__(self, job: BaseJob, loader: StepLoader, world: World) -> None:
        self.job, self.loader, self.world = job, loader, world

    def make_trainer(self, will_train: bool, first_epoch: int) -> Trainer:
        raise NotImplementedError

    def describe_data(self, start: Mapping[str, Any]) -> dict[str, Any]:
        """What checkpoints store of the classes and the data.

        It refuses other data than `start` had. If validation has changed, it has `best_since` too.
        """
        raise NotImplementedError

    def write_data_files(self) -> None:
        """Called on the ranks that write, once the run's folder is ready."""

    def measures(self, description: dict[str, Any]) -> list[Hook]:
        """Hooks that add to a validation's figures, and to the `description` that checkpoints store."""
        return []

    def reports(self) -> dict[str, Callable[[], Hook]]:
        """More hooks that only report, on rank 0, by what a warning calls them."""
        return {}

    def last_hooks(self) -> list[Hook]:
        """Hooks that run after the checkpoint is saved."""
        return []

    def saved_state(self) -> dict[str, Any]:
        return self.job.resumed.content if self.job.resumed else _NEW_RUN

    def starting_state(self) -> dict[str, Any]:
        """The state to start from. Call it before `make_trainer`, which may cast the model to fp16."""
        state, epoch = self.saved_state(), self.job.config.start_epoch
        if epoch in (None, state["epoch"]):
            return state
        history = [record for record in state["history"] if record["epoch"] <= epoch]
        return {**state, "epoch": epoch, "history": history, "progress": None}

    def resume(self, trainer: Trainer, start: dict[str, Any]) -> None:
        trainer.epoch = start["epoch"]
        if self.job.resumed:
            trainer.load_state_dict(start)

    def fit(self) -> tuple[dict[str, Any], float]:
        """Train to the last epoch. Return the mean throughput, and before it the validation metrics by name.

        Those are the last epoch's, or after an early stop the best weights'.
        """
        job, config, start = self.job, self.job.config, self.starting_state()
        first_epoch = start["epoch"]
        last_epoch = min(config.epochs, first_epoch + 1) if config.test else config.epochs
        ranking = Ranking.of(vars(config))
        stopping = (
            EarlyStopping(config.early_stopping, ranking, config.freeze_epochs)
            if config.early_stopping
            else None
        )
        with self.world.share_errors():
            description = self._description(start)
            has_new_validation = description.get(BEST_SINCE) == first_epoch
            is_stalled = (
                stopping
                and not (start["progress"] or has_new_validation)
                and stopping.has_stalled(start["history"])
            )
            last_epoch = first_epoch if is_stalled else last_epoch
            description["job"]["last_epoch"] = last_epoch
            _check_epochs(job, start, last_epoch)
            self._prepare_run_dir(start, description, last_epoch)
        is_finished = first_epoch >= last_epoch
        if is_stalled:
            log.info("The run has stopped early already. To continue, give a larger --early-stopping.")
        elif is_finished:
            log.info(
                "The run has finished %d epochs already. To continue, give a larger --epochs.", first_epoch
            )

        trainer, failures = self.make_trainer(not is_finished, first_epoch), HookFailures(job.hooks)
        trainer.defers_error = failures.defers
        try:
            with ExitStack() as cleanup:
                trainer.hooks += self._make_hooks(start["step"], last_epoch, description, stopping, cleanup)
                saving = _checkpoint_hook(job, description, last_epoch, failures, self.world, cleanup)
                trainer.hooks += [saving, *self.last_hooks()]
                if config.best_metric:
                    trainer.hooks.append(KnownMetric(ranking))
                self.resume(trainer, start)
                history = trainer.fit(last_epoch)
            with self.world.share_errors():
                if job.held and (trainer.epoch >= config.epochs or trainer.is_stopped or is_stalled):
                    job.held.write(partial(_write_final_weights, job, trainer, description))
        except (Stopped, UserError):
            failures.raise_first()
            raise
        failures.raise_first()

        best, last = ranking.best(history), ranking.last(history)
        assert best is not None and last is not None
        kind = "EMA weights" if best.is_ema else "weights"
        log.info("The best by %s are the %s of epoch %d.", best.metric, kind, best.record["epoch"])
        shown = best if stopping and stopping.has_stalled(history) else last
        timed = [record for record in history if record["epoch"] > first_epoch] or history
        return shown.figures(), harmonic_mean(record["images_per_s"] for record in timed)

    def _description(self, start: dict[str, Any]) -> dict[str, Any]:
        """What every checkpoint of this job stores besides the trainer's state."""
        config, world, global_batch = self.job.config, self.world, self.loader.global_batch
        settings = config.saved_settings()
        description = {
            **({BEST_SINCE: start[BEST_SINCE]} if BEST_SINCE in start else {}),
            "arch": settings["arch"],
            "settings": settings,
            "global_batch": global_batch,
            **self.describe_data(start),
            "run": start.get("run") or world.from_main(lambda: uuid.uuid4().hex),
            "job": {**self.job.identity.record(), "world_size": world.size},
            "saved_at": start.get("saved_at", 0.0),
            "earlier": start["earlier"],
        }
        if start.get("global_batch") not in (None, global_batch) and not config.global_batch_size:
            log.info(
                "The global batch changes from %d to %d. --global-batch-size %d would keep it the same.",
                start["global_batch"],
                global_batch,
                start["global_batch"],
            )
        return description

    def _prepare_run_dir(self, start: dict[str, Any], description: dict[str, Any], last_epoch: int) -> None:
        job, state = self.job, {**start, **description}
        prepare_folder(job.folder, job.resumed, state, job.config.keep_checkpoints, self.world, job.is_writer)
        if job.is_writer and (start["epoch"] < last_epoch or not (job.folder / CONFIG).exists()):
            write_config(job.folder / CONFIG, job.config)
        if job.is_writer:
            self.write_data_files()

    def _make_hooks(
        self,
        first_step: int,
        last_epoch: int,
        description: dict[str, Any],
        stopping: Hook | None,
        cleanup: ExitStack,
    ) -> list[Hook]:
        """The hooks that run before a checkpoint is saved, in order. `cleanup` closes them."""
        job, config, world = self.job, self.job.config, self.world
        hooks = [*self.measures(description), *cleanup.enter_context(monitor_hooks(config, world, self.unit))]
        if BEST_SINCE in description:
            hooks.append(BestSince(description[BEST_SINCE]))

        def report_with(what: str, make: Callable[[], Hook]) -> None:
            hooks.append(cleanup.enter_context(closing(Expendable(what, make))))

        if world.is_main:
            report_with(
                "The progress report", partial(Progress, last_epoch, config.print_freq, unit=self.unit)
            )
            for what, make in self.reports().items():
                report_with(what, make)
        if world.is_main and job.held and config.tensorboard:
            report_with("TensorBoard", partial(TensorBoard, job.held, config.print_freq, first_step))
        services = (("W&B", WeightsAndBiases, config.wandb), ("MLflow", MLflow, config.mlflow))
        for name, service, is_on in services:
            if world.is_main and job.held and is_on:
                report_with(
                    name,
                    partial(
                        service, job.held, description["run"], description["settings"], config.print_freq
                    ),
                )
        if stopping:
            hooks.append(stopping)
        hooks.append(Divergence(job.folder, config.print_freq))
        hooks.extend(job.hooks)
        if job.held:
            report_with("The plot of the curves", partial(Curves, job.held))
        return hooks


def configured_trainer(
    job: BaseJob, loader: StepLoader, val_loader: Any, head: Sequence[str] = (), **options: Any
) -> Trainer:
    """A trainer with the job's optimizer, schedule, sync and EMA. `options` are more of its arguments."""
    config = job.config
    ema_start = config.warmup_epochs if config.ema_start is None else config.ema_start
    trainer = Trainer(
        job.model,
        make_optimizer(config, job.model, head),
        val_loader=val_loader,
        task=job.task,
        precision=job.precision,
        sync=make_sync(config),
        schedule=make_schedule(config, loader.global_batch, loader.steps_left(0)),
        seed=config.seed,
        gradient_factor=config.nsteps_update if config.sum_batches else 1,
        clip_grad=config.clip_grad,
        val_every=config.val_every,
        ema=ModelEma(config.ema_decay, config.ema_every, ema_start) if config.ema_decay else None,
        **{"train_loader": loader, **options},
    )
    trainer.config = config
    return trainer


def _check_epochs(job: BaseJob, start: dict[str, Any], last_epoch: int) -> None:
    """Refuse a job with no epoch to train, unless it resumes a run that has finished."""
    first_epoch = start["epoch"]
    if first_epoch < last_epoch:
        return
    problem = f"leaves nothing to train. Raise --epochs, which is {last_epoch}."
    if job.config.start_epoch is not None:
        raise UserError(f"--start-epoch {first_epoch} {problem}")
    if not start["history"]:
        raise UserError(f"Epoch {first_epoch} {problem}")
    if start["progress"] and not is_scored(start["history"][-1]):
        raise UserError(
            f"The run cannot end after epoch {first_epoch}, which was not validated, since its weights have "
            f"been trained further. Give --epochs {first_epoch + 1}."
        )


def _write_final_weights(job: BaseJob, trainer: Trainer, description: dict[str, Any], folder: Path) -> None:
    if not (folder / CONFIG).exists():  # the run's first folder was deleted
        write_config(folder / CONFIG, job.config)
    best = discovery.delivered(str(folder), folder, World(), use_ema=None)
    # Another trainer that began the run may have saved the best epoch, under other names for its tensors.
    if best and best.is_resumable:
        weights, content, is_ema = best.weights, best.content, best.is_ema
    else:
        weights, content, is_ema = trainer.precision.weights(), description, False
    write_weights(weights, description | _thresholds(content, is_ema), folder / FINAL, ["pth"])
    if trainer.ema:
        own = _thresholds(description, is_ema=True)
        write_weights(trainer.ema.weights, description | own, folder / FINAL_EMA, ["pth"])
    write_final_scores(
        folder / f"{FINAL}.csv", description["classes"], content, is_ema, trainer.world.is_main
    )


def _thresholds(content: Mapping[str, Any], is_ema: bool) -> dict[str, Any]:
    """For the description of a checkpoint's plain or EMA weights. Empty unless they give tags."""
    key = for_weights(THRESHOLDS, is_ema)
    return {THRESHOLDS: content[key]} if key in content else {}


def _checkpoint_hook(
    job: BaseJob,
    description: dict[str, Any],
    last_epoch: int,
    failures: HookFailures,
    world: World,
    cleanup: ExitStack,
) -> Checkpoints:
    config, requests, saver = job.config, StopRequests(), None
    cleanup.enter_context(requests.listening())
    if job.held:
        parameters = dict(job.model.named_parameters()).keys()
        saver = Saver(job.held, config.keep_checkpoints, parameters)
        cleanup.callback(saver.close)  # finishes a save in progress, however the run ends
    deadline = job.identity.started + (config.seconds("time_limit") or float("inf"))

    def stop_status() -> int:
        return requests.status() or failures.status() or (OUT_OF_TIME if time.time() > deadline else 0)

    # A new run with custom hooks saves after its first step, so that a restart does not repeat on_start.
    at_once = bool(job.hooks) and job.resumed is None
    policy = CheckpointPolicy(
        every=config.checkpoint_every,
        interval=config.seconds("checkpoint_interval"),
        at_once=at_once,
        last_epoch=last_epoch,
        stop_status=stop_status,
    )
    return Checkpoints(saver, description, policy, world)
