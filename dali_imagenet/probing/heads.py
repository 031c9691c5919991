"""Between a model's classifier and one linear layer on its features.

A distilled DeiT has two layers, whose features are joined and whose logits are averaged. A model with one
output gives the log-odds of the second class.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dali_imagenet.models.features import Layer
from dali_imagenet.probing.linear import Linear


@torch.no_grad()
def read_head(layers: Sequence[Layer]) -> Linear:
    """`layers` are a `FeatureReader`'s."""
    kernels = [layer.weight.reshape(*layer.weight.shape[:2], -1) for layer in layers]
    weight = torch.cat([kernel.sum(2) for kernel in kernels], dim=1).cpu() / len(layers)
    bias = torch.zeros(len(weight))
    for layer in layers:
        if layer.bias is not None:
            bias += layer.bias.cpu() / len(layers)
    if len(weight) == 1:
        return Linear(functional.pad(weight, (0, 0, 1, 0)), functional.pad(bias, (1, 0)))
    return Linear(weight, bias)


@torch.no_grad()
def write_head(layers: Sequence[Layer], linear: Linear, mean: Tensor) -> None:
    """`mean` is that of the features. A layer without a bias gets it along that nearly constant direction."""
    weight, bias = linear
    if len(layers[0].weight) == 1:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    widths = [layer.weight.shape[1] for layer in layers]
    for layer, own, own_mean in zip(layers, weight.split(widths, dim=1), mean.split(widths), strict=True):
        own = own * len(layers)
        if layer.bias is None:
            own += bias.outer(own_mean) / own_mean.square().sum().clamp(min=1e-12)
        else:
            layer.bias.copy_(bias)
        positions = layer.weight[0, 0].numel()  # of a convolution's kernel
        layer.weight.copy_(own.reshape(*own.shape, *[1] * (layer.weight.dim() - 2)) / positions)
