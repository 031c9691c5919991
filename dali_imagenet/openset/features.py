"""The features of a batch, with the score of SCALE, which rescales them."""

from typing import NamedTuple

from torch import Tensor, nn

from dali_imagenet.engine.task import logits_of, scores
from dali_imagenet.models.features import FeatureReader

_SCALE_PERCENTILE = 0.85  # the paper's choice for ImageNet


class Features(NamedTuple):
    """A row for each image."""

    values: Tensor
    scale_score: Tensor

    def select(self, rows: Tensor | slice) -> "Features":
        return Features(self.values[rows], self.scale_score[rows])

    def cpu(self) -> "Features":
        return Features(self.values.cpu(), self.scale_score.cpu())


def scale_factors(features: Tensor) -> Tensor:
    """SCALE (Xu et al., 2024): exp(the sum of an image's features / the sum of its largest 15%)."""
    features, width = features.double(), features.shape[1]
    largest = features.topk(max(width - round(width * _SCALE_PERCENTILE), 1), dim=1).values.sum(1)
    return (features.sum(1) / largest).where(largest > 0, 0).exp()


class ScaleReader:
    """Runs a model, and gives its logits, its features and SCALE's score."""

    def __init__(self, features: FeatureReader) -> None:
        """The model is still in fp32."""
        self._features, self.width, self._bias = features, features.width, None
        # If the logits are one plain layer's output, scaling its input needs no second pass of the model.
        if (layer := features.last_layer) is not None:
            bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            self._bias = logits_of(bias.detach()[None])[0].double()

    def __call__(
        self, model: nn.Module, images: Tensor, flip_average: bool
    ) -> tuple[Tensor, Features | None]:
        """The logits are in fp32. With `flip_average`, all are averaged with those of the mirror images."""
        with self._features.watching() as inputs:
            logits = scores(model, images, flip_average)
        values = inputs.features()
        if values is None:
            return logits, None
        factors = scale_factors(values)

        def scale(own: Tensor) -> Tensor:
            return own * factors.to(own.dtype).view(-1, *[1] * (own.dim() - 1))

        if self._bias is None:
            with self._features.watching(scale):
                scaled = scores(model, images, flip_average).double()
        else:
            scaled = factors[:, None] * (logits - self._bias) + self._bias
        return logits, Features(values, scaled.logsumexp(1))
