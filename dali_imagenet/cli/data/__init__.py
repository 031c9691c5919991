"""`dali-imagenet data COMMAND`."""

from collections.abc import Sequence

from dali_imagenet.cli.choosing import run_command

_COMMANDS = {"pack": "write a dataset as memory-mapped shards, perhaps resized"}


def main(argv: Sequence[str]) -> int:
    return run_command("dali-imagenet data", __name__, _COMMANDS, argv)
