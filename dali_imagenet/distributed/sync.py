"""The gradient-sync object: a bucket plan plus a reducer."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dali_imagenet.distributed.buckets import Bucket, BucketPlan, Delayed, by_dtype
from dali_imagenet.distributed.reducers import Dense, Reducer
from dali_imagenet.distributed.world import World

log = logging.getLogger(__name__)


class GradientSync:
    """Keeps the replicas equal. On one rank it does nothing, unless its reducer has a memory."""

    def __init__(self, plan: BucketPlan | None = None, reducer: Reducer | None = None) -> None:
        self.plan = plan or Delayed()
        self.reducer = reducer or Dense()
        self.active = False
        self._layout: list[tuple[int, torch.dtype]] = []
        self._buckets: list[Bucket] = []
        self._bucket_number: dict[Tensor, int] = {}
        self._awaited: list[set[Tensor]] = []  # by bucket; empty unless buckets may leave during this pass
        self._in_flight: list[Callable[[], object]] = []

    def attach(self, model: nn.Module) -> None:
        """Give every rank the parameters of rank 0."""
        self._model = model
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._parameters = list(self._names)
        self._watcher = GradientWatcher(self._parameters if self._watches() else [], self.note_gradient)
        self._has_peers = World.current().size > 1
        self.active = self._has_peers or self.reducer.has_memory
        self._broadcast(self._parameters)

    def share_buffers(self, state: Mapping[str, Tensor] | None = None) -> None:
        """Give every rank the buffers of rank 0, such as its BatchNorm statistics; or those in `state`."""
        named = self._model.named_buffers()
        self._broadcast(
            self._model.buffers() if state is None else [state[key] for key, _ in named if key in state]
        )

    @contextmanager
    def backward(self, communicate: bool = True) -> Iterator[None]:
        """Wrap a backward pass. Afterwards the gradients are averaged, unless they are only accumulating."""
        if not (communicate and self.active):
            yield
            return
        self.begin()
        self._watcher.refresh()
        try:
            yield
        except BaseException:
            self.abandon()
            raise
        self.finish()

    def begin(self) -> None:
        """With `note_gradient` and `finish`, for a caller that cannot wrap the backward pass."""
        self._update_buckets()
        if self.plan.overlaps_backward:
            self._awaited = [set(bucket.parameters) for bucket in self._buckets]
        self._in_flight = []

    @torch.no_grad()
    def finish(self) -> None:
        for bucket in self._buckets[len(self._in_flight) :]:
            self._send(bucket)
        for bucket, complete in zip(self._buckets, self._in_flight, strict=True):
            complete()
            bucket.assign_grads()
        self.reducer.end_step(self._buckets)
        self._awaited = []

    def abandon(self) -> None:
        self._awaited = []

    def note_gradient(self, parameter: Tensor) -> None:
        """Send the buckets that are now complete, strictly in order, since all ranks must use one order."""
        if not self._awaited:
            return
        self._awaited[self._bucket_number[parameter]].discard(parameter)
        while (number := len(self._in_flight)) < len(self._buckets) and not self._awaited[number]:
            self._send(self._buckets[number])

    def why_not_capturable(self) -> str | None:
        """In a CUDA graph."""
        if self.reducer.has_memory:
            return "top-k and PowerSGD gradients make the host wait for the GPU"
        if self._has_peers and "nccl" not in dist.get_backend_config():
            return "gradients travel through the host, not through NCCL"
        return None

    def state_dict(self) -> dict[str, Any]:
        """This rank's, not copied."""
        return self.reducer.state_dict(self._names)

    def load_states(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        """By saved rank. On another number of ranks they are dealt out, so that the residuals' sum stays."""
        world, first = World.current(), states[min(states)] if states else {}
        own = [state for rank, state in states.items() if rank % world.size == world.rank]
        if first.get("residuals") and not self.reducer.has_memory:
            log.warning(
                "The checkpoint holds gradients that were not yet sent. This --compressor drops them."
            )
        self.reducer.load({name: parameter for parameter, name in self._names.items()}, own, first)

    def _watches(self) -> bool:
        return self.plan.overlaps_backward

    def _make_buckets(self, trainable: Sequence[Tensor]) -> list[Bucket]:
        return [Bucket(group) for group in self.plan.group(trainable)]

    @torch.no_grad()
    def _send(self, bucket: Bucket) -> None:
        bucket.collect()
        self._in_flight.append(self.reducer.start(bucket))

    def _update_buckets(self) -> None:
        """Plan again if parameters were frozen, thawed or converted since the last step."""
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        layout = [(id(parameter), parameter.dtype) for parameter in trainable]
        if layout == self._layout:
            return
        self._layout = layout
        self._buckets = self._make_buckets(trainable)
        self._bucket_number = {
            p: number for number, bucket in enumerate(self._buckets) for p in bucket.parameters
        }

    @torch.no_grad()
    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for group in by_dtype(list(tensors)) if self._has_peers else []:
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            dist.broadcast(flat.view(torch.uint8), src=0)  # as bytes: backends differ in their dtypes
            for tensor, piece in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(piece.view(tensor.shape))


class GradientWatcher:
    def __init__(self, parameters: Iterable[Tensor], on_gradient: Callable[[Tensor], None]) -> None:
        self._unwatched = list(parameters)
        self._on_gradient = on_gradient

    def refresh(self) -> None:
        """Call this before each backward pass: a frozen parameter takes no hook until it thaws."""
        for parameter in self._unwatched:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        self._unwatched = [parameter for parameter in self._unwatched if not parameter.requires_grad]
