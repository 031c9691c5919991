"""The scorer: a trained model on its device. Every evaluation is one or more of its passes over a split."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dali_imagenet.assembly.device import job_precision, prepare_device
from dali_imagenet.assembly.loaders import describe_ranks, loader_options, make_val_loader
from dali_imagenet.assembly.monitors import monitor_hooks
from dali_imagenet.assembly.tracing import PROFILED_STEPS
from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.checkpoint.hub import HUB, LOCAL
from dali_imagenet.config.resolution import resolve
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import ImageClassification, Task
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.evaluation.masks import Restriction
from dali_imagenet.evaluation.metrics import Predictions, check_no_other_order_fits
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import Loader
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.meters import top_classes

log = logging.getLogger(__name__)


def not_finite_advice(precision: str) -> str:
    if precision == "fp32":
        return "The weights may have diverged: take those of an earlier epoch."
    return f"They may have overflowed in {precision}: give --precision fp32."


class _Collector(Hook):
    """Runs on every rank. After validation, rank 0 has the predictions of all ranks."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []
        self.predictions: Predictions | None = None

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        logits = phase.result.output
        # Rank the classes as the accuracy does: fp16 logits can tie, and argmax may break ties differently.
        best, confidence = top_classes(logits, 5), logits.softmax(dim=1).amax(dim=1)
        loss = functional.cross_entropy(logits, labels, reduction="none")
        self._batches.append((ids, labels.clone(), best, confidence, loss))

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        own = [torch.cat(column).cpu().numpy() for column in zip(*self._batches, strict=True)]
        if per_rank := list(filter(None, trainer.world.gather_at(own, wants=trainer.world.is_main))):
            columns = [np.concatenate(column) for column in zip(*per_rank, strict=True)]
            order = np.argsort(columns[0])
            self.predictions = Predictions(*(column[order] for column in columns))


class Scorer:
    """Call its methods on every rank. `folder` gets the list of bad files, and `hooks` are the user's."""

    def __init__(
        self,
        trained: TrainedModel,
        folder: Path,
        world: World,
        cleanup: ExitStack,
        hooks: Sequence[Hook] = (),
    ) -> None:
        self.trained, self.folder, self.world, self._hooks = trained, folder, world, hooks
        self.device = prepare_device(trained.config, world, cleanup)
        self.precision = job_precision(trained.config, self.device, trained.model, trained.source)
        if not (trained.architecture.is_custom or hooks):
            self.precision.use_low_precision_inputs(self.device)
        self.config = resolve(trained.config, None, checkpoint=folder, precision=self.precision.name)
        # Cached, because choosing a GPU's decoder runs a self-check.
        self._loader_options = cache(self._choose_loader_options)

    def _choose_loader_options(self, is_raw: bool) -> dict[str, Any]:
        options = loader_options(self.config, self.world, self.device, self.precision.input_dtype, is_raw)
        describe_ranks(self.world, self.device, options["backend"], options["threads"])
        return options

    @cached_property
    def _trainer(self) -> Trainer:
        """Made at the first pass, since it talks to the other ranks and casts the model."""
        trainer = Trainer(self.trained.model.to(self.device), precision=self.precision)
        trainer.config = self.config
        return trainer

    def score(
        self,
        index: DatasetIndex,
        restriction: Restriction | None,
        title: str = "",
        crop_mode: str | None = None,
    ) -> tuple[dict[str, float], Predictions | None]:
        """`index` has the model's labels. All ranks get the metrics, and rank 0 the predictions too."""
        mask = restriction.logit_mask(self.trained.head.width, self.device) if restriction else None
        task = ImageClassification(flip_average=self.config.val_flip, logit_mask=mask)
        collector = _Collector()
        metrics = self.run(index, task, collector, title, crop_mode)
        predictions = collector.predictions
        with self.world.share_errors():
            if predictions is not None:
                # An infinite logit gives a NaN confidence too.
                self.check_finite(int(np.isnan(predictions.confidence).sum()), title or index.root)
                if self.trained.head.names is None:
                    check_no_other_order_fits(title or index.root, predictions, index.classes)
        return metrics, predictions

    def check_finite(self, bad_images: int, name: object) -> None:
        """Counted as wrong, such images would give a score that is not the model's."""
        if bad_images:
            raise UserError(
                f"{bad_images} image(s) of {name} have NaN or infinite logits, so there is no score. "
                + not_finite_advice(self.precision.name)
            )

    def run(
        self,
        index: DatasetIndex,
        task: Task,
        hook: Hook,
        title: str = "",
        crop_mode: str | None = None,
    ) -> dict[str, float]:
        """One pass of `task`, which `hook` watches. With --prof, a few batches of it."""
        config, world, trainer = self.config, self.world, self._trainer
        with world.share_errors():
            trainer.val_loader = self._loader(index, crop_mode)
        bad_files = BadFiles(
            self.folder, config.max_bad_files, world.is_main and not config.prof, title or "val"
        )
        with monitor_hooks(config, world) as monitors, Progress(None, config.print_freq, title) as progress:
            reports = [*monitors, progress] if world.is_main else monitors
            trainer.task, trainer.hooks = task, [*reports, *self._hooks, hook, bad_files]
            metrics = trainer.validate(PROFILED_STEPS if config.prof else None)
        bad_files.check(trainer)
        return metrics

    def local_loader(self, index: DatasetIndex, crop_mode: str) -> Loader:
        """For one rank to read some images of a split that has been scored. It skips any that now fail."""
        return self._loader(index, crop_mode, rank=0, world_size=1, max_bad_files="100%")

    def _loader(self, index: DatasetIndex, crop_mode: str | None, **changes: Any) -> Loader:
        chosen = self.trained.preprocessing
        preprocessing = replace(chosen, crop_mode=crop_mode or chosen.crop_mode)
        return make_val_loader(
            self.config, index, preprocessing, self._loader_options(index.is_raw) | changes
        )

    def model_record(self, name: str) -> dict[str, Any]:
        """Which weights are scored, for a file of results. `name` is what the user called them."""
        trained, source = self.trained, self.trained.source
        is_download = trained.is_pretrained or source.origin.startswith(HUB)
        return {
            "name": name,
            "file": None if is_download else str(Path(source.origin.removeprefix(LOCAL)).absolute()),
            "arch": trained.config.saved_settings()["arch"],
            "ema": source.is_ema,
            "trainer": source.layout.writer,
            "epoch": source.finished_epochs,
            "outputs": trained.head.width,
            "precision": self.precision.name,
        }

    def describe(self) -> None:
        config, chosen = self.config, self.trained.preprocessing
        log.info("%s", self.trained.provenance)
        log.info("Model: %s in %s, with %d outputs.", config.arch, config.precision, self.trained.head.width)
        log.info(
            "Preprocessing: %s resize to %d, %s crop of %d, mean %s, std %s%s.",
            chosen.interpolation,
            chosen.val_size,
            chosen.crop_mode,
            self.trained.input_size,
            *(" ".join(f"{value:.4g}" for value in values) for values in (chosen.mean, chosen.std)),
            ", averaged with the mirror image" if config.val_flip else "",
        )
