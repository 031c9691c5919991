"""`probe`: the linear and k-NN accuracy of several models' frozen features, on one split of one dataset."""

import json
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_imagenet.assembly.data import DataFolder, find_data, index_options
from dali_imagenet.assembly.trained_model import TrainedModel, load_trained
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import resolve
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.tag_metrics import TagBatch, TagPredictions, score_tags
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.names import VAL
from dali_imagenet.probing.features import FeatureExtractor
from dali_imagenet.probing.linear import fit_probe
from dali_imagenet.probing.neighbours import NEIGHBOURS, TEMPERATURE, knn_tag_shares, knn_votes
from dali_imagenet.run_dir.outputs import claim_file
from dali_imagenet.run_dir.restart import check_consensus
from dali_imagenet.run_dir.tables import table
from dali_imagenet.run_dir.tag_tables import left_out_sentence
from dali_imagenet.training.dataset import Dataset, open_dataset
from dali_imagenet.training.tags import check_tags
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.meters import balanced_accuracy, is_imbalanced
from dali_imagenet.utils.run_files import RESULTS

log = logging.getLogger(__name__)

_VAL_SPLIT = 0.2  # of a dataset that has no validation set

Entry = dict[str, Any]


def probe_models(
    layers: ConfigLayers, world: World, models: Sequence[str], model_flags: dict[str, Any], folder: Path
) -> None:
    """Call it on every rank. All models are loaded before any is run, and each result is saved at once."""
    with ExitStack() as cleanup:
        with world.share_errors():
            check_consensus(layers.given, world)
            if len(set(world.gather(len(models)))) > 1:
                raise UserError("The ranks disagree on the models. Start them with one command.")
            if world.is_main:
                output = cleanup.enter_context(claim_file(folder / RESULTS, "-o"))
            data = _find_data(layers, folder, world)
            waiting = {name: load_trained(name, model_flags, world, needs_head=False) for name in models}
            dataset = _open_for_all(data, waiting, world)
            if dataset.train.is_multi_label:
                check_tags(data.config, dataset)
        description = _describe(data.config, dataset)
        entries: list[Entry] = []
        score = "map" if dataset.val.is_multi_label else "top1"
        try:
            for name in models:
                entries.append(_probe(name, waiting.pop(name), dataset, folder, world))
                entries.sort(key=lambda entry: (entry["linear"][score], entry["knn"][score]), reverse=True)
                with world.share_errors():
                    if world.is_main:
                        results = {**entries[0], "data": description, "models": entries}
                        with output.writing() as path:
                            write_atomic(path, json.dumps(results, indent=2) + "\n")
        finally:
            if entries and world.is_main:
                as_text = _tags_as_text if dataset.val.is_multi_label else _as_text
                print(f"\n{as_text(entries, dataset.val)}\n", flush=True)
                log.info("Results: %s", output.path)


def _find_data(layers: ConfigLayers, folder: Path, world: World) -> DataFolder:
    config = layers.given
    path = Path(str(config.data)).expanduser()

    def has_no_validation_set() -> bool:
        return path.is_dir() and DataFolder(path, config, index_options(config, world)).find(VAL) is None

    if not layers.chosen.keys() & {"val", "val_split"} and world.from_main(has_no_validation_set):
        log.info("%s has no validation set, so it is divided as by --val-split %g.", path, _VAL_SPLIT)
        config = resolve(config, None, val_split=_VAL_SPLIT)
    if config.val_split and folder.resolve().is_relative_to(path.resolve()):
        if folder.resolve() != path.resolve():
            raise UserError(f"{folder} would be taken for a class of {path}. Name another folder with -o.")
        folder = path.resolve().parent  # a file beside the class folders does no harm
    return find_data(config, folder, world)


def _open_for_all(data: DataFolder, models: dict[str, TrainedModel], world: World) -> Dataset:
    """A run's weights are never scored on images that the run is known to have trained on."""
    runs = {name: trained.source for name, trained in models.items() if trained.source.is_described}
    first, *others = (
        open_dataset(data, None, source, data.config.class_map, world) for source in runs.values() or [None]
    )
    if any(not np.array_equal(other.val.path_spans, first.val.path_spans) for other in others):
        raise UserError(
            f"These have trained on different images of {data.path}, so no one split is fair to them all: "
            f"{first_few(list(runs))}. Probe each in a command of its own."
        )
    return first


def _describe(config: Config, dataset: Dataset) -> Entry:
    train, val, classes = len(dataset.train), len(dataset.val), dataset.classes
    log.info(
        "Data: %s, %d training and %d validation images, %d classes (%s).",
        *(config.data, train, val, len(classes), first_few(classes, 5)),
    )
    split = {name: config.saved_settings()[name] for name in ("data", "val_split", "split_seed", "group_by")}
    return {"path": split.pop("data"), "train": train, "val": val, "classes": classes, **split}


def _probe(name: str, trained: TrainedModel, dataset: Dataset, folder: Path, world: World) -> Entry:
    with ExitStack() as cleanup:
        with world.share_errors():
            scorer = Scorer(trained, folder, world, cleanup)
            extractor = FeatureExtractor(scorer)
        log.info("%s", trained.provenance)
        size, device = trained.input_size, scorer.device
        log.info("Features: %d wide, at %d px, in %s.", extractor.width, size, scorer.precision.name)
        train = extractor.features(dataset.train, "train")
        val = extractor.features(dataset.val, "val").of_all_ranks(world)
        trained.model.cpu()  # the features may then fit on the GPU
        probe = fit_probe(train, dataset.num_classes, world, device)
        logits = torch.cat([probe.linear.logits(values).cpu() for _, values in val.chunks(device)])
        if dataset.val.is_multi_label:
            shares = knn_tag_shares(train, val, dataset.train, world, device)
            linear, knn = (_tag_scores(own, val.labels) for own in (logits, shares.logit()))
        else:
            votes = knn_votes(train, val, dataset.num_classes, world, device)
            linear, knn = (_accuracies(own, val.labels) for own in (logits, votes.log()))
            linear["cross_validated_top1"] = probe.held_out_top1
    return {
        "model": scorer.model_record(name),
        "preprocessing": {**trained.preprocessing.settings(), "crop_size": size},
        "features": extractor.width,
        "samples": len(val),
        "linear": linear | {"penalty": probe.penalty},
        "knn": knn | {"k": NEIGHBOURS, "temperature": TEMPERATURE},
    }


def _accuracies(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """A class with the score -inf, as one without a vote has, is never a right answer."""
    best, classes = scores.topk(min(5, scores.shape[1]), dim=1)
    is_right = ((classes == labels[:, None]) & best.isfinite()).numpy()
    right, total = np.bincount(labels, weights=is_right[:, 0]), np.bincount(labels)
    return {
        "top1": 100 * is_right[:, 0].mean().item(),
        "top5": 100 * is_right.any(1).mean().item(),
        "balanced_top1": balanced_accuracy(right, total),
    }


def _tag_scores(logits: Tensor, tags: Tensor) -> dict[str, float]:
    batch = TagBatch(np.arange(len(tags)), logits.numpy(), np.argwhere(tags.numpy()))
    return score_tags(TagPredictions.joined([batch])).figures()


def _tags_as_text(entries: list[Entry], val: DatasetIndex) -> str:
    rows = [
        [entry["model"]["name"], *(f"{entry[method]['map']:.2f}" for method in ("linear", "knn"))]
        for entry in entries
    ]
    empty = [name for name, count in zip(val.classes, val.class_counts(), strict=True) if not count]
    text = table([["model", "linear mAP", "k-NN mAP"], *rows])
    return f"{text}\n{left_out_sentence(empty)}" if empty else text


def _as_text(entries: list[Entry], val: DatasetIndex) -> str:
    columns = {"linear top-1": ("linear", "top1"), "k-NN top-1": ("knn", "top1")}
    if is_imbalanced(val.labels):
        columns["linear balanced"] = ("linear", "balanced_top1")
    rows = [
        [entry["model"]["name"], *(f"{entry[method][name]:.2f}" for method, name in columns.values())]
        for entry in entries
    ]
    best, samples = entries[0]["linear"]["top1"], entries[0]["samples"]
    # Two more right and two more wrong answers (Agresti and Coull) keep a perfect score's error above 0.
    share = (best / 100 * samples + 2) / (samples + 4)
    error = 100 * math.sqrt(share * (1 - share) / (samples + 4))
    noise = f"On {samples} validation images, the standard error is about {error:.1f} points."
    return f"{table([['model', *columns], *rows])}\n{noise}"
