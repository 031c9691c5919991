"""Running averages and top-k accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class AverageMeter:
    """The latest value and the weighted mean. Tensors stay on their device."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0
        self.sum: Any = 0
        self.avg: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        if hasattr(val, "detach"):
            val = val.detach().double()  # a half-precision sum would overflow within an epoch
        self.val = val
        self.sum = self.sum + val * n
        self.count += n
        if self.count:
            self.avg = self.sum / self.count


def top_classes(output: Tensor, count: int) -> Tensor:
    """Each row's `count` best classes, the best first; -1 throughout a row with a NaN score."""
    scores, ranked = output.detach().topk(min(count, output.shape[1]), dim=1)
    return ranked.masked_fill(scores[:, :1].isnan(), -1)


def count_correct(output: Tensor, target: Tensor, topk: Sequence[int]) -> list[Tensor]:
    """For each k, how many rows have their target among the k highest scores. NaN scores never count."""
    ranked = top_classes(output, max(topk))
    hits = (ranked == target.reshape(-1, 1)) & (ranked >= 0)
    return [hits[:, :k].sum() for k in topk]


def accuracy(output: Tensor, target: Tensor, topk: Sequence[int] = (1,)) -> list[Tensor]:
    """Top-k accuracy in per cent, as a one-element tensor for each k."""
    return [correct.reshape(1) * 100.0 / len(output) for correct in count_correct(output, target, topk)]
