"""apex's DistributedDataParallel, as a wrapper around GradientSync."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd import Variable

from dali_imagenet.distributed.buckets import Delayed, Overlapped
from dali_imagenet.distributed.sync import GradientSync, GradientWatcher


class DistributedDataParallel(nn.Module):
    """Averages a module's gradients over the ranks by the end of every backward pass.

    Parameters are broadcast from rank 0 once, by the constructor. Buffers are never broadcast. A trainable
    parameter that a rank did not use counts as a zero gradient.

    Args:
        module: The model, already on its device. It is kept as the attribute `module`.
        message_size: The number of elements at which a bucket of gradients is closed. Buckets are
            all-reduced during backward.
        delay_allreduce: Instead, make one flat all-reduce for each dtype after backward.
    """

    def __init__(
        self, module: nn.Module, message_size: int = 10_000_000, delay_allreduce: bool = False
    ) -> None:
        super().__init__()
        self.module = module
        self._sync = GradientSync(Delayed() if delay_allreduce else Overlapped(message_size))
        self._sync.attach(module)
        self._watcher = GradientWatcher(module.parameters() if self._sync.active else [], self._on_gradient)
        self._communicate = True
        self._in_backward = False
        self._watcher.refresh()

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        """Call the wrapped module and return its output.

        Args:
            *inputs: The module's positional arguments.
            **named_inputs: The module's keyword arguments.
        """
        if self._in_backward:  # the last backward pass ended in an exception
            self._in_backward = False
            self._sync.abandon()
        self._watcher.refresh()
        return self.module(*inputs, **named_inputs)

    def disable_allreduce(self) -> None:
        """Make backward passes only accumulate gradients, until `enable_allreduce` is called."""
        self._communicate = False

    def enable_allreduce(self) -> None:
        """Average gradients again. The next backward pass includes those that have accumulated."""
        self._communicate = True

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Only accumulate gradients in this block. The first backward pass after it averages their sum."""
        before, self._communicate = self._communicate, False
        try:
            yield
        finally:
            self._communicate = before

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._communicate and not self._in_backward:
            self._in_backward = True
            self._sync.begin()
            Variable._execution_engine.queue_callback(self._on_backward_end)
        self._sync.note_gradient(parameter)

    def _on_backward_end(self) -> None:
        self._in_backward = False
        self._sync.finish()
