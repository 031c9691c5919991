"""apex.parallel: LARC, synchronized BatchNorm and DistributedDataParallel's arguments."""

import pytest
import torch
import torch.distributed as dist
from apex_loops import batch, network
from support import on_ranks
from torch import nn

from dali_imagenet import UserError
from dali_imagenet.apex import parallel
from dali_imagenet.apex.parallel import LARC, DistributedDataParallel


@pytest.mark.parametrize(
    ("clip", "lr", "factor"), [(False, 0.5, 0.1 * 5 / 3), (True, 0.5, 0.1 * 5 / 3 / 0.5), (True, 0.1, 1)]
)
def test_larc_scales_the_gradient_and_the_decay_by_the_layers_own_rate(clip, lr, factor):
    weight, zeros, unused = (nn.Parameter(torch.tensor(values)) for values in ([3.0, 4.0], [0.0], [1.0]))
    weight.grad, zeros.grad = torch.tensor([2.0, 0.0]), torch.ones(1)
    optimizer = LARC(torch.optim.SGD([weight, zeros, unused], lr, weight_decay=0.2), 0.1, clip)
    optimizer.step()
    assert weight.tolist() == pytest.approx([3 - lr * factor * 2.6, 4 - lr * factor * 0.8])
    assert (zeros.item(), unused.item(), optimizer.param_groups[0]["weight_decay"]) == pytest.approx(
        (-lr, 1, 0.2)
    )


def gradients_with_each_argument():
    rank, results = dist.get_rank(), {}

    def gradient(values, dtype=torch.float32, passes=1, **options):
        layer = nn.Linear(1, 1, dtype=dtype)
        if options.pop("trigger", False):
            options["allreduce_trigger_params"] = [layer.bias]
        model = DistributedDataParallel(layer, **options)
        for _ in range(passes):
            model(torch.tensor([values[rank]], dtype=dtype)).backward()
        return layer.weight.grad.item()

    results["shared"] = gradient((1, 3), shared_param=True)
    results["trigger"] = gradient((1, 3), trigger=True)
    results["predivided"] = gradient((1, 3), gradient_predivide_factor=8)
    results["sum of two passes"] = gradient((1, 3), passes=2, gradient_average=False)
    results["predivided sum"] = gradient((1, 3), gradient_average=False, gradient_predivide_factor=8)
    results["fp32, too large"] = gradient((60000, 60000), torch.float16, allreduce_always_fp32=True)
    results["fp32, too small"] = gradient((2**-24, 2**-24), torch.float16, allreduce_always_fp32=True)
    layer = nn.Linear(1, 1)
    reducer = parallel.Reducer(layer)
    layer(torch.tensor([1.0 + 2 * rank])).backward()
    reducer.reduce()
    results["on request"] = layer.weight.grad.item()
    inputs = batch(0)[0]
    for size in (0, 1):
        model = parallel.convert_syncbn_model(network(), parallel.create_syncbn_process_group(size))
        own = inputs.chunk(2)[rank]
        expected = network()(own) if size else network()(inputs).chunk(2)[rank]
        torch.testing.assert_close(model(own), expected)
    return results


@pytest.mark.slow
def test_each_argument_gives_apexs_gradient_on_two_ranks():
    expected = dict.fromkeys(("shared", "trigger", "predivided", "on request"), 2)
    expected |= {
        "sum of two passes": 8,
        "predivided sum": 0.5,
        "fp32, too large": 60000,
        "fp32, too small": 2**-24,
    }
    assert on_ranks(2, gradients_with_each_argument) == [expected] * 2


def test_converted_batch_norm_works_without_a_process_group():
    model = parallel.convert_syncbn_model(network())
    assert isinstance(model[1], parallel.SyncBatchNorm)
    torch.testing.assert_close(model(batch(0)[0]), network()(batch(0)[0]))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (DistributedDataParallel, "retain_allreduce_buffers", True),
        (DistributedDataParallel, "num_allreduce_streams", 2),
        (DistributedDataParallel, "allreduce_communicators", ([], [])),
        (DistributedDataParallel, "gradient_average_split_factor", 2),
        (DistributedDataParallel, "gradient_predivide_factor", 0),
        (DistributedDataParallel, "prof", True),
        (parallel.convert_syncbn_model, "channel_last", True),
        (lambda _, **options: parallel.SyncBatchNorm(3, **options), "fuse_relu", True),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(make, name, value):
    with pytest.raises(UserError, match=name):
        make(network(), **{name: value})
