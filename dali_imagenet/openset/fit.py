"""Fitting to the training images' logits, which are never all in memory."""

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

_REJECTED_SHARE = 0.05  # of the training images, by max_logit and energy
_ROWS_AT_ONCE = 2048


class Fitter:
    """Distances need the means first. The right images' logits wait in `spool`, so the model runs once."""

    def __init__(self, config: Config, num_classes: int, spool: IO[bytes]) -> None:
        self._config, self._width, self._spool = config, num_classes, spool
        self._geometry = Geometry(config.weibull_distance, config.center_logits)
        self._sums = torch.zeros(num_classes, num_classes, dtype=torch.float64)
        self._counts = torch.zeros(num_classes, dtype=torch.int64)
        self._scores = bytearray()  # three for each image; small tensors would fragment the heap

    def add(self, logits: Tensor, labels: Tensor) -> None:
        is_finite = logits.isfinite().all(1)
        logits, labels = logits[is_finite].float(), labels[is_finite]
        revised = logits.topk(min(self._config.weibull_alpha, self._width), dim=1).values
        # With few classes, lower ranks are negative under any loss, so only those above the mean count.
        is_negative = (revised < 0) & (revised > logits.mean(1, keepdim=True))
        columns = revised[:, 0].double(), logits.double().logsumexp(1), is_negative.double().mean(1)
        self._scores += torch.stack(columns, 1).numpy().tobytes()
        right = logits[logits.argmax(1) == labels]
        self._sums.index_add_(0, right.argmax(1), self._geometry.points(right))
        self._counts += torch.bincount(right.argmax(1), minlength=self._width)
        with explain_os_errors("keep the training images' logits in the folder of -c"):
            self._spool.write(right.numpy().tobytes())
            self._spool.flush()

    def finish(self, classes: Sequence[str], weights_digest: str, world: World) -> OpenSetModel:
        """Every rank gets the same model."""
        config = self._config
        shares = world.gather_at((self._sums, self._counts, self._scores), wants=world.is_main)
        means, counts, cutoffs = world.from_main(lambda: self._pool(shares))
        tails = torch.full((self._width, config.weibull_tail), -torch.inf, dtype=torch.float64)
        for logits in self._spooled():
            labels = logits.argmax(1)
            distances = self._geometry.between(self._geometry.points(logits), means[labels])
            spread = tails.new_full((self._width, len(labels)), -torch.inf).scatter_(
                0, labels[None], distances[None]
            )
            tails = _merged(tails, spread)
        weibulls = fit_high(reduce(_merged, world.gather(tails)))
        _warn_of_thin_classes(classes, counts, weibulls, config.weibull_tail)
        settings = (config.weibull_alpha, config.weibull_threshold, cutoffs, weights_digest)
        return OpenSetModel(self._geometry, means, weibulls, *settings)

    def _pool(
        self, shares: Sequence[tuple[Tensor, Tensor, bytearray]]
    ) -> tuple[Tensor, Tensor, dict[str, float]]:
        sums, counts, scores = zip(*shares, strict=True)
        top, energy, negative = np.frombuffer(b"".join(scores)).reshape(-1, 3).T
        if not len(top):
            raise UserError("The model's logits are not finite for any training image.")
        if (negative_share := max((top < 0).mean(), negative.mean())) > 0.5 and not self._geometry.centers:
            log.warning(
                "%.0f%% of the top logits are negative, as after training with BCE. OpenMax then makes "
                "far images look more known. Add --center-logits, to take each image's mean logit away.",
                100 * negative_share,
            )
        cutoffs = {
            name: float(np.quantile(s, _REJECTED_SHARE))
            for name, s in (("max_logit", top), ("energy", energy))
        }
        total = reduce(torch.add, counts)
        return reduce(torch.add, sums) / total.clamp(min=1)[:, None], total, cutoffs

    def _spooled(self) -> Iterator[Tensor]:
        self._spool.seek(0)
        while content := self._spool.read(4 * self._width * _ROWS_AT_ONCE):
            yield torch.frombuffer(bytearray(content), dtype=torch.float32).view(-1, self._width)


def _merged(tails: Tensor, more: Tensor) -> Tensor:
    return torch.cat([tails, more], 1).topk(tails.shape[1], dim=1).values


def _warn_of_thin_classes(classes: Sequence[str], counts: Tensor, weibulls: Weibulls, tail: int) -> None:
    cases = {
        "no training image that the model gets right, so OpenMax leaves their logits as they are": counts
        == 0,
        f"fewer right training images than --weibull-tail ({tail}), and are fitted to those": (counts > 0)
        & (counts < tail),
        "identical distances, so any larger one counts as fully unknown": weibulls.shape.isinf(),
    }
    for case, applies in cases.items():
        if names := [name for name, is_so in zip(classes, applies.tolist(), strict=False) if is_so]:
            log.warning("%d class(es) have %s: %s.", len(names), case, first_few(names))
