"""`dali-imagenet COMMAND`."""

import sys
from collections.abc import Sequence

from dali_imagenet.cli.choosing import run_command
from dali_imagenet.cli.output import INTERRUPTED, USER_ERROR, report_once_per_node
from dali_imagenet.launch.console import show_log_messages
from dali_imagenet.launch.environment import is_launched
from dali_imagenet.utils.errors import UserError

_COMMANDS = {
    "train": "train or evaluate a classifier",
    "recipes": "list the published settings that train can take by name",
    "plot": "draw the curves of one run or several",
    "predict": "name the classes of images",
    "export": "write a model as plain weights and ONNX",
    "openset": "score how well a model rejects classes that it was not trained on",
    "demo": "draw a small dataset and train on it, with no download",
    "doctor": "check this machine before a long run, and suggest flags",
    "data": "check, prepare, import or pack a dataset",
    "bench": "measure speed beside a peer",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with show_log_messages():
            return run_command(
                "dali-imagenet", "dali_imagenet.cli", _COMMANDS, sys.argv[1:] if argv is None else argv
            )
    except UserError as error:
        report_once_per_node(error)
        return USER_ERROR
    except KeyboardInterrupt:
        if not is_launched():
            print("\nInterrupted.", file=sys.stderr)
        return INTERRUPTED
