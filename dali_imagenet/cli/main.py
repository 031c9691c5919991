"""`dali-imagenet COMMAND`."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module

from dali_imagenet.cli.output import Command, run_command
from dali_imagenet.utils.errors import UserError, did_you_mean

_COMMANDS = {
    "train": "train or evaluate a classifier",
    "evaluate": "score any model on test sets, such as ImageNet-V2, A, R and C",
    "probe": "rank backbones by the linear and k-NN accuracy of their frozen features",
    "recipes": "list the published settings that train can take by name",
    "plot": "draw the curves of one run or several",
    "compare": "show the results of runs beside the settings that differ",
    "predict": "name the classes of images",
    "export": "write a model as plain weights and ONNX",
    "openset": "score how well a model rejects classes that it was not trained on",
    "demo": "generate a small dataset and train on it, with no download",
    "doctor": "check this machine before a long run, and suggest flags",
    "data": "check, prepare, import or pack a dataset",
    "bench": "compare our speed with other loaders and training loops",
}


def main(argv: Sequence[str] | None = None) -> int:
    commands = {name: (partial(_import_and_run, name), summary) for name, summary in _COMMANDS.items()}
    return run_command(partial(dispatch, "dali-imagenet", commands), sys.argv[1:] if argv is None else argv)


def dispatch(program: str, commands: Mapping[str, tuple[Command, str]], argv: Sequence[str]) -> int:
    """Run the command that the first argument names. `commands` maps names to (function, summary)."""
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help"):
        lines = "".join(f"  {known:10}{summary}\n" for known, (_, summary) in commands.items())
        print(f"usage: {program} COMMAND [options]\n\n{lines}\nEach command takes --help.")
        return 0
    if name not in commands:
        hint = did_you_mean(name, commands) or f" The commands are {', '.join(commands)}."
        raise UserError(f"Unknown command {name!r}.{hint}")
    command, _ = commands[name]
    return command(arguments)


def _import_and_run(name: str, argv: Sequence[str]) -> int:
    try:
        return import_module(f"dali_imagenet.cli.{name}").main(argv)
    except RuntimeError as error:
        if "Could not determine home directory" not in str(error):  # pathlib has no class for it
            raise
        raise UserError(
            "A path starts with ~, but that home folder is not known. Give the full path, or set HOME."
        ) from error
