"""What the host asks of a GPU for each step or batch of 256, in steady state, as JSON.

tests/cuda_sim/run --dry python tests/cuda_sim/launches.py [NAME...]
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pretend
import torch
from PIL import Image
from torch import nn
from torchvision.models.resnet import BasicBlock

from dali_imagenet import Hook, Trainer
from dali_imagenet.config.options import Config
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.models import create_model, fuse_model
from dali_imagenet.optim.registry import make_optimizer
from dali_imagenet.pipelines import Augmentation, train_loader
from dali_imagenet.pipelines.augment.executor import AugmentExecutor
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.torch_backend import cuda

BATCH, STEPS, WARM_UP = 256, 8, 5


def step(arch="resnet18", optimizer="sgd", precision="fp16", fuse=False, **options):
    class Counting(Hook):
        def on_step(self, trainer, phase):
            if trainer.step == WARM_UP:
                self.before = pretend.counts()
            if trainer.step == WARM_UP + STEPS:
                self.counted = pretend.since(self.before, STEPS)

    model = create_model(arch).to("cuda", memory_format=torch.channels_last)
    if fuse:
        fuse_model(model)
    images = torch.empty(BATCH, 3, 224, 224, device="cuda", memory_format=torch.channels_last)
    batches = [(images, torch.zeros(BATCH, dtype=torch.long, device="cuda"))] * (WARM_UP + STEPS)
    options |= {"precision": precision, "schedule": lambda at: 0.1 / (1 + at), "hooks": [Counting()]}
    trainer = Trainer(model, make_optimizer(Config(optimizer=optimizer), model), batches, **options)
    trainer.train_epoch()
    return trainer.hooks[0].counted


def compiled_step(mode, cuda_graph):
    """Compiled code asserts that each convolution gives the strides that cuDNN would."""
    torch._inductor.config.shape_padding = False  # it would time matrix products
    with mock.patch("dali_imagenet.models.registry.find_architecture") as found:
        layers = [nn.Conv2d(3, 8, 3, 8), BasicBlock(8, 8)] if cuda_graph else []
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 if cuda_graph else 3, 10)]
        found.return_value.build.return_value = nn.Sequential(*layers)
        return step(precision="fp32", compile=mode, cuda_graph=cuda_graph)


@contextmanager
def photographs():
    with tempfile.TemporaryDirectory() as temporary:
        Image.new("RGB", (160, 120)).save(Path(temporary, "0.jpg"))
        yield DatasetIndex.of(
            Path(temporary),
            ["a"],
            ["0.jpg"] * 3 * BATCH,
            np.tile((160, 120), (3 * BATCH, 1)),
            [0] * 3 * BATCH,
        )


def loader(backend, **options):
    def undecoded(contents, device):
        return [torch.empty(3, 120, 160, dtype=torch.uint8, device=device) for _ in contents]

    with photographs() as index, mock.patch.object(cuda, "decode_jpegs", undecoded):
        batches = train_loader(index, BATCH, device="cuda", dtype=torch.float16, backend=backend, **options)
        list(batches.epoch(0))
        before, device_syncs = pretend.counts(), pretend.device_syncs()
        count = sum(1 for _ in batches.epoch(1))
        return {**pretend.since(before, count), "device_syncs": pretend.device_syncs() - device_syncs}


def augmentation(triton, policy="randaugment", **more):
    settings = Augmentation(auto_augment=policy, random_erase=0.25, **more)
    stage = AugmentExecutor(lambda _: None, OutputSpec(224, dtype=torch.float16), settings, 0, triton)
    images = torch.empty(BATCH, 224, 224, 3, dtype=torch.uint8, device="cuda").permute(0, 3, 1, 2)
    stage.apply(images, 0, np.arange(BATCH))
    before = pretend.counts()
    stage.apply(images, 1, np.arange(BATCH))
    return pretend.since(before)


CASES = {
    "step": partial(step, cuda_graph=True),
    "step, bf16": partial(step, precision="bf16", cuda_graph=True),
    "step, LAMB and EMA": lambda: step(optimizer="lamb", clip_grad=1, ema=ModelEma(0.9), cuda_graph=True),
    "step, fused": partial(step, fuse=True, cuda_graph=True),
    "step, eager": step,
    "step, fused and eager": partial(step, fuse=True),
    "compiled step": partial(compiled_step, "default", True),
    "compiled step, Inductor's graphs": partial(compiled_step, "cudagraphs", False),
    "torch loader": partial(loader, "torch"),
    "torch loader, without Triton": partial(loader, "torch", triton=False),
    "DALI loader": partial(loader, "dali"),
    "RandAugment": partial(augmentation, True),
    "3-Augment": partial(augmentation, True, "3augment", color_jitter=0.3, erase_mode="pixel", erase_count=3),
    "RandAugment, without Triton": partial(augmentation, False),
}

if __name__ == "__main__":
    print(json.dumps({name: CASES[name]() for name in sys.argv[1:] or CASES}, indent=1))
