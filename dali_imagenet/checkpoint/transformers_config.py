"""The configuration of a transformers model, as plain keywords that a checkpoint can store.

Only the fields that a model's own class declares are kept. Those that all models share can ask for code from
the Hub, such as `auto_map` or an attention kernel, and a file must not be able to do that.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dali_imagenet.utils.errors import UserError, first_line, shortened

CLASSES = "architectures"  # it chooses among the classifiers of a type that has several, such as DeiT


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars, and its reports of what we check ourselves."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def make_config(model_type: str, fields: Mapping[str, Any], origin: str) -> Any:
    """Only a type that transformers itself has is accepted."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no model of the type {shortened(model_type)}, "
            f"which {origin} needs. Upgrade it. Code from a model's repository is never run."
        )
    kind = transformers.CONFIG_MAPPING[model_type]
    if not _is_image_model(kind):
        raise UserError(f"{origin} is a {model_type} model, which is no image classifier or image backbone.")
    if fields.get("quantization_config"):
        raise UserError(f"{origin} is quantized. Use the model that it was made from.")
    try:
        with quiet_transformers():
            return kind(**_without_code(fields))
    except Exception as error:  # its checks raise types of huggingface_hub's
        problem = " ".join(str(error).split()) or first_line(error)
        raise UserError(f"The configuration of {origin} is not valid: {shortened(problem)}") from error


def has_classifier(kind: type) -> bool:
    import transformers

    return kind in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _is_image_model(kind: Any) -> bool:
    """A detector is not one. Its configuration names another model, and making it may download that."""
    import transformers

    if "backbone_config" in own_fields(kind) or kind.model_type == "timm_wrapper":
        return False
    if has_classifier(kind):
        return True
    if kind not in transformers.MODEL_MAPPING or kind.sub_configs:
        return False
    return getattr(transformers.MODEL_MAPPING[kind], "main_input_name", None) == "pixel_values"


def _without_code(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_code(value) if isinstance(value, Mapping) else value
        for name, value in fields.items()
        if not (str(name).startswith("_") or str(name).endswith("_implementation") or name == "auto_map")
    }


def own_fields(kind: type) -> list[str]:
    from transformers import PreTrainedConfig

    shared = inspect.signature(PreTrainedConfig).parameters
    names = inspect.signature(kind).parameters
    return [name for name in names if name not in shared and name != "kwargs" and not name.startswith("_")]


def config_keywords(config: Any) -> dict[str, Any]:
    """What `make_config` needs to make it again, without its labels."""
    import transformers

    values = config.to_dict()
    keywords = {name: values[name] for name in own_fields(type(config)) if name in values}
    for name in config.sub_configs:
        if keywords.get(name):
            keywords[name] = config_keywords(getattr(config, name))
    classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if isinstance(classifiers, tuple) and config.architectures:
        keywords[CLASSES] = config.architectures
    return keywords
