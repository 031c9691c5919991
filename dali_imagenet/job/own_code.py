"""The user's own hooks, models and losses. A checkpoint may name them, but only the user can ask for them."""

import shlex
from dataclasses import replace

from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.engine.hook import Hook
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import call_checked, import_callable, is_import_path


def make_hook(path: str) -> Hook:
    hook = call_checked(import_callable(path, "--hooks"), f"The hook {path}")
    if not isinstance(hook, Hook):
        raise UserError(f"--hooks: {path} makes a {type(hook).__name__}. Derive it from dali_imagenet.Hook.")
    return hook


def without_unasked_code(config: Config, given: Config, origin: str) -> Config:
    """`config` has settings from the file `origin`, whose import paths would let it run code."""
    if config.evaluate:
        config = replace(config, hooks=given.hooks, loss=given.loss, bce_threshold=given.bce_threshold)
    unasked = []
    for name in ("arch", "loss", "hooks"):
        value = getattr(config, name)
        paths = value if name == "hooks" else [value] * is_import_path(value)
        if paths and value != getattr(given, name):
            unasked += [OPTIONS[name].flag, *paths]
    if unasked:
        raise UserError(
            f"{origin} names code to import, which only you may ask for. If you trust it, add: "
            f"{shlex.join(unasked)}"
        )
    return config
