"""apex's DistributedDataParallel and Reducer, as wrappers around GradientSync."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd import Variable

from dali_imagenet.distributed.buckets import BucketPlan, Delayed, Overlapped, Triggered
from dali_imagenet.distributed.reducers import Predivided
from dali_imagenet.distributed.sync import GradientSync, GradientWatcher
from dali_imagenet.distributed.world import World
from dali_imagenet.utils.errors import UserError


class DistributedDataParallel(nn.Module):
    """Averages a module's gradients over the ranks by the end of every backward pass.

    Parameters are broadcast from rank 0 once, by the constructor. Buffers are never broadcast. A trainable
    parameter that a rank did not use counts as a zero gradient.

    Args:
        module: The model, already on its device. It is kept as the attribute `module`.
        message_size: The number of elements at which a bucket of gradients is closed. Buckets are
            all-reduced during backward.
        delay_allreduce: Instead, make one flat all-reduce for each dtype after backward.
        shared_param: The name of `delay_allreduce` in apex's first releases.
        allreduce_trigger_params: Close a bucket at each of these parameters, and not by `message_size`.
        retain_allreduce_buffers: Refused.
        allreduce_always_fp32: Sum half gradients in fp32.
        num_allreduce_streams: Only 1 is accepted.
        allreduce_communicators: Refused.
        gradient_average: If false, the result is the sum over the ranks, divided by the next argument.
        gradient_predivide_factor: Divide by this before the sum, and by the rest of the number of ranks
            after it. At 1, all of the division comes first, so that a half-precision sum cannot overflow.
        gradient_average_split_factor: Refused. It became `gradient_predivide_factor`.
        prof: Refused.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        is_delayed = bool(delay_allreduce or shared_param)
        refused = {
            "retain_allreduce_buffers": retain_allreduce_buffers,
            "num_allreduce_streams other than 1": num_allreduce_streams != 1,
            "allreduce_communicators": allreduce_communicators is not None,
            "gradient_average_split_factor": gradient_average_split_factor is not None,
            "prof": prof,
            "allreduce_trigger_params with delay_allreduce": is_delayed
            and allreduce_trigger_params is not None,
            "a gradient_predivide_factor of 0 or less": not gradient_predivide_factor > 0,
        }
        if first := next(filter(refused.get, refused), None):
            raise UserError(f"DistributedDataParallel does not support {first}. Leave it out.")
        plan: BucketPlan = Delayed() if is_delayed else Overlapped(message_size)
        if allreduce_trigger_params is not None:
            plan = Triggered(allreduce_trigger_params)
        is_plain = gradient_predivide_factor == 1 and not allreduce_always_fp32
        reducer = None if is_plain else Predivided(gradient_predivide_factor, allreduce_always_fp32)
        if not gradient_average:
            _multiply_new_gradients(module, World.current().size / gradient_predivide_factor)
        self.module = module
        self._sync = GradientSync(plan, reducer)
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


class Reducer:
    """Averages a module's gradients over the ranks when asked to, and not during backward.

    Args:
        module_or_grads_list: A module, whose parameters are then broadcast from rank 0. apex's other form,
            a list of gradients, is refused.
    """

    def __init__(self, module_or_grads_list: nn.Module) -> None:
        if not isinstance(module_or_grads_list, nn.Module):
            raise UserError("Reducer takes a module. For other tensors, use torch.distributed.all_reduce.")
        self.module, self._sync = module_or_grads_list, GradientSync()
        self._sync.attach(self.module)

    def reduce(self) -> None:
        """Replace each gradient with its mean over the ranks."""
        if self._sync.active:
            self._sync.begin()
            self._sync.finish()


def _multiply_new_gradients(module: nn.Module, factor: float) -> None:
    """Turn the mean into a sum. A factor after the all-reduce would also hit accumulated gradients again."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            is_trainable = parameter.requires_grad  # a frozen parameter takes no hook, but keeps one
            parameter.requires_grad_().register_hook(lambda gradient: gradient * factor)
            parameter.requires_grad_(is_trainable)
