"""Reading and writing settings as YAML."""

from pathlib import Path
from typing import Any

import yaml

from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line, shortened
from dali_imagenet.utils.files import read_text, write_atomic
from dali_imagenet.utils.limits import MAX_CONFIG_BYTES, MAX_YAML_ALIASES, MAX_YAML_DEPTH


def write_config(path: Path, config: Config) -> None:
    settings = config.whole_settings()
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_atomic(path, text, private=settings != config.saved_settings())


def read_config(path: Path) -> dict[str, Any]:
    """Values get the type that their option declares, not YAML's guess, so `lr: 1e-3` is a number."""
    text = read_text(path, "config", max_bytes=MAX_CONFIG_BYTES)
    try:
        _check_limits(path, text)
        document = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {first_line(error)}.") from None
    if document is None:
        raise UserError(f"{path} has no settings.")
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must have lines of the form `name: value`.")

    settings: dict[str, Any] = {}
    for key, value in document.value:
        try:
            if not isinstance(key, yaml.ScalarNode):
                raise UserError("a setting's name must be one word, not a list or a mapping.")
            name = key.value.replace("-", "_")
            if name not in OPTIONS:
                raise UserError(f"there is no setting {shortened(repr(name))}.{did_you_mean(name, OPTIONS)}")
            if name in settings:
                raise UserError(f"{name} is set a second time.")
            settings[name] = OPTIONS[name].convert(_as_written(value))
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    # A run's own file names nearly every setting. An earlier one must not get these two from its recipe.
    if 2 * len(settings) > len(OPTIONS):
        return {"probe_head": False, "freeze_bn": False} | settings
    return settings


def _check_limits(path: Path, text: str) -> None:
    """Go through the parser's events, which unlike composing a document needs no recursion."""
    depth = aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_YAML_DEPTH:
            raise UserError(f"{path} is nested deeper than the limit of {MAX_YAML_DEPTH} levels.")
        if aliases > MAX_YAML_ALIASES:
            raise UserError(f"{path} has more than the limit of {MAX_YAML_ALIASES} aliases.")


def _as_written(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError("a setting takes one value or a list of values, with nothing nested.")
