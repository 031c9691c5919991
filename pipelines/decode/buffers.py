"""Reusing the memory of batches, because new memory costs a page fault for each 4 kB."""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray


class BufferPool:
    """Hands out arrays of bytes, and keeps up to `spare` that are not in use. It is thread-safe."""

    def __init__(self, spare: int = 4) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=spare)

    def take(self, size: int) -> NDArray[np.uint8]:
        """The memory is reused once no view of it is left."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = np.empty(size + size // 4, np.uint8)  # the next batch's images may be larger
        part = np.frombuffer(memory.data, np.uint8, size)  # a slice's own slices would refer to `memory`
        weakref.finalize(part, self._spare.append, memory)
        return part
