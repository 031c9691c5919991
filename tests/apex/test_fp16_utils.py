"""The loops of apex's examples from before amp, and its other modules."""

import pytest
import torch
from apex_loops import assert_follows, batch, network, train
from torch import nn

from dali_imagenet import UserError
from dali_imagenet.apex import fp16_utils, optimizers
from dali_imagenet.apex.fp16_utils import FP16_Optimizer, FP16Model
from dali_imagenet.optim import Lamb


def test_the_import_lines_of_apexs_examples_work():
    names = {}
    exec(
        "from dali_imagenet.apex.fp16_utils import *\n"
        "from dali_imagenet.apex import amp, optimizers, parallel\n"
        "from dali_imagenet.apex.parallel.LARC import LARC\n"
        "from dali_imagenet.apex.multi_tensor_apply import multi_tensor_applier\n"
        "import dali_imagenet.apex.amp as by_path",
        names,
    )
    assert names["to_python_float"](torch.tensor([2.5])) == 2.5 and names["by_path"] is names["amp"]
    assert names["LARC"] is names["parallel"].LARC is names["parallel"].LARC.LARC
    assert not names["multi_tensor_applier"].available


@pytest.mark.parametrize("flat", [False, True])
def test_a_loop_with_its_own_masters_and_scale_follows_fp32(flat):
    model = fp16_utils.BN_convert_float(network().half())
    parameters, masters = fp16_utils.prep_param_lists(model, flat_master=flat)
    optimizer, losses = torch.optim.SGD(masters, 0.05, 0.9, weight_decay=1e-4), []
    scaler = fp16_utils.DynamicLossScaler()
    while len(losses) < 20:
        inputs, labels = batch(len(losses))
        loss = nn.functional.cross_entropy(model(inputs.half()).float(), labels)
        model.zero_grad()
        scaler.backward(loss)
        if not (overflow := scaler.has_overflow(parameters)):
            fp16_utils.model_grads_to_master_grads(parameters, masters, flat_master=flat)
            for master in masters:
                master.grad.data.mul_(1 / scaler.loss_scale)
            optimizer.step()
            fp16_utils.master_params_to_model_params(parameters, masters, flat_master=flat)
            losses.append(loss.detach())
        scaler.update_scale(overflow)
    assert 2**10 < scaler.cur_scale < 2**24 and len(masters) == (1 if flat else 6)
    assert_follows(torch.stack(losses), train(None), "O2")


def test_fp16_model_and_the_optimizers_groups():
    model = FP16Model(network())
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), 0.1), static_loss_scale=64)
    assert model(batch(0)[0]).dtype == torch.float16 and "network.0.weight" in model.state_dict()
    ((half,), (masters,), (full,)) = (
        optimizer.fp16_groups,
        optimizer.fp32_from_fp16_groups,
        optimizer.fp32_from_fp32_groups,
    )
    assert half[0] is model.network[0].weight and full[0] is model.network[1].weight
    torch.testing.assert_close(masters, [parameter.float() for parameter in half])
    assert optimizer.loss_scaler.loss_scale() == optimizer.loss_scaler.cur_scale == 64
    assert FP16Model(nn.Embedding(3, 2))(torch.tensor([1])).dtype == torch.float16


def test_masters_of_the_other_layout_are_refused():
    with pytest.raises(UserError, match="flat_master"):
        fp16_utils.master_params_to_model_params(*fp16_utils.prep_param_lists(network(), flat_master=True))


def test_fused_optimizers_have_apexs_defaults_and_refuse_the_rest():
    weights = [nn.Parameter(torch.ones(2))]
    adam = optimizers.FusedAdam(weights, bias_correction=True)
    assert adam.defaults.items() >= {"weight_decay": 0, "fused": True, "decoupled_weight_decay": True}.items()
    assert not optimizers.FusedAdam(weights, adam_w_mode=False).defaults["decoupled_weight_decay"]
    assert optimizers.FusedSGD(weights, 0.1, 0.9).defaults["momentum"] == 0.9
    assert isinstance(optimizers.FusedLAMB(weights), Lamb)
    with pytest.raises(UserError, match="bias_correction=False"):
        optimizers.FusedAdam(weights, bias_correction=False)


def test_fused_adam_resumes_apexs_state_in_another_memory_format():
    weight = nn.Parameter(torch.randn(2, 3, 2, 2))
    plain = torch.optim.AdamW([weight], 0.1, weight_decay=0.1)
    weight.grad = torch.randn_like(weight)
    plain.step()
    moved = nn.Parameter(weight.detach().clone(memory_format=torch.channels_last))
    fused = optimizers.FusedAdam([moved])
    averages = {name: value.clone() for name, value in plain.state[weight].items() if name != "step"}
    group = {"params": [0], "step": 1, "lr": 0.1, "weight_decay": 0.1, "bias_correction": True}
    fused.load_state_dict({"state": {0: averages}, "param_groups": [group]})
    moved.grad = weight.grad.clone(memory_format=torch.channels_last)
    plain.step(), fused.step()
    torch.testing.assert_close(moved, weight)
