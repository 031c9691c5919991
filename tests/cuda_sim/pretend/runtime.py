"""The preloaded runtime's counters and memory."""

import ctypes

import torch

LIBRARY = ctypes.CDLL(None)
_NAMES = ("launches", "copies", "syncs", "pageable", "replays", "captures", "nccl", "hostallocs")
_COUNTS = (ctypes.c_long * len(_NAMES)).in_dll(LIBRARY, "sim_counts")


def counts():
    return dict(zip(_NAMES, _COUNTS, strict=True))


def since(before, steps=1):
    """The counters that have moved since `before = counts()`, per step."""
    moved = {name: count - before[name] for name, count in counts().items()}
    return {name: round(count / steps, 1) for name, count in moved.items() if count}


def device_syncs():
    """Waits for a whole GPU, by any thread. Each would void a capture."""
    return ctypes.c_long.in_dll(LIBRARY, "sim_device_syncs").value


def contexts():
    """The GPUs that this process has opened."""
    bits = ctypes.c_long.in_dll(LIBRARY, "sim_contexts").value
    return [gpu for gpu in range(bits.bit_length()) if bits >> gpu & 1]


def host(value):
    """A CUDA tensor's own memory, as a CPU tensor that does not keep it alive."""
    cpu = torch.device("cpu")
    if isinstance(value, torch.device):
        return cpu
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype)
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())
