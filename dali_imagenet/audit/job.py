"""`data audit`: from a dataset's open splits to audit.csv and audit.html."""

import logging
import shlex
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.audit.dataset import JoinedSplits
from dali_imagenet.audit.findings import DUPLICATE, LEAK, NO_CLASS, WRONG_LABEL, Findings
from dali_imagenet.audit.page import audit_page
from dali_imagenet.audit.suspicion import MIN_PICTURES, Judgement, beats_chance, judge
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.pages.render import write_page
from dali_imagenet.pipelines.sources.names import TRAIN, VAL
from dali_imagenet.pipelines.splits.near_duplicates import NARROW_GAP, groups_across
from dali_imagenet.pipelines.tools.access import Readers, say_who_reads
from dali_imagenet.probing.features import FeatureExtractor
from dali_imagenet.probing.rows import Features, join_blocks
from dali_imagenet.run_dir.outputs import Outputs
from dali_imagenet.run_dir.tables import table, write_csv
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.run_files import AUDIT_PAGE, AUDIT_TABLE

log = logging.getLogger(__name__)

_TITLES = {
    WRONG_LABEL: "likely wrong labels",
    NO_CLASS: "pictures of no class",
    LEAK: "leaks between splits",
    DUPLICATE: "near-duplicates",
}
_SHOWN_ROWS = 5


def audit(
    data: JoinedSplits, dataset: str, trained: TrainedModel, model: str, outputs: Outputs, readers: Readers
) -> None:
    """`dataset` and `model` are what the user called them. `readers` can read the dataset."""
    _check_has_not_learnt(trained, data, model)
    groups = np.concatenate(
        groups_across(list(data.splits.values()), cache_folder(trained.config.index_cache), NARROW_GAP)
    )
    _judged_classes(data, groups, np.ones(len(data), bool))  # to refuse before the long pass
    with ExitStack() as cleanup:
        scorer = Scorer(trained, outputs.folder, World(), cleanup)
        log.info("%s", trained.provenance)
        features = _features(data, FeatureExtractor(scorer))
        trained.model.cpu()  # the features may then fit on the GPU
        is_readable = np.isin(np.arange(len(data)), features.ids.numpy())
        is_judged = _judged_classes(data, groups, is_readable)
        if not is_judged.all():
            features = features.select(torch.from_numpy(is_judged)[features.labels])
        judgement = judge(features, len(data.classes), groups, scorer.device)
    can_tell = beats_chance(judgement.suggested, features.labels.numpy())
    findings = Findings(data, _of_all_images(judgement, features, data), groups, is_readable, can_tell)

    agreement = np.mean(judgement.suggested == features.labels.numpy())
    notes = [f"Out of fold, the features of {model} give {agreement:.1%} of the images their own label."]
    if not can_tell:
        notes.append("Chance could do that, so no label is called wrong. Name a stronger model with -a.")
    if small := [name for name, is_large in zip(data.classes, is_judged, strict=True) if not is_large]:
        notes.append(
            f"The labels of {len(small)} class(es) with fewer than {MIN_PICTURES} different pictures are not "
            f"judged: {first_few(small)}."
        )
    sizes = (
        f"{len(index):,} in {name}" if name else f"{len(index):,}" for name, index in data.splits.items()
    )
    facts = {"Images": ", ".join(sizes), "Classes": f"{len(data.classes):,}", "Model": model}
    page = audit_page(findings, dataset, facts, notes, outputs.path(AUDIT_TABLE).name, _train_command(data))
    with outputs.writing() as scratch:
        write_csv(scratch / AUDIT_TABLE, findings.columns(), map(findings.row, findings.ranking.tolist()))
        readers.grant(scratch / AUDIT_TABLE)
        write_page(scratch / AUDIT_PAGE, "audit", page, readers)
    for note in notes:
        log.info("%s", note)
    print(f"\n{_as_text(findings)}\n", flush=True)
    say_who_reads(readers)
    log.info("Results: %s, %s", outputs.path(AUDIT_PAGE), outputs.path(AUDIT_TABLE))


def _check_has_not_learnt(trained: TrainedModel, data: JoinedSplits, model: str) -> None:
    stored = trained.source.settings.get("data") if trained.source.is_described else None
    if stored and any(
        index.root.resolve().is_relative_to(Path(stored).resolve()) for index in data.splits.values()
    ):
        raise UserError(
            f"{model} was trained on {stored}, so it has learnt the wrong labels too, and would hide them. "
            "Leave out -a, or name a model that was trained on other images."
        )


def _judged_classes(
    data: JoinedSplits, groups: NDArray[np.int64], is_readable: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Which classes have enough different pictures."""
    classes = len(data.classes)
    pictures = np.unique((groups * classes + data.labels)[is_readable])
    is_judged = np.bincount(pictures % classes, minlength=classes) >= MIN_PICTURES
    if is_judged.sum() < 2:
        raise UserError(
            f"An audit needs two classes with at least {MIN_PICTURES} different pictures each, and "
            f"{data.folder} has {is_judged.sum()}. `data check --full` looks at a dataset of any size."
        )
    return is_judged


def _features(data: JoinedSplits, extractor: FeatureExtractor) -> Features:
    blocks = []
    for start, (name, index) in zip(data.starts, data.splits.items(), strict=False):
        own = extractor.features(index, name or "features")
        blocks.append((own.ids + start, own.values))
    return join_blocks(blocks, data.labels, extractor.width)


def _of_all_images(judgement: Judgement, features: Features, data: JoinedSplits) -> Judgement:
    """An image that was not judged keeps its label, and is under no suspicion."""
    whole = Judgement._make(np.zeros(len(data), column.dtype) for column in judgement)
    whole.suggested[:] = data.labels
    for name in Judgement._fields:
        getattr(whole, name)[features.ids.numpy()] = getattr(judgement, name)
    return whole


def _train_command(data: JoinedSplits) -> str:
    if any(index.extents for index in data.splits.values()):
        return ""
    validation = "-v kept.csv" if {TRAIN, VAL} <= data.splits.keys() else "--val-split 0.2"
    return f"dali-imagenet train -d {shlex.quote(str(data.folder))} --train-split kept.csv {validation}"


def _as_text(findings: Findings) -> str:
    counts = findings.counts()
    issues = [issue for issue in _TITLES if issue != LEAK or len(findings.data.splits) > 1]
    found = [[_TITLES[issue], str(counts.get(issue, "cannot tell"))] for issue in issues]
    summary = table([["found", "images"], *found])
    rows = (findings.row(image_id) for image_id in findings.ranking[:_SHOWN_ROWS].tolist())
    first = [[*map(str, row[:3]), f"{row[3]:.3f}"] for row in rows]
    return f"{summary}\n\n{table([findings.columns()[:4], *first])}"
