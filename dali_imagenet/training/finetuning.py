"""The start of a fine-tune that is safe on any backbone.

A random head sends large, meaningless gradients into the backbone, and they distort its features (Kumar et
al., 2022). So --probe-head first sets the head to the linear probe of the frozen features. With --freeze-bn,
the model that starts to train then is that probe. --max-step-change keeps each step from going far from it.

Both act only before a run's first step. They leave the weights and --lr, which every checkpoint has, so a
resume needs nothing of this module.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dali_imagenet.assembly.loaders import loader_options, make_val_loader
from dali_imagenet.assembly.start import Start
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import resolve
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import logits_of
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.features import FeatureReader
from dali_imagenet.optim.registry import make_optimizer
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import Loader
from dali_imagenet.pipelines.randomness import permutation
from dali_imagenet.pipelines.threads import progress
from dali_imagenet.probing.features import check_finite
from dali_imagenet.probing.heads import read_head, write_head
from dali_imagenet.probing.linear import Linear, fit_probe
from dali_imagenet.probing.rows import Block, Features, join_blocks, labels_of
from dali_imagenet.probing.trial_step import limit_learning_rate
from dali_imagenet.training.classes import head_rows
from dali_imagenet.training.dataset import Dataset
from dali_imagenet.training.objective import class_weights
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)

_MAX_PROBED_IMAGES = 100_000  # a run on more soon leaves its first head behind
_TRIAL_IMAGES = 64
_FEW_SHOTS = 32  # images of a class; on fewer, full steps make a strong backbone worse than its probe
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "amp": torch.float16, "fp16": torch.float16}
_OFF = {"probe_head": False, "freeze_bn": False, "max_step_change": None}


def for_random_weights(start: Start, layers: ConfigLayers, architecture: Architecture) -> dict[str, Any]:
    """For `resolve`. A recipe's care for what a backbone has learned would only hinder a random one."""
    if start.source or start.config.pretrained or architecture.is_custom:  # a factory may load weights
        return {}
    return {name: value for name, value in _OFF.items() if name not in layers.chosen}


@dataclass(frozen=True)
class FineTuning:
    """A new run's model, in fp32 on its device, and what it is to learn. Call its methods on every rank."""

    config: Config
    model: nn.Module
    architecture: Architecture
    preprocessing: Preprocessing
    dataset: Dataset
    device: torch.device
    world: World

    def begin(self, source: Checkpoint | None, resumed: Checkpoint | None, head: Sequence[str]) -> Config:
        """Set the head, and return the settings with the learning rate that the run has from now on."""
        config, lr = self.config, self.config.lr
        if resumed:
            if config.max_step_change and resumed.is_resumable:  # the first command, typed again
                lr = min(lr, resumed.settings["lr"])
        elif not (config.synthetic or config.prof):
            with _in_eval_mode(self.model):
                if config.probe_head:
                    self._start_head_from_probe(source)
                if config.max_step_change and not config.freeze:
                    lr = self._limited_learning_rate(head, config.max_step_change)
        return resolve(config, None, lr=lr, max_step_change=None)

    def _start_head_from_probe(self, source: Checkpoint | None) -> None:
        config, dataset, crop = self.config, self.dataset, self.preprocessing.crop_size
        keys = self.architecture.head_keys(crop)
        reader = FeatureReader(self.model, keys, config.val_crop_size or crop)
        layers = list(reader.layers.values())
        if not (keys and layers) or any(layer.weight.shape[0] != dataset.outputs for layer in layers):
            raise UserError(
                f"--probe-head cannot find the head of {self.architecture.name}: no linear layer has a row "
                "for each of `num_classes`. Give --no-probe-head, or make the model use that argument."
            )
        features = self._features(reader, dataset.train)
        weights = None if config.class_balance == "none" else class_weights(dataset, self.device)
        priors: list[Linear | None] = [None]
        if (is_kept := _kept_rows(config, source, dataset)).any():
            weight, bias = read_head(layers)
            priors.append(Linear(weight * is_kept[:, None], bias * is_kept))
        probes = [
            fit_probe(features, dataset.num_classes, self.world, self.device, class_weights=weights, prior=p)
            for p in priors
        ]
        best = min(probes, key=lambda probe: probe.held_out_brier)
        write_head(layers, best.linear, best.mean)
        score = f", whose cross-validated top-1 is {best.held_out_top1:.2f}"
        log.info(
            "The head starts from a linear probe%s%s.",
            "" if best is probes[0] else " that builds on its loaded rows",
            "" if dataset.train.is_multi_label else score,
        )

    def _features(self, reader: FeatureReader, index: DatasetIndex) -> Features:
        if len(index) > _MAX_PROBED_IMAGES:
            index = index.spread_sample(_MAX_PROBED_IMAGES)
        loader, dtype = self._loaders()(index), _AUTOCAST_TYPES.get(self.config.precision)
        blocks: list[Block] = []
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, dtype, enabled=dtype is not None),
            progress("features", len(loader), self.world.is_main) as advance,
        ):
            for images, _, ids in loader:
                blocks.append((ids.clone(), reader(self.model, images, self.config.val_flip).half().cpu()))
                advance(1)
        features = join_blocks(blocks, labels_of(index), reader.width)
        not_finite = int((~features.values.isfinite().all(1)).sum())
        check_finite(sum(self.world.gather(not_finite)), index, self.config.precision)
        return features

    def _limited_learning_rate(self, head: Sequence[str], max_change: float) -> float:
        config, train, make_loader = self.config, self.dataset.train, self._loaders()
        counts = train.class_counts()
        if config.probe_head and counts.any():
            max_change *= min(counts[counts > 0].mean().item() / _FEW_SHOTS, 1)

        def on_main() -> float:
            index = train.subset(np.sort(permutation(len(train), 0)[:_TRIAL_IMAGES]))
            loader = make_loader(index, rank=0, world_size=1, max_bad_files="100%")
            batches = [(images.clone(), labels.clone()) for images, labels, _ in loader]
            images, labels = (torch.cat(column) for column in zip(*batches, strict=True))
            with torch.no_grad():
                logits = logits_of(self.model(images[:1]))
            if getattr(logits, "shape", None) != (1, self.dataset.num_classes):
                raise UserError(
                    f"--max-step-change needs a logit for each class, which {self.architecture.name} does "
                    "not return. Give a learning rate instead, such as --lr 0.001."
                )
            optimizer = make_optimizer(config, self.model, head)
            batch_size = max(config.batch_size // 2, 1)  # the run's own steps may be in half precision
            return limit_learning_rate(
                self.model, optimizer, images, labels, config.lr, max_change, batch_size
            )

        lr = self.world.from_main(on_main)
        if lr != config.lr:
            log.info("A trial step lowers the learning rate to %g for this backbone; --lr sets another.", lr)
        return lr

    def _loaders(self) -> Callable[..., Loader]:
        """A function that makes a loader of training images, preprocessed as validation images are."""
        options = loader_options(
            self.config, self.world, self.device, torch.float32, self.dataset.train.is_raw
        )
        return lambda index, **changes: make_val_loader(
            self.config, index, self.preprocessing, options | changes
        )


def _kept_rows(config: Config, source: Checkpoint | None, dataset: Dataset) -> torch.Tensor:
    """For each class, whether its row of the head may have come from `source`."""
    is_kept = torch.zeros(dataset.num_classes, dtype=torch.bool)
    if source is None:
        return is_kept
    rows = None if 1 in (dataset.outputs, source.head_width) else head_rows(config, source, dataset.classes)
    if rows is None:
        return is_kept.fill_(source.head_width == dataset.outputs)
    is_kept[: len(rows)] = torch.tensor([row is not None for row in rows])
    return is_kept


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """A factory may have put some layers in eval mode, and the trainer keeps those frozen."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    yield
    for layer, is_training in modes.items():
        layer.training = is_training
