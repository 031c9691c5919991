"""`dali-imagenet data COMMAND`."""

from collections.abc import Sequence

from dali_imagenet.cli.choosing import run_command

_COMMANDS = {
    "check": "count a dataset's images, and find broken files and duplicates",
    "prepare": "unpack ImageNet's official archives into class folders",
    "import": "turn MNIST, Fashion-MNIST or CIFAR into a pack",
    "pack": "write a dataset as memory-mapped shards, perhaps resized",
}


def main(argv: Sequence[str]) -> int:
    return run_command("dali-imagenet data", __name__, _COMMANDS, argv)
