"""Rules of the source that import-linter cannot express."""

import ast
import inspect
import re
from importlib import import_module

import pytest
from support import REPOSITORY, python

from dali_imagenet.utils import run_files

FOLDERS = ("dali_imagenet", "pipelines", "models", "utils")
FILES = sorted({path.resolve() for folder in FOLDERS for path in (REPOSITORY / folder).rglob("*.py")})
PUBLIC_MODULES = ("", ".apex", ".losses", ".models", ".optim", ".pipelines", ".utils")
PUBLIC_MODULES += (".apex.amp", ".apex.fp16_utils", ".apex.optimizers", ".apex.parallel")


def nodes(kind):
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.relative_to(REPOSITORY).as_posix(), node


def test_each_file_name_of_a_run_is_written_once():
    names = {value for name, value in vars(run_files).items() if name.isupper() and "." in value}
    places = [path for path, node in nodes(ast.Constant) if node.value in names]
    assert places == ["utils/run_files.py"] * len(names)


def test_only_the_config_package_derives_a_config():
    derives = re.compile(r"replace\((\w+\.)?(config|given)\b|\w*layers\.merge\(")
    places = {path for path, node in nodes(ast.Call) if derives.match(ast.unparse(node))}
    assert places == {"dali_imagenet/config/resolution.py"}


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_help_describes_every_public_argument(module):
    if module == ".pipelines":
        pytest.importorskip("nvidia.dali")
    package = import_module(f"dali_imagenet{module}")
    # An index is made by `of`, and an exception takes its message.
    for name in set(package.__all__) - {
        "DatasetIndex",
        "UserError",
        "ReduceOp",
        "clip_grad_norm",
        "multi_tensor_applier",
    }:
        if inspect.ismodule(public := getattr(package, name)):
            continue
        arguments = inspect.signature(public.__init__ if inspect.isclass(public) else public).parameters
        text = inspect.getdoc(public) or ""
        named = {a.name for a in arguments.values() if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)}
        undescribed = {a for a in named - {"self"} if not re.search(rf"\b{a}:", text)}
        assert text and not undescribed, (name, undescribed)


@pytest.mark.slow
def test_help_and_the_checking_of_flags_do_not_import_torch():
    program = """
import contextlib, sys
from dali_imagenet.cli.main import _COMMANDS, main
for command in _COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["train", "--recipe", "timm-a3", "--optimizer", "sdg"]) == 2
assert "torch" not in sys.modules
"""
    python("-c", program)
