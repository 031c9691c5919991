"""No values, and no dispatch mode: for counting, for timing the host, and for Inductor."""

import ctypes

import torch

from pretend.runtime import LIBRARY

_OVERRIDES = torch.library.Library("aten", "IMPL")  # kept alive, or its registrations would be removed


def install():
    ctypes.c_int.in_dll(LIBRARY, "sim_dry").value = 1
    _OVERRIDES.impl("convolution", _blank_convolution, "CUDA")
    _OVERRIDES.impl("convolution_backward", _blank_convolution_backward, "CUDA")


def _blank_convolution(images, weight, bias, stride, padding, dilation, *_):
    """cuDNN's shape and layout, in one launch. torch's own fallback would launch once per image."""
    size = [
        (images.shape[2 + i] + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) // stride[i] + 1
        for i in (0, 1)
    ]
    is_channels_last = images.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    shape = (len(images), len(weight), *size)
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=layout).zero_()


def _blank_convolution_backward(gradient, images, weight, *rest):
    for_images, for_weight, for_bias = rest[-1]
    return (
        torch.zeros_like(images) if for_images else None,
        torch.zeros_like(weight) if for_weight else None,
        weight.new_zeros(len(weight)) if for_bias else None,
    )
