"""Finding code by name: registries, import paths, lazy exports and optional packages."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from dali_imagenet.utils.errors import UserError, did_you_mean
from dali_imagenet.utils.installing import extra_command

_IMPORT_PATH = re.compile(
    r"(?P<module>[^:(]+(?=:)|[\w.]+(?=\.))[:.](?P<name>[\w.]+)(?P<call>\(.*\))?", re.DOTALL
)

TRANSFORMERS = "hf-transformers:"  # before a type of model. "transformers:" would be an import path.
_MODEL_PREFIXES = ("timm:", "hf-hub:", "hf_hub:", "local-dir:", TRANSFORMERS)

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """Factories by name. `kind`, such as "optimizer", is for messages."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    def register(self, name: str) -> Callable[[Factory], Factory]:
        if not isinstance(name, str):
            raise UserError(f'Give the {self._kind} a name, as in @register_{self._kind}("name").')

        def add(factory: Factory) -> Factory:
            self[name] = factory
            return factory

        return add

    def build(self, name: str, settings: Mapping[str, Any], *arguments: Any) -> Any:
        """Call a factory with `arguments`, and with each of `settings` that its signature names."""
        wanted = {key: settings[key] for key in self.parameters(name)[len(arguments) :] if key in settings}
        return call_checked(partial(self[name], *arguments), f"The {self._kind} {name}", **wanted)

    def parameters(self, name: str) -> list[str]:
        return list(inspect.signature(self[name]).parameters)


def is_import_path(text: str) -> bool:
    """Whether it has the form `package.module:Name`, `package.module.Name` or `file.py:Name`."""
    return bool(_IMPORT_PATH.fullmatch(text)) and not text.startswith(_MODEL_PREFIXES)


def import_callable(path: str, flag: str) -> partial[Any]:
    """Import a class or function, and bind any literal arguments, as in `my.hooks:Notify(every=5)`."""
    found, match = _import_name(path, flag)
    if not callable(found):
        raise UserError(f"{flag}: {path} is a {type(found).__name__}, not a class or a function.")
    try:
        call = ast.parse(f"f{match['call'] or '()'}", mode="eval").body
        if not isinstance(call, ast.Call):
            raise SyntaxError(path)
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return partial(found, *map(ast.literal_eval, call.args), **named)
    except (SyntaxError, ValueError):
        raise UserError(
            f"{flag}: the arguments of {path} must be Python literals, as in (a=1, b='x')."
        ) from None


def import_instance(path: str, flag: str) -> Any:
    """Import an object. A class is instantiated, and a function that needs no argument is called."""
    found, _ = _import_name(path, flag)
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    bound = import_callable(path, flag)
    parameters = inspect.signature(bound).parameters.values()
    if inspect.isfunction(found) and any(parameter.default is parameter.empty for parameter in parameters):
        return bound
    return call_checked(bound, f"{flag}: {path}")


def _import_name(path: str, flag: str) -> tuple[Any, re.Match[str]]:
    if not (match := _IMPORT_PATH.fullmatch(path)):
        raise UserError(f"{flag} takes an import path such as my_package.module:Name, not {path!r}.")
    found: Any = _import_module(match["module"], flag)
    for name in match["name"].split("."):
        if not hasattr(found, name):
            hint = did_you_mean(name, [known for known in dir(found) if not known.startswith("_")])
            raise UserError(f"{flag}: {match['module']} has no {match['name']}.{hint}")
        found = getattr(found, name)
    return found, match


def call_checked(function: Callable[..., Any], what: str, **arguments: Any) -> Any:
    """Call `function`. Arguments that do not fit raise UserError, and other errors keep their traceback."""
    try:
        inspect.signature(function).bind(**arguments)
    except (TypeError, ValueError) as error:
        shown = ", ".join(f"{name}={value}" for name, value in arguments.items())
        call = f"called with {shown}" if shown else "called"
        raise UserError(f"{what} cannot be {call}: {error}.") from None
    return function(**arguments)


def lazy_exports(package: str, **modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `modules` says where each public name is defined.

    A name is imported on first use, so that `--help` does not wait for torch.
    """

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    # Only those in `__all__` are listed: `help` fetches each, and the others need an optional package.
    return get, lambda: sorted({*vars(sys.modules[package]), *sys.modules[package].__all__})


def _import_module(name: str, flag: str) -> ModuleType:
    if name.endswith(".py"):
        return _import_file(Path(name).expanduser().resolve(), flag)
    if str(Path.cwd()) not in sys.path:  # an installed command does not search the current folder
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, TypeError) as error:
        raise UserError(f"{flag}: cannot import {name} ({error}). Is its folder on PYTHONPATH?") from None


def _import_file(path: Path, flag: str) -> ModuleType:
    name = re.sub(r"\W", "_", str(path))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not (path.is_file() and spec and spec.loader):
            raise UserError(f"{flag}: there is no file {path}.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def require(package: str, purpose: str, extra: str) -> None:
    """Raise UserError if an optional dependency is missing, with the command that installs its extra."""
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{purpose} needs {package}: {extra_command(extra)}")
