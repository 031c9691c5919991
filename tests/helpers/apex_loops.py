"""Small loops in the style of apex's examples. Without options or a level, they run in plain fp32."""

import torch
from torch import nn

from dali_imagenet.apex import amp

LEVELS = [
    {"opt_level": "O0"},
    {"opt_level": "O1", "loss_scale": "128.0"},
    {"opt_level": "O2", "max_loss_scale": 1024},
    {"opt_level": "O3"},
    {"opt_level": "O3", "keep_batchnorm_fp32": "True", "loss_scale": 128},
]


def network(seed=0, batch_norm=True):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16) if batch_norm else nn.Identity(), nn.Tanh(), nn.Linear(16, 3)
    )


def batch(step, device="cpu"):
    inputs = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
    return inputs.to(device), inputs[:, :3].argmax(1).to(device)


def gradients(parameters):
    return torch.cat([parameter.grad.flatten().float() for parameter in parameters])


def train(options, device="cpu", fused=False):
    """Returns the losses."""
    model, losses = network().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4, fused=fused)
    if options:
        model, optimizer = amp.initialize(model, optimizer, **options)
    for step in range(20):
        inputs, labels = batch(step, device)
        losses.append(nn.functional.cross_entropy(model(inputs), labels))
        optimizer.zero_grad()
        with amp.scale_loss(losses[-1], optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    return torch.stack(losses).detach().cpu()


def gan(level, device="cpu"):
    """The generator's backward pass also leaves gradients in the critic, which `zero_grad` must remove."""
    models = critic, generator = network(0).to(device), network(1).append(nn.Linear(3, 6)).to(device)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.5) for model in models]
    if level:
        amp.initialize(list(models), optimizers, opt_level=level, num_losses=3)
        amp.load_state_dict(
            {f"loss_scaler{i}": {"loss_scale": 16.0 * 4**i, "unskipped": 0} for i in range(3)}
        )
    losses = []

    def judge(samples, sign, optimizer, loss_id):
        losses.append(nn.functional.softplus(sign * critic(samples)).mean())
        with amp.scale_loss(losses[-1], optimizer, loss_id=loss_id) as scaled:
            scaled.backward()

    for step in range(10):
        fake = generator(batch(100 + step, device)[0])
        critic.zero_grad()
        judge(batch(step, device)[0].abs(), -1, optimizers[0], 0)
        judge(fake.detach(), 1, optimizers[0], 1)
        optimizers[0].step()
        generator.zero_grad(set_to_none=False)
        judge(fake, -1, optimizers[1], 2)
        optimizers[1].step()
    return torch.stack(losses).detach().cpu()


def assert_follows(losses, fp32_losses, level):
    """fp16 rounds to about 1e-3."""
    difference = (losses - fp32_losses).abs().max()
    assert difference == 0 if level == "O0" else 0 < difference < 3e-3
