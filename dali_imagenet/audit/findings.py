"""What the audit has found about each image, and its row of audit.csv."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.audit.dataset import JoinedSplits
from dali_imagenet.audit.suspicion import Judgement
from dali_imagenet.pipelines.sources.label_table import AUDIT_COLUMNS

WRONG_LABEL, NO_CLASS, LEAK, DUPLICATE = "wrong-label", "no-class", "leak", "duplicate"


@dataclass(frozen=True)
class Findings:
    """Each array has a row for each image of `data`."""

    data: JoinedSplits
    judgement: Judgement
    groups: NDArray[np.int64]
    is_readable: NDArray[np.bool_]
    can_tell_labels: bool  # the features tell the classes apart

    @cached_property
    def ranking(self) -> NDArray[np.int64]:
        """The ids of the readable images, the most suspect first."""
        order = np.argsort(-self.judgement.suspicion, kind="stable")
        return order[self.is_readable[order]]

    @cached_property
    def issues(self) -> dict[str, NDArray[np.bool_]]:
        """Which images have each issue. Copies in several splits are a leak, and else duplicates."""
        groups, splits, count = self.groups[self.is_readable], self.data.split_numbers, len(self.data)
        has_copies = self.is_readable & (np.bincount(groups, minlength=count)[self.groups] > 1)
        is_in_split = np.zeros((count, len(self.data.splits)), bool)
        is_in_split[groups, splits[self.is_readable]] = True
        is_leak = has_copies & (is_in_split.sum(axis=1)[self.groups] > 1)
        return {
            WRONG_LABEL: self.judgement.is_wrong & self.can_tell_labels,
            NO_CLASS: self.judgement.is_stranger,
            LEAK: is_leak,
            DUPLICATE: has_copies & ~is_leak,
        }

    def counts(self) -> dict[str, int]:
        """Of the images with each issue. An issue that could not be looked for is left out."""
        counts = {issue: int(is_found.sum()) for issue, is_found in self.issues.items()}
        if not self.can_tell_labels:
            del counts[WRONG_LABEL]
        return counts

    def columns(self) -> list[str]:
        return [*AUDIT_COLUMNS] if "" in self.data.splits else [*AUDIT_COLUMNS, "split"]

    def row(self, image_id: int) -> list[object]:
        data, judgement = self.data, self.judgement
        split, _ = data.locate(image_id)
        row = [
            data.path(image_id),
            data.classes[data.labels.item(image_id)],
            data.classes[judgement.suggested.item(image_id)],
            judgement.suspicion.item(image_id),
            self.groups.item(image_id),
            " ".join(issue for issue, is_found in self.issues.items() if is_found[image_id]),
        ]
        return [*row, split] if split else row
