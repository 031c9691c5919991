"""`dali-imagenet bench COMMAND`."""

from collections.abc import Sequence

from dali_imagenet.cli.choosing import run_command

_COMMANDS = {
    "loader": "our loaders and packs beside NVIDIA's stock CPU pipeline and torchvision's",
    "step": "our training step beside plain PyTorch loops",
    "comm": "each way of sending gradients, over the real link between the ranks",
}


def main(argv: Sequence[str]) -> int:
    arguments = list(argv)
    named = next((word for word in reversed(arguments) if word in _COMMANDS), None)
    if named and arguments[0] not in _COMMANDS:  # flags may come before the name
        del arguments[-1 - arguments[::-1].index(named)]
        arguments.insert(0, named)
    return run_command("dali-imagenet bench", __name__, _COMMANDS, arguments)
