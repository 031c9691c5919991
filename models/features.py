"""The features of any model: what enters its classifier, averaged over positions.

The classifier is the layer with a row for each class. A few models have two, and their inputs are joined.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Layer = nn.Linear | nn.Conv2d


class Inputs:
    """What the classifier has been given, by layer. Each has a tensor for each call."""

    def __init__(self) -> None:
        self.by_layer: dict[Layer, list[Tensor]] = {}

    def features(self) -> Tensor | None:
        """An fp32 row for each image: the mean of all calls. None if the model called no classifier."""
        means = [
            reduce(torch.add, (_pooled(layer, values) for values in calls)) / len(calls)
            for layer, calls in self.by_layer.items()
        ]
        return torch.cat(means, 1) if means else None


class FeatureReader:
    """Takes the inputs of a model's classifier while the model runs."""

    def __init__(self, model: nn.Module, head_keys: Sequence[str], crop: int) -> None:
        """`model` is still in fp32, and is put in eval mode. `head_keys` are `Architecture.head_keys`.

        Without any, the last linear layer is the classifier.
        """
        owners = {key.rpartition(".")[0] for key in head_keys}
        layers = {name: own for name, own in model.named_modules() if isinstance(own, Layer)}
        linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
        names = [name for name in layers if name in owners] or linear[-1:]
        self.layers: dict[str, Layer] = {name: layers[name] for name in names}
        """The classifier's layers by name, in the order of their features. Auxiliary heads are left out."""
        device = next(model.parameters()).device
        images = torch.rand(2, 3, crop, crop, generator=torch.Generator().manual_seed(0)).to(device)
        with torch.no_grad(), self.watching() as inputs:
            output = model.eval()(images)
        name_of = {layer: name for name, layer in self.layers.items()}
        self.layers = {name_of[layer]: layer for layer in inputs.by_layer}
        features = inputs.features()
        self.width = 0 if features is None else features.shape[1]
        """The number of features; 0 if the model calls no classifier layer."""
        self.last_layer = _last_layer(inputs, output)
        """The layer whose output is the logits, if that is one plain layer, applied once."""

    def __call__(self, model: nn.Module, images: Tensor, flip_average: bool = False) -> Tensor:
        """The features of a batch. With `flip_average`, they are averaged with the mirror images'."""
        with self.watching() as inputs:
            model(images)
            if flip_average:
                model(images.flip(3))
        features = inputs.features()
        assert features is not None, "check `width` first"
        return features

    @contextmanager
    def watching(self, change: Callable[[Tensor], Tensor] | None = None) -> Iterator[Inputs]:
        """Collect the classifier's inputs in this block. It gets what `change` makes of them instead."""
        inputs = Inputs()

        def on_call(layer: Layer, arguments: tuple[Tensor, ...]) -> Tensor | None:
            inputs.by_layer.setdefault(layer, []).append(arguments[0])
            return change(arguments[0]) if change else None

        with ExitStack() as hooks:
            for layer in self.layers.values():
                hooks.enter_context(layer.register_forward_pre_hook(on_call))  # type: ignore[arg-type]
            yield inputs


def _pooled(layer: Layer, values: Tensor) -> Tensor:
    """Average over positions, for a classifier that is applied at each of them."""
    channels_last = values.movedim(1, -1) if isinstance(layer, nn.Conv2d) else values
    return channels_last.float().reshape(len(values), -1, channels_last.shape[-1]).mean(1)


@torch.no_grad()
def _last_layer(inputs: Inputs, output: object) -> Layer | None:
    calls = [(layer, values) for layer, own in inputs.by_layer.items() for values in own]
    if len(calls) != 1:
        return None
    layer, values = calls[0]
    if type(layer).forward not in (nn.Linear.forward, nn.Conv2d.forward):
        return None
    logits = layer(values).flatten(1)
    outputs = [
        leaf.reshape(len(leaf), -1) for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim()
    ]
    return layer if any(torch.equal(logits, own) for own in outputs) else None


class Backbone(nn.Module):
    """A model that returns its features."""

    def __init__(self, model: nn.Module, reader: FeatureReader) -> None:
        super().__init__()
        self.model, self._reader = model, reader

    def forward(self, images: Tensor) -> Tensor:
        return self._reader(self.model, images)
