"""Models in the Hugging Face Hub's format: their names, their download, and reading their files.

A repository is on the Hub (`hf-hub:OWNER/NAME`, with an optional `@REVISION`) or in a folder
(`local-dir:PATH`). Only its JSON files and its weights are read, so none of its code can run.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.hub_config import (
    CONFIG,
    PROCESSOR,
    WEIGHTS,
    is_of_transformers,
    read_config,
    with_config,
)
from dali_imagenet.checkpoint.layouts import Layout
from dali_imagenet.checkpoint.schema import Checkpoint, read_checkpoint
from dali_imagenet.utils.errors import UserError, first_line, shortened

HUB, LOCAL = "hf-hub:", "local-dir:"

_SHARD_LIST = ".index.json"
_WEIGHT_FILES = (WEIGHTS, WEIGHTS + _SHARD_LIST, "pytorch_model.bin", "pytorch_model.bin" + _SHARD_LIST)
_WEIGHT_SUFFIX = re.compile(r"\.(pth?|tar|ckpt|pkl|bin|safetensors)$")
_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^:]+)?", re.ASCII)


class UnavailableError(UserError):
    """A repository, or a file of it, cannot be had."""


class _NoSuchFileError(UnavailableError):
    """The repository may have the same thing under another name."""


def is_file_name(name: str) -> bool:
    return bool(_WEIGHT_SUFFIX.search(name))


def repository_name(name: str | None) -> str | None:
    """The name with its prefix and an absolute path, or None if it is not a repository's.

    Without a prefix, it is a folder that has a model's config.json, or else OWNER/NAME. That is not taken for
    the Hub's if OWNER is a folder here, so a mistyped runs/flowers is never sent anywhere.
    """
    if not name:
        return None
    name = re.sub(r"^(timm:)?hf[-_]hub:", HUB, name).replace(f"timm:{LOCAL}", LOCAL)
    if name.startswith(HUB):
        return name
    path = Path(name.removeprefix(LOCAL)).expanduser()
    if name.startswith(LOCAL) or read_config(path / CONFIG):
        return f"{LOCAL}{path.absolute()}"
    if _OWNER_AND_NAME.fullmatch(name) and not is_file_name(name) and not Path(path.parts[0]).exists():
        return f"{HUB}{name}"
    return None


def read_repository(name: str, with_weights: bool = True) -> Checkpoint:
    """`name` is from `repository_name`, and may be that of one file in a folder. Call it on one rank."""
    path = Path(name.removeprefix(LOCAL))
    named_file = path if name.startswith(LOCAL) and path.is_file() else None
    folder = f"{LOCAL}{path.parent}" if named_file else name
    config_file = _file(folder, CONFIG)
    config = read_config(config_file)
    if config is None:
        raise UserError(f"The {CONFIG} of {name} describes no model of timm's or of transformers'.")
    if is_of_transformers(config):
        with suppress(_NoSuchFileError):
            _file(folder, PROCESSOR)  # into the same folder
    if not with_weights:
        return Checkpoint(name, {}, layout=with_config(Layout({}), config_file, name))
    file = named_file or _weights_file(name, config)
    if not file.name.endswith(_SHARD_LIST):
        source = read_checkpoint(file, origin=name)
        if source.is_described or source.layout.config_file:
            return source
        weights = source.weights
    else:
        weights = {}
        for shard in _shard_names(file, name):
            weights |= read_checkpoint(_file(folder, shard), lazily=True).weights
    layout = with_config(Layout(weights), config_file, name)
    return Checkpoint(name, layout.weights, layout=layout)


def _weights_file(name: str, config: dict[str, Any]) -> Path:
    own = config.get("pretrained_cfg", config).get("hf_hub_filename")
    candidates = [own, *_WEIGHT_FILES] if own and name.startswith(HUB) else _WEIGHT_FILES
    errors = []
    for candidate in candidates:
        try:
            return _file(name, candidate)
        except _NoSuchFileError as error:
            errors.append(error)
    if name.startswith(HUB):
        raise errors[0]
    files = sorted(path for path in Path(name.removeprefix(LOCAL)).iterdir() if is_file_name(path.name))
    if len(files) != 1:
        raise UnavailableError(
            f"{name} has no {WEIGHTS}, and {len(files)} other files of weights. Name the file that you mean."
        )
    return files[0]


def _shard_names(shard_list: Path, name: str) -> list[str]:
    try:
        return sorted(set(json.loads(shard_list.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"The {shard_list.name} of {name} is damaged.") from None


def _file(name: str, file: str) -> Path:
    if not isinstance(file, str) or Path(file).name != file:
        raise UserError(f"{name} names a file outside its folder: {shortened(file)}.")
    if name.startswith(LOCAL):
        path = Path(name.removeprefix(LOCAL), file)
        if not path.is_file():
            raise _NoSuchFileError(f"There is no {path}.")
        return path
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.removeprefix(HUB).partition("@")
    try:
        with explain_hub_errors(name.removeprefix(HUB), file):
            return Path(hf_hub_download(repository, file, revision=revision or None))
    except UserError:
        raise
    except Exception as error:  # a full disk, a bad token, or a connection that broke in mid-file
        raise UnavailableError(f"Cannot download the {file} of {repository}: {first_line(error)}") from error


@contextmanager
def explain_hub_errors(name: str, file: str) -> Iterator[None]:
    """Turn what huggingface_hub raises into one message that says what to do."""
    from huggingface_hub import constants, errors

    repository = name.partition("@")[0]
    elsewhere = f"run `hf download {repository} --local-dir DIR` where the Hub can be reached, and name DIR"
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    retries = logging.getLogger("huggingface_hub.utils._http")  # it would report each one
    level = retries.level
    retries.setLevel(logging.ERROR)
    try:
        yield
    except errors.HFValidationError:
        raise UserError(
            f"{shortened(name)} is not a name on the Hugging Face Hub, which is OWNER/NAME."
        ) from None
    except errors.GatedRepoError:
        raise UnavailableError(
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, and {log_in}."
        ) from None
    except errors.RevisionNotFoundError:
        raise UnavailableError(f"{repository} has no revision {name.partition('@')[2]}.") from None
    except errors.RepositoryNotFoundError:
        raise UnavailableError(
            f"The Hugging Face Hub has no model {name}. Check the name. If it is private, {log_in}."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        problem = f"The {file} of {name} is not in the cache"
        if constants.HF_HUB_OFFLINE:
            raise _NoSuchFileError(
                f"{problem}, and HF_HUB_OFFLINE is set. Unset it, or {elsewhere}."
            ) from None
        cause = error.__cause__ or error
        if getattr(getattr(cause, "response", None), "status_code", None) in (403, 404):
            raise _NoSuchFileError(
                f"{problem}, and the Hugging Face Hub refuses it. Check the name, and that your token may "
                "read it."
            ) from None
        raise UnavailableError(
            f"{problem}, and the Hugging Face Hub cannot be reached ({first_line(cause)}). Try again, or "
            f"{elsewhere}."
        ) from None
    except errors.EntryNotFoundError:
        raise _NoSuchFileError(f"{name} has no {file}, so it is not a model that can be loaded.") from None
    finally:
        retries.setLevel(level)
