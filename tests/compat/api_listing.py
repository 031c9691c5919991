"""List the public API of the `dali_imagenet` that Python finds, and compare two listings.

To pin a release, unpack it and run:

    PYTHONPATH=RELEASE python tests/compat/api_listing.py tests/fixtures/api-COMMIT.json

A listing maps each item to its properties. Annotations and the modules that define things are left out.
"""

import argparse
import dataclasses
import inspect
import io
import json
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from PIL import Image

import dali_imagenet
from dali_imagenet import Config, Hook, Trainer, UserError, apex, gradient_sync, models, pipelines, utils

PROGRAM = "dali-imagenet"
PACKAGES = [dali_imagenet, apex, models, pipelines, utils]
PACKAGES += [module for name in apex.__all__ if hasattr(module := getattr(apex, name), "__all__")]
# The docs name these too.
OTHER_PATHS = ["dali_imagenet.apex.amp.scale_loss", "dali_imagenet.utils.logger.Logger"]
# Users get these objects, but their classes are internal. So only the documented members are public.
DOCUMENTED_MEMBERS = {
    "phase": ["batch", "figures", "name", "result", "uses_ema"],
    "phase.result": ["loss", "output"],
    "trainer.world": ["rank", "size"],
    "train_loader()": ["__len__", "bad_files", "classes", "epoch", "path"],
    "val_loader()": ["__iter__", "__len__", "bad_files", "classes", "epoch", "path"],
}
SPECIAL_METHODS = ("__enter__", "__exit__", "__iter__", "__len__")
# A later version may add to these lists.
EXTENSIBLE = ("aliases", "bases", "choices", "keys", "keywords", "settings")


def list_api():
    listing = {**_names(), **_objects(), **_creator_results(), **_settings(), **_recipes(), **_command([])}
    return json.loads(json.dumps(listing))


def breaking_changes(released, current):
    """A line for each change that could break a user's code or command."""
    changes = []
    for item, old in released.items():
        if item not in current:
            changes.append(f"{item} is gone")
        else:
            changes += [f"{item}: {change}" for change in _item_changes(old, current[item])]
    for item in current.keys() - released.keys():
        if current[item].get("required") and item.rpartition(" ")[0] in released:
            changes.append(f"{item} is new and required")
    return changes


def _item_changes(old, new):
    for name in sorted(old.keys() | new.keys()):
        before, now = old.get(name), new.get(name)
        if name == "accepts":  # read from --help; the test gives these values to Config instead
            continue
        if name == "required" and not now:
            continue
        if name == "choices" and not (before and now):  # no choices means any value
            if now:
                yield f"takes only {now}"
        elif name in EXTENSIBLE:
            yield from (
                f"{value} is gone from its {name}" for value in before or () if value not in (now or ())
            )
        elif name == "parameters" and None not in (before, now):
            yield from _parameter_changes(before, now)
        elif before != now:
            yield f"{name} was {before}, and is {now}"


def _parameter_changes(old, new):
    before, now = _parse_parameters(old), _parse_parameters(new)
    for name, (position, has_keyword, default) in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        new_position, still_has_keyword, new_default = now[name]
        if position not in (None, new_position):
            yield f"{name} has moved from position {position}"
        if has_keyword and not still_has_keyword:
            yield f"{name} is no longer a keyword"
        if default not in (None, new_default):
            yield f"the default of {name} was {default}, and is {new_default or 'gone'}"
    for name, (_, _, default) in now.items():
        if name not in before and default is None and not name.startswith("*"):
            yield f"{name} is new and required"


def _parse_parameters(words):
    """(position, whether it can be given by keyword, default) by name."""
    parameters, is_positional = {}, True
    for word in words:
        name, _, default = word.partition("=")
        if name == "/":
            parameters = {name: (position, False, value) for name, (position, _, value) in parameters.items()}
        elif name.startswith("*"):
            is_positional = False
            if name != "*":
                parameters["**kwargs" if name.startswith("**") else "*args"] = (None, False, None)
        else:
            parameters[name] = (len(parameters) if is_positional else None, True, default or None)
    return parameters


def describe(value):
    """A callable's parameters, as Python writes them. Anything else only has to exist."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return {}
    words, previous = [], None
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name == "self":
            continue
        if previous == parameter.POSITIONAL_ONLY != parameter.kind:
            words.append("/")
        if parameter.kind == parameter.KEYWORD_ONLY and previous not in (
            parameter.kind,
            parameter.VAR_POSITIONAL,
        ):
            words.append("*")
        words.append(str(parameter.replace(annotation=parameter.empty)))
        previous = parameter.kind
    return {"parameters": [*words, "/"] if previous == inspect.Parameter.POSITIONAL_ONLY else words}


def _is_ours(kind):
    return kind.__module__.startswith("dali_imagenet")


def _is_public(name):
    return not name.startswith("_") or name in SPECIAL_METHODS


def _names():
    listing = {}
    for package in PACKAGES:
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            listing |= _class(path, value) if inspect.isclass(value) else {path: describe(value)}
    for path in OTHER_PATHS:
        try:
            listing[path] = describe(resolve_name(path))
        except (AttributeError, ImportError):
            continue
    return listing | _names_in_a_clone()


def _class(path, kind):
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    bases = [
        base.__name__ for own in ours for base in own.__bases__ if not _is_ours(base) and base is not object
    ]
    has_signature = kind is not Config and any("__init__" in vars(base) for base in ours)
    listing = {path: {**(describe(kind) if has_signature else {}), **({"bases": bases} if bases else {})}}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in sorted({*fields, *(name for base in ours for name in vars(base) if _is_public(name))}):
        listing[f"{path}.{name}"] = describe(getattr(kind, name, None))
    return listing


def _names_in_a_clone():
    """`from utils import Logger` and the like must give the same objects as the full names."""
    listing, clone = {}, Path(dali_imagenet.__file__).parent.parent
    for package in (models, pipelines, utils):
        short_name = package.__name__.rpartition(".")[2]
        with mock.patch.object(sys, "path", [str(clone), *sys.path]):
            short = import_module(short_name)
        del sys.modules[short_name]
        for name in package.__all__:
            if getattr(short, name, None) is getattr(package, name):
                listing[f"from {short_name} import {name}"] = {}
    return listing


class _KeepPhase(Hook):
    def on_phase_end(self, trainer, phase):
        self.phase = phase


def _objects():
    """Attributes and results that only an instance shows."""
    model, hook = torch.nn.Linear(2, 2), _KeepPhase()
    batches = [(torch.zeros(2, 2), torch.arange(2))]
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), 0.1), batches, batches, hooks=[hook])
    listing = {
        "trainer.fit()[0]": {"keys": list(trainer.fit(1)[0])},
        "trainer.train_epoch()": {"keys": list(trainer.train_epoch())},
        "trainer.validate()": {"keys": list(trainer.validate())},
        "trainer.state_dict()": {"keys": list(trainer.state_dict())},
        "phase.figures[...]": {"keys": list(getattr(hook.phase, "figures", ()))},
    }
    fp16_optimizer = apex.FP16_Optimizer(torch.optim.SGD(model.parameters(), 0.1), verbose=False)
    listing["FP16_Optimizer.state_dict()"] = {"keys": list(fp16_optimizer.state_dict())}
    with TemporaryDirectory() as scratch, utils.Logger(Path(scratch, "log.txt")) as logger:
        split = Path(scratch, "images")
        (split / "only").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(split / "only/0.png")
        options = {"backend": "torch", "index_cache": Path(scratch, "cache")}
        handed_out = {
            "phase": hook.phase,
            "phase.result": hook.phase.result,
            "trainer.world": trainer.world,
            "train_loader()": pipelines.train_loader(split, 1, 8, **options),
            "val_loader()": pipelines.val_loader(split, 1, 8, 8, **options),
        }
        for owner, names in DOCUMENTED_MEMBERS.items():
            for name in names:
                if hasattr(handed_out[owner], name):
                    listing[f"{owner}.{name}"] = describe(getattr(handed_out[owner], name))
    instances = {
        "dali_imagenet.Trainer": trainer,
        "dali_imagenet.apex.DistributedDataParallel": apex.DistributedDataParallel(model),
        "dali_imagenet.apex.FP16_Optimizer": fp16_optimizer,
        "dali_imagenet.models.Network": models.Network(num_classes=2),
        "dali_imagenet.utils.AverageMeter": utils.AverageMeter(),
        "dali_imagenet.utils.Logger": logger,
    }
    for path, instance in instances.items():
        names = instance._modules if isinstance(instance, torch.nn.Module) else vars(instance)
        listing |= {f"{path}.{name}": {} for name in names if _is_public(name)}
    return listing


def _creator_results():
    dataset = torch.utils.data.TensorDataset(torch.zeros(2, 2), torch.arange(2))
    with dali_imagenet.PyTorchTrainer(
        lambda config: torch.nn.Linear(2, 2),
        lambda config: (dataset, dataset),
        lambda model, config: torch.optim.SGD(model.parameters(), 0.1),
        torch.nn.CrossEntropyLoss,
    ) as trainer:
        return {
            "PyTorchTrainer.train()": {"keys": sorted(trainer.train())},
            "PyTorchTrainer.validate()": {"keys": sorted(trainer.validate())},
        }


def _config_values(config):
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def _settings():
    defaults = _config_values(Config())
    listing = {f"dali_imagenet.Config.{name}": {"default": repr(value)} for name, value in defaults.items()}
    for action in _parser_or_output(["train", "--help"])._actions:
        shown = action.choices or str(action.metavar).split("|")
        if action.dest in defaults and len(shown) > 1:
            listing[f"dali_imagenet.Config.{action.dest}"]["accepts"] = [
                word for word in shown if word != "X"
            ]
    keywords = []
    for name, value in defaults.items():
        try:
            gradient_sync(**{name: value})
        except (TypeError, UserError):
            continue
        keywords.append(name)
    return listing | {"gradient_sync(**settings)": {"keywords": keywords}}


def _output_of(arguments):
    """Run `python -m dali_imagenet` in this process, and return what it prints."""
    with (
        mock.patch.object(sys, "argv", [PROGRAM, *arguments]),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        runpy.run_module("dali_imagenet", run_name="__main__")
    return output.getvalue()


def _recipes():
    listing, defaults = {}, _config_values(Config())
    for recipe in re.findall(r"^[\w-]+$", _output_of(["recipes"]), re.MULTILINE):
        values = _config_values(Config(recipe=recipe)) | {"recipe": None}
        settings = [f"{name}={value!r}" for name, value in values.items() if value != defaults[name]]
        listing[f"recipe {recipe}"] = {"settings": settings}
    return listing


class _Parsing(BaseException):
    pass


def _parser_or_output(arguments):
    """The parser that a command would use. A group of commands has none, and prints their list."""

    def intercept(parser, *_, **__):
        raise _Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", intercept):
        try:
            return _output_of(arguments)
        except _Parsing as parsing:
            return parsing.args[0]


def _command(words):
    command, found = " ".join([PROGRAM, *words]), _parser_or_output([*words, "--help"])
    listing = {command: {}}
    if isinstance(found, str):
        for name in re.findall(r"^  ([a-z][\w-]*) ", found, re.MULTILINE):
            listing |= _command([*words, name])
        return listing
    positionals = [action for action in found._actions if not action.option_strings]
    for number, action in enumerate(positionals, start=1):
        listing[f"{command} #{number}"] = _argument(action)
    for action in found._actions:
        for flag in action.option_strings:
            aliases = [other for other in action.option_strings if other != flag]
            listing[f"{command} {flag}"] = _argument(action) | ({"aliases": aliases} if aliases else {})
    return listing


def _argument(action):
    properties = {
        "nargs": action.nargs,
        "default": None if action.default in (None, argparse.SUPPRESS) else repr(action.default),
        "const": action.const if action.nargs == "?" else None,
        "choices": action.choices and list(action.choices),
        "repeatable": isinstance(action, argparse._AppendAction) or None,
        "required": action.required or None,
    }
    return {name: value for name, value in properties.items() if value is not None}


def _without_repeated_aliases(listing):
    """One line for a flag and its aliases is enough."""
    kept = {}
    for item, properties in listing.items():
        command = item.rpartition(" ")[0]
        if not any(f"{command} {alias}" in kept for alias in properties.get("aliases", ())):
            kept[item] = properties
    return kept


if __name__ == "__main__":
    items = _without_repeated_aliases(list_api()).items()
    lines = ",\n".join(f"{json.dumps(item)}: {json.dumps(properties)}" for item, properties in items)
    Path(sys.argv[1]).write_text(f"{{\n{lines}\n}}\n")
    print(f"Listed {len(items)} items of {Path(dali_imagenet.__file__).parent}.")
