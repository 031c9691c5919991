"""`dali-imagenet data COMMAND`.

Each function imports the heavy modules that it needs, so that --help does not wait for torch.
"""

from collections.abc import Sequence

from dali_imagenet.cli.data import audit, check, downloads, pack
from dali_imagenet.cli.main import dispatch


def main(argv: Sequence[str]) -> int:
    commands = {
        "check": (check.main, "count a dataset's images, and find broken files and duplicates"),
        "audit": (audit.main, "find likely wrong labels, pictures of no class, duplicates and leaks"),
        "prepare": (downloads.prepare, "unpack ImageNet's official archives into class folders"),
        "import": (downloads.import_dataset, "turn MNIST, Fashion-MNIST or CIFAR into a pack"),
        "pack": (pack.pack, "write a dataset as a few large shards, perhaps resized"),
        "unpack": (pack.unpack, "write a lossless pack's image files out again"),
    }
    return dispatch("dali-imagenet data", commands, argv)
