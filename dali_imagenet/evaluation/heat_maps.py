"""Where a model looked, by Grad-CAM (Selvaraju et al., 2017), without knowing the model's kind.

Grad-CAM needs one layer whose output is a grid of places. It weighs each channel by the answer's mean
gradient there, and adds the channels up. We watch the output of every layer, and take the last grid on which
the answer depends. In a convolutional network that is the last feature map. In a transformer, the grid is
the patch tokens. If only the class token is pooled, the answer does not depend on the last patch tokens, and
so the search goes back to those that enter the last attention.

Two changes make the map work there. The mean of all places is subtracted, since a normalization layer adds a
bias to every token. And each place counts by the length of its own gradient, which follows the attention
that it gets. After average pooling those lengths are equal, and the map is the upper part of Grad-CAM's.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from dali_imagenet.engine.task import logits_of

_MIN_SIDES = (4, 2)  # a small input may have no grid of the first size
_CAPPED_QUANTILE = 0.85
_MAX_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches
# Inside attention, these give weights for pairs of tokens, or only the keys or the values.
_SKIPPED_LAYERS = (nn.Dropout, nn.Softmax, nn.Linear)


@torch.enable_grad()
def heat_maps(model: nn.Module, images: Tensor, answers: Tensor) -> Tensor | None:
    """N x side x side, from 0 to 1: the evidence for each image's answer. None if the model has no grid."""
    with _watching(model) as outputs:
        logits = logits_of(model(images.detach().requires_grad_())).float()
    # Adding a number to all logits changes no answer, so only the lead over the mean counts.
    score = (logits.gather(1, answers[:, None]) - logits.mean(dim=1, keepdim=True)).sum()
    if not score.requires_grad:
        return None
    for min_side in _MIN_SIDES:
        for output in reversed(outputs):
            grid = _as_grid(output.detach()) if len(output) == len(images) else None
            if grid is None or grid.shape[-1] < min_side:
                continue
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
            slopes = None if gradient is None else _as_grid(gradient)
            if slopes is not None and slopes.any():
                return _weighed(grid.float(), slopes.float())
    return None


def _weighed(grid: Tensor, slopes: Tensor) -> Tensor:
    centred = grid - grid.mean(dim=(2, 3), keepdim=True)
    evidence = (centred * slopes.mean(dim=(2, 3), keepdim=True)).sum(dim=1)
    lengths = slopes.norm(dim=1).flatten(1)
    # Large transformers park their attention on a few patches of background, which would outshine the rest.
    limits = lengths.quantile(_CAPPED_QUANTILE, dim=1).maximum(lengths.mean(dim=1))
    heat = (evidence * lengths.minimum(limits[:, None]).view_as(evidence)).nan_to_num().relu()
    return heat / heat.amax(dim=(1, 2), keepdim=True).clamp_min(torch.finfo(heat.dtype).tiny)


@contextmanager
def _watching(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the layers' outputs, in the order in which they are computed."""
    outputs: list[Tensor] = []

    def keep(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.dim() in (3, 4):
            outputs.append(output)

    with ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, (*_SKIPPED_LAYERS, torch.jit.ScriptModule)):  # a script takes no hooks
                hooks.enter_context(layer.register_forward_hook(keep))
        yield outputs


def _as_grid(output: Tensor) -> Tensor | None:
    """A layer's output as N x channels x side x side, if it is a square of places."""
    if output.dim() == 3:  # N x tokens x channels
        side = math.isqrt(output.shape[1])
        extra = output.shape[1] - side**2
        return output[:, extra:].mT.unflatten(2, (side, side)) if extra <= _MAX_EXTRA_TOKENS else None
    if output.shape[2] == output.shape[3]:
        return output
    return output.permute(0, 3, 1, 2) if output.shape[1] == output.shape[2] else None  # as in Swin
