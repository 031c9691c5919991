"""Fitting the open-set methods to the training images' logits, without holding them all in memory."""

import logging
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import IO

import numpy as np
import torch
from torch import Tensor

from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.openset.methods import Geometry, OpenSetModel, Weibulls, fit_high
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import explain_os_errors

log = logging.getLogger(__name__)

_REJECTED_FRACTION = 0.05  # the max_logit and energy cutoffs reject this fraction of the training images
_ROWS_PER_CHUNK = 2048


class Fitter:
    """Fits an OpenSetModel in one pass of the model.

    Distances need the class means first, so the logits of correct predictions wait in the file `spool`.
    """

    def __init__(self, config: Config, num_classes: int, spool: IO[bytes]) -> None:
        self._config, self._num_classes, self._spool = config, num_classes, spool
        self._geometry = Geometry(config.weibull_distance, config.center_logits)
        self._sums = torch.zeros(num_classes, num_classes, dtype=torch.float64)
        self._counts = torch.zeros(num_classes, dtype=torch.int64)
        self._scores = bytearray()  # three float64 for each image; small tensors would fragment the heap

    def add(self, logits: Tensor, labels: Tensor) -> None:
        is_finite = logits.isfinite().all(1)
        logits, labels = logits[is_finite].float(), labels[is_finite]
        revised = logits.topk(min(self._config.weibull_alpha, self._num_classes), dim=1).values
        # With few classes, some top logits are negative under any loss. Count only those above the mean.
        is_negative = (revised < 0) & (revised > logits.mean(1, keepdim=True))
        columns = revised[:, 0].double(), logits.double().logsumexp(1), is_negative.double().mean(1)
        self._scores += torch.stack(columns, 1).numpy().tobytes()
        correct = logits[logits.argmax(1) == labels]
        self._sums.index_add_(0, correct.argmax(1), self._geometry.points(correct))
        self._counts += torch.bincount(correct.argmax(1), minlength=self._num_classes)
        with explain_os_errors("keep the training images' logits in the folder of -c"):
            self._spool.write(correct.numpy().tobytes())
            self._spool.flush()

    def finish(self, classes: Sequence[str], weights_digest: str, world: World) -> OpenSetModel:
        """Call it on every rank; all get the same model."""
        config = self._config
        per_rank = world.gather_at((self._sums, self._counts, self._scores), wants=world.is_main)
        means, counts, cutoffs = world.from_main(lambda: self._combine_ranks(per_rank))
        tails = torch.full((self._num_classes, config.weibull_tail), -torch.inf, dtype=torch.float64)
        for logits in self._read_spool():
            labels = logits.argmax(1)
            distances = self._geometry.between(self._geometry.points(logits), means[labels])
            by_class = tails.new_full((self._num_classes, len(labels)), -torch.inf)
            by_class.scatter_(0, labels[None], distances[None])
            tails = _merge_tails(tails, by_class)
        weibulls = fit_high(reduce(_merge_tails, world.gather(tails)))
        _warn_of_poor_fits(classes, counts, weibulls, config.weibull_tail)
        return OpenSetModel(
            geometry=self._geometry,
            means=means,
            weibulls=weibulls,
            alpha=config.weibull_alpha,
            threshold=config.weibull_threshold,
            cutoffs=cutoffs,
            weights_digest=weights_digest,
        )

    def _combine_ranks(
        self, per_rank: Sequence[tuple[Tensor, Tensor, bytearray]]
    ) -> tuple[Tensor, Tensor, dict[str, float]]:
        sums, counts, scores = zip(*per_rank, strict=True)
        top, energy, negative = np.frombuffer(b"".join(scores)).reshape(-1, 3).T
        if not len(top):
            raise UserError("The model's logits are not finite for any training image.")
        negative_share = max((top < 0).mean(), negative.mean())
        if negative_share > 0.5 and not self._geometry.centers:
            log.warning(
                "%.0f%% of the top logits are negative, as after training with BCE. OpenMax then makes "
                "far images look more known. Add --center-logits, to take each image's mean logit away.",
                100 * negative_share,
            )
        cutoffs = {
            "max_logit": float(np.quantile(top, _REJECTED_FRACTION)),
            "energy": float(np.quantile(energy, _REJECTED_FRACTION)),
        }
        total = reduce(torch.add, counts)
        return reduce(torch.add, sums) / total.clamp(min=1)[:, None], total, cutoffs

    def _read_spool(self) -> Iterator[Tensor]:
        self._spool.seek(0)
        while content := self._spool.read(4 * self._num_classes * _ROWS_PER_CHUNK):
            yield torch.frombuffer(bytearray(content), dtype=torch.float32).view(-1, self._num_classes)


def _merge_tails(tails: Tensor, more: Tensor) -> Tensor:
    return torch.cat([tails, more], 1).topk(tails.shape[1], dim=1).values


def _warn_of_poor_fits(classes: Sequence[str], counts: Tensor, weibulls: Weibulls, tail: int) -> None:
    is_empty = counts == 0
    is_short = (counts > 0) & (counts < tail)
    cases = {
        "no training image that the model gets right, so OpenMax leaves their logits as they are": is_empty,
        f"fewer right training images than --weibull-tail ({tail}), and are fitted to those": is_short,
        "identical distances, so any larger one counts as fully unknown": weibulls.shape.isinf(),
    }
    for case, applies in cases.items():
        names = [name for name, is_affected in zip(classes, applies.tolist(), strict=False) if is_affected]
        if names:
            log.warning("%d class(es) have %s: %s.", len(names), case, first_few(names))
