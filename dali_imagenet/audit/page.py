"""What audit.html shows of the findings: the most suspect images of each kind, with their pictures."""

import base64
from collections.abc import Iterable

import numpy as np
from PIL import Image

from dali_imagenet.audit.findings import DUPLICATE, LEAK, NO_CLASS, WRONG_LABEL, Findings
from dali_imagenet.models.imagenet import readable_names
from dali_imagenet.pages.audit import Audit, Group, Suspect
from dali_imagenet.pages.pictures import Pixels, data_urls, largest_side
from dali_imagenet.pipelines.decode.reader import BadImageError, ImageReader
from dali_imagenet.pipelines.sources.names import TRAIN
from dali_imagenet.pipelines.threads import map_with_progress
from dali_imagenet.run_dir.tables import csv_line

_MAX_WRONG_LABELS, _MAX_STRANGERS, _MAX_GROUPS, _MAX_MEMBERS = 1000, 200, 100, 6
_PICTURE_BYTES = 7_000_000


def audit_page(
    findings: Findings, dataset: str, facts: dict[str, str], notes: list[str], table: str, command: str
) -> Audit:
    data, ranking, issues = findings.data, findings.ranking, findings.issues
    wrong = ranking[issues[WRONG_LABEL][ranking]][:_MAX_WRONG_LABELS].tolist()
    strangers = np.flatnonzero(issues[NO_CLASS])
    strangest = strangers[np.argsort(-findings.judgement.strangeness[strangers])][:_MAX_STRANGERS].tolist()
    leaks, duplicates = _groups(findings, LEAK), _groups(findings, DUPLICATE)
    members = [image_id for ids in (*leaks, *duplicates) for image_id in ids[:_MAX_MEMBERS]]
    suspects = _suspects(findings, sorted({*wrong, *strangest, *members}))

    def cards(ids: Iterable[int]) -> list[Suspect]:
        return [suspects[image_id] for image_id in ids if image_id in suspects]

    def group(ids: list[int]) -> Group:
        splits = [name for name in dict.fromkeys(data.locate(image_id)[0] for image_id in ids) if name]
        return Group(cards(ids[:_MAX_MEMBERS]), len(ids), splits, len(set(data.labels[ids])) > 1)

    return Audit(
        dataset=dataset,
        facts=facts,
        notes=notes,
        counts=findings.counts(),
        wrong_labels=cards(wrong),
        strangers=cards(strangest),
        duplicates=list(map(group, duplicates)),
        leaks=list(map(group, leaks)) if len(data.splits) > 1 else None,
        table=table,
        command=command,
    )


def _groups(findings: Findings, issue: str) -> list[list[int]]:
    """The group with the most suspect image comes first. In a group, the image to keep comes first."""
    ids = findings.ranking[findings.issues[issue][findings.ranking]]
    numbers = findings.groups[ids]
    firsts = np.sort(np.unique(numbers, return_index=True)[1])[:_MAX_GROUPS]
    return [_keeper_first(findings, ids[numbers == numbers[first]][::-1].tolist()) for first in firsts]


def _keeper_first(findings: Findings, ids: list[int]) -> list[int]:
    """`ids` has the least suspect first. One of each split leads, held-out splits before training."""
    leaders: dict[str, int] = {}
    for image_id in ids:
        leaders.setdefault(findings.data.locate(image_id)[0], image_id)
    ordered = [leaders[name] for name in sorted(leaders, key=lambda name: name == TRAIN)]
    return list(dict.fromkeys([*ordered, *ids]))


def _suspects(findings: Findings, ids: list[int]) -> dict[int, Suspect]:
    """Each shows the whole picture. The label may be right for a part that the model's crop lacks."""
    data, side = findings.data, largest_side(len(ids), _PICTURE_BYTES)
    readers = {name: ImageReader(index) for name, index in data.splits.items()}

    def read(image_id: int) -> Pixels | None:
        name, own_id = data.locate(image_id)
        try:
            picture = Image.fromarray(readers[name].pixels(own_id))
        except BadImageError:  # it has changed since its features were read
            return None
        picture.thumbnail((side, side))
        return np.asarray(picture)

    found = zip(ids, map_with_progress(read, ids, "reading pictures"), strict=True)
    pictures = {image_id: pixels for image_id, pixels in found if pixels is not None}
    names, suspects = readable_names(data.classes), {}
    for image_id, url in zip(pictures, data_urls(list(pictures.values()), _PICTURE_BYTES), strict=True):
        label, suggested = data.labels.item(image_id), findings.judgement.suggested.item(image_id)
        line = csv_line(findings.row(image_id)).encode(errors="surrogateescape")
        suspects[image_id] = Suspect(
            url=url,
            path=data.path(image_id),
            label=names[label],
            suggested=names[suggested] if findings.issues[WRONG_LABEL][image_id] else "",
            suspicion=findings.judgement.suspicion.item(image_id),
            line=base64.b64encode(line).decode(),
        )
    return suspects
