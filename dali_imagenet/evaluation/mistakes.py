"""A set's mistakes by class and by pair of classes, and which of them the report shows as pictures."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.evaluation.metrics import Predictions

_WORST = 8
_MAX_PER_GALLERY = 8
_PER_RARE_PAIR = 2
_PER_FAULTLESS_CLASS = 2
_HEATED_GALLERIES = 10  # of the worst classes, and of the commonest pairs
_PAIRS_PER_CLASS_BUDGET = 10  # the pairs get about a tenth as many pictures as the classes

LabelAndAnswer = tuple[int, int]


class Shown(NamedTuple):
    """The images that get a picture, as rows of the predictions. Each list has the worst first."""

    worst: list[int]
    of_class: dict[int, list[int]]
    of_pair: dict[LabelAndAnswer, list[int]]
    heated: list[int]  # those that get a heat map too

    def rows(self) -> list[int]:
        return _joined([self.worst, *self.of_class.values(), *self.of_pair.values()])


class Mistakes:
    def __init__(self, predictions: Predictions) -> None:
        self.predictions = predictions
        labels, answers = predictions.labels, predictions.best[:, 0]
        width = int(max(labels.max(), answers.max())) + 1
        self.images = np.bincount(labels, minlength=width)
        self.right = np.bincount(labels[predictions.is_right], minlength=width)
        self.answered = np.bincount(answers, minlength=width)

        wrong = np.flatnonzero(~predictions.is_right)
        # A confidence rounds to 1 for many images. Among those, the loss still tells the worse mistake.
        self.rows = wrong[np.lexsort((-predictions.loss[wrong], -predictions.confidence[wrong]))]
        """The mistakes, the most confident first."""
        self._of_class = _grouped(self.rows, labels[self.rows])
        of_pair = _grouped(self.rows, labels[self.rows] * width + answers[self.rows])
        commonest = sorted(of_pair, key=lambda number: (-len(of_pair[number]), number))
        self.of_pair = {divmod(number, width): of_pair[number] for number in commonest}
        """The commonest pair first."""

        used = np.flatnonzero(self.images)
        order = np.lexsort((-self.images[used], self.right[used] / self.images[used]))
        self.classes: list[int] = used[order].tolist()
        """The labels that have images, the least accurate first."""

    def usual_answers(self) -> dict[int, int]:
        """The commonest wrong answer for each label that has one."""
        return dict(reversed(self.of_pair.keys()))

    def choose(self, pairs: list[LabelAndAnswer], budget: int) -> Shown:
        """A few images for each class and for each of `pairs`. The classes share `budget` pictures."""
        classes = self.classes[:budget]
        per_class = min(budget // len(classes), _MAX_PER_GALLERY)
        unsure = self._least_confident([label for label in classes if label not in self._of_class])
        of_class = {
            label: self._of_class.get(label, unsure[label][:_PER_FAULTLESS_CLASS])[:per_class].tolist()
            for label in classes
        }
        common = budget // _PAIRS_PER_CLASS_BUDGET // _MAX_PER_GALLERY
        of_pair = {
            pair: self.of_pair[pair][: _MAX_PER_GALLERY if rank < common else _PER_RARE_PAIR].tolist()
            for rank, pair in enumerate(pairs)
        }
        worst = self.rows[:_WORST].tolist()
        firsts = [of_class[label][:1] for label in classes[:_HEATED_GALLERIES] if label in self._of_class]
        firsts += [of_pair[pair][:1] for pair in pairs[:_HEATED_GALLERIES]]
        return Shown(worst, of_class, of_pair, _joined([worst, *firsts]))

    def _least_confident(self, labels: list[int]) -> dict[int, NDArray[np.int64]]:
        rows = np.flatnonzero(np.isin(self.predictions.labels, labels))
        rows = rows[np.argsort(self.predictions.confidence[rows], kind="stable")]
        return defaultdict(lambda: rows[:0], _grouped(rows, self.predictions.labels[rows]))


def _grouped(rows: NDArray[np.int64], keys: NDArray[np.int64]) -> dict[int, NDArray[np.int64]]:
    """The rows that have each key, in their order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows[order], starts)[1:], strict=True))


def _joined(lists: Iterable[list[int]]) -> list[int]:
    return sorted({row for rows in lists for row in rows})
