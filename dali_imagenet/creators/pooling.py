"""One dict of figures from those that the user's function returns on each replica."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.utils.copying import host_copy


def pooled(stats: Mapping[str, Any], samples: int, world: World) -> dict[str, Any]:
    """Numbers are weighted by samples. Anything else is rank 0's."""
    plain = {key: v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for key, v in stats.items()}
    ranks = world.gather({"num_samples": samples, **host_copy(plain)})
    result = {key: value for own in reversed(ranks) for key, value in own.items()}
    for key in result:
        pairs = [(own[key], own["num_samples"]) for own in ranks if isinstance(own.get(key), Real)]
        if len({value for value, count in pairs if count}) > 1:
            result[key] = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
    return {**result, "num_samples": sum(own["num_samples"] for own in ranks)}
