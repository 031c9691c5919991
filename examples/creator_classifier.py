"""An image classifier from creator functions. With more than one replica, it runs on Ray.

python examples/creator_classifier.py DIR [--replicas N] [--epochs N] [--gpu]
"""

import argparse
from pathlib import Path

import torch
from torchvision import datasets, transforms

from dali_imagenet import PyTorchTrainer
from dali_imagenet.models import create_model


def model_creator(config: dict) -> torch.nn.Module:
    classes, _ = datasets.folder.find_classes(config["data"] / "train")
    return create_model("resnet20", len(classes))


def data_creator(config: dict) -> tuple[datasets.ImageFolder, ...]:
    crops = {"train": transforms.RandomResizedCrop(32, (0.5, 1)), "val": transforms.Resize((32, 32))}
    return tuple(
        datasets.ImageFolder(config["data"] / split, transforms.Compose([crop, transforms.ToTensor()]))
        for split, crop in crops.items()
    )


def optimizer_creator(model: torch.nn.Module, config: dict) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9, weight_decay=1e-4)


def scheduler_creator(optimizer: torch.optim.Optimizer, config: dict) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["epochs"])


def make_trainer(config: dict, replicas: int = 1, gpu: bool = False) -> PyTorchTrainer:
    return PyTorchTrainer(
        model_creator,
        data_creator,
        optimizer_creator,
        torch.nn.CrossEntropyLoss,
        scheduler_creator,
        config=config,
        dataloader_config={"shuffle": True},
        num_replicas=replicas,
        use_gpu=gpu,
        scheduler_step_freq="epoch",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="holds class folders in train/ and val/")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    settings = {"data": args.data.absolute(), "lr": 0.02, "epochs": args.epochs}
    with make_trainer(settings, args.replicas, args.gpu) as trainer:
        for _ in range(args.epochs):
            stats = trainer.train(max_retries=2)
            accuracy = trainer.validate()["mean_accuracy"]
            print(f"epoch {stats['epoch']}: loss {stats['train_loss']:.3f}, accuracy {accuracy:.3f}")
        print("Saved", trainer.save("classifier.pth"))
