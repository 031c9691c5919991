"""Commands that are made of further commands."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from keyword import iskeyword

from dali_imagenet.utils.errors import UserError, did_you_mean


def run_command(program: str, package: str, purposes: Mapping[str, str], argv: Sequence[str]) -> int:
    """Call `main` in the module of `package` that the first argument names."""
    command, *arguments = argv or ["--help"]
    if command in ("-h", "--help"):
        lines = "".join(f"  {name:9}{purpose}\n" for name, purpose in purposes.items())
        print(f"usage: {program} COMMAND [options]\n\n{lines}\nEach command takes --help.")
        return 0
    if command not in purposes:
        hint = did_you_mean(command, purposes) or f" The commands are {', '.join(purposes)}."
        raise UserError(f"Unknown command {command!r}.{hint}")
    return import_module(f"{package}.{command}{'_' * iskeyword(command)}").main(arguments)
