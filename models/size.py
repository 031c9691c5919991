"""A model's parameters, and its multiply-accumulates (MACs) for one image.

MACs are those of convolutions and matrix products, attention's too. Papers often call them FLOPs.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def model_size(model: nn.Module, crop: int) -> dict[str, Any]:
    """`model` is on the CPU, in fp32. `macs` is None if a copy of it cannot run there."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return {"parameters": parameters, "macs": _count_macs(model, crop)}


def describe_size(size: Mapping[str, Any], crop: int) -> str:
    macs = "" if size["macs"] is None else f", {_short(size['macs'])} MACs at {crop} px"
    return f"{_short(size['parameters'])} parameters{macs}"


def _count_macs(model: nn.Module, crop: int) -> int | None:
    from torch.utils.flop_counter import FlopCounterMode

    # The counter cannot see into torch's fused kernels of attention.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        trial = copy.deepcopy(model).eval().requires_grad_(False)
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            trial(torch.zeros(1, 3, crop, crop))
    except Exception:  # a user's model may need a GPU, or other arguments from its task
        return None
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
    return counter.get_total_flops() // 2


def _short(count: int) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return str(count)
