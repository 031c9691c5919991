"""Creators that Ray's workers can import."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from dali_imagenet import PyTorchTrainer


def model_creator(config):
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # rank 0's weights must reach the others
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def image_model(num_classes):
    """The model sleeps while the file `slow` exists, so that a test has time to interrupt the run."""
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)]
    layers[0].register_forward_pre_hook(lambda *_: time.sleep(0.1 * Path("slow").exists()))
    return nn.Sequential(*layers)


def data_creator(config):
    features = torch.randn(95, 4, generator=torch.Generator().manual_seed(0))
    labels = features[:, :3].argmax(1)
    return TensorDataset(features[:64], labels[:64]), TensorDataset(features[64:], labels[64:])


def optimizer_creator(model, config):
    return torch.optim.SGD(model.parameters(), config.get("lr", 0.1), momentum=0.9)


def scheduler_creator(optimizer, config):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def loss_creator(config):
    """On the last rank, a file `die` ends the process, and a file `raise` raises."""

    def loss(output, target):
        if os.environ.get("RANK") == "1" and Path("die").exists():
            Path("die").unlink()
            os.kill(os.getpid(), 9)
        if os.environ.get("RANK") == "1" and Path("raise").exists():
            Path("raise").write_text(Path("raise").read_text() + "x")
            raise KeyError("the user's mistake")
        return nn.functional.cross_entropy(output, target)

    return loss


def plain_epoch(config, model, iterator, criterion, optimizer, scheduler):
    total = samples = 0
    for features, target in iterator:
        optimizer.zero_grad()
        (loss := criterion(model(features), target)).backward()
        optimizer.step()
        scheduler.step()
        total, samples = total + loss.item() * len(target), samples + len(target)
    return {"train_loss": total / samples, "note": "mine"}


def plain_validation(config, model, iterator, criterion, scheduler):
    right = torch.cat([model(features).argmax(1) == target for features, target in iterator])
    return {"mean_accuracy": right.float().mean()}


def trainer_from(**options):
    creators = (model_creator, data_creator, optimizer_creator, loss_creator, scheduler_creator)
    return PyTorchTrainer(**{**{creator.__name__: creator for creator in creators}, **options})


def weights(trainer):
    return trainer.get_model().state_dict()


def reference(epochs, sampler=None, batch_size=16, wrap=lambda model: model):
    """The same training as a plain PyTorch loop."""
    model, (train, _) = model_creator({}), data_creator({})
    wrapped, optimizer = wrap(model), optimizer_creator(model, {})
    scheduler, sampler = scheduler_creator(optimizer, {}), sampler and sampler(train)
    for epoch in range(epochs):
        if sampler:
            sampler.set_epoch(epoch)
        loader = torch.utils.data.DataLoader(train, batch_size, sampler=sampler)
        stats = plain_epoch({}, wrapped, loader, loss_creator({}), optimizer, scheduler)
    return model, stats


if __name__ == "__main__":  # under torchrun, with torch's own DDP
    torch.distributed.init_process_group("gloo")
    trained, _ = reference(3, torch.utils.data.DistributedSampler, 8, nn.parallel.DistributedDataParallel)
    torch.save(trained.state_dict(), f"torchrun-{os.environ['RANK']}.pth")
    torch.distributed.destroy_process_group()
