"""What a GPU asks of its host: our DALI loader, with a graph that ends where decoding would begin."""

import warnings
from functools import partial
from itertools import count
from typing import Any

import torch
from nvidia.dali import fn

from dali_imagenet.bench.baselines.loaders import Load
from dali_imagenet.bench.timer import Contender
from dali_imagenet.pipelines.bad_files import Casualties
from dali_imagenet.pipelines.dali_backend.executor import DaliExecutor
from dali_imagenet.pipelines.dali_backend.pipes import PlannedPipe, graph_options
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import TrainPlan
from dali_imagenet.pipelines.sharding import TrainShard


class _FeedingPipe(PlannedPipe):
    def define_graph(self) -> tuple[Any, Any]:
        encoded, _, _, _, labels = self.feed.define_nodes()
        # Files are read whole, and a pack's images for their checksums. Three bytes of each come out.
        return fn.reshape(encoded[:3], shape=[1, 1, 3]), labels


def feeding_alone(index: DatasetIndex, load: Load) -> Contender:
    warnings.filterwarnings("ignore", "The external source node .* are not used")
    shard, epochs = TrainShard(len(index), load.batch_size), count()
    options = graph_options(None, load.crop, dali_cpu=True, region_decode=None)
    plan = TrainPlan(index)
    executor = DaliExecutor(
        partial(_FeedingPipe, load.threads, None, plan, shard, options), Casualties(plan, 0), torch.uint8
    )
    return lambda: sum(len(ids) for _, _, ids in executor.run(next(epochs), shard.batches()))
