"""Copies of state that training can no longer change."""

import copy
from typing import Any

import torch


def host_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, dict):
        return {key: host_copy(item) for key, item in value.items()}
    return type(value)(map(host_copy, value)) if type(value) in (list, tuple) else copy.copy(value)
