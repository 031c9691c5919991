"""`dali-imagenet COMMAND`."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dali_imagenet.cli.messages import INTERRUPTED, USER_ERROR, report_once_per_node, show_log_messages
from dali_imagenet.utils.errors import UserError, did_you_mean

_COMMANDS = {
    "train": "train or evaluate a classifier",
    "demo": "draw a small dataset and train on it, with no download",
    "bench": "measure speed beside a peer",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        lines = "".join(f"  {name:8}{purpose}\n" for name, purpose in _COMMANDS.items())
        print(f"usage: dali-imagenet COMMAND [options]\n\n{lines}\nEach command takes --help.")
        return 0
    try:
        if command not in _COMMANDS:
            hint = did_you_mean(command, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
            raise UserError(f"Unknown command {command!r}.{hint}")
        with show_log_messages():
            return import_module(f"dali_imagenet.cli.{command}").main(arguments)
    except UserError as error:
        report_once_per_node(error)
        return USER_ERROR
    except KeyboardInterrupt:
        if "RANK" not in os.environ:
            print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
