"""What a config.json of timm's or of transformers' says of the weights beside it.

It is translated into our own settings: `arch`, and the rest of the model's configuration as `model_kwargs`.
A run saves those like any others, so it never needs the file again.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.image_processor import measure_processor
from dali_imagenet.checkpoint.layouts import Layout, for_rgb
from dali_imagenet.checkpoint.transformers_config import config_keywords, make_config
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.keywords import as_words, is_set_by_flags
from dali_imagenet.utils.plugins import TRANSFORMERS, require
from dali_imagenet.utils.preprocessing import INTERPOLATIONS

CONFIG, PROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
OWN_SETTINGS = "dali_imagenet"
"""The key under which our exports keep the settings that neither library has a place for."""
MULTI_LABEL = "multi_label_classification"  # a `problem_type` of transformers', which all our exports use

Json = Mapping[str, Any]

_EXTRA_SETTINGS = ("val_flip", "pixel_range", "transparency", "crop_mode")


def read_config(path: Path) -> dict[str, Any] | None:
    """None if there is no such file, or if it is some other program's."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    try:
        config = json.loads(content)
    except (ValueError, RecursionError):
        is_a_models = re.search(rb'"(architectures?|pretrained_cfg|transformers_version)"', content)
        if is_a_models or (not content and path.with_name(WEIGHTS).exists()):
            raise UserError(f"{path} is damaged. Use another copy.") from None
        return None
    if not isinstance(config, dict):
        return None
    return config if _is_of_timm(config) or is_of_transformers(config) or OWN_SETTINGS in config else None


def _is_of_timm(config: Json) -> bool:
    # At first timm wrote the fields of pretrained_cfg at the top.
    has_cfg = isinstance(config.get("pretrained_cfg"), dict) or {"input_size", "crop_pct"} <= config.keys()
    return "architecture" in config and has_cfg


def is_of_transformers(config: Json) -> bool:
    is_saved_model = "architectures" in config or "transformers_version" in config
    return "model_type" in config and is_saved_model and not _is_of_timm(config)


def with_config(layout: Layout, path: Path, origin: str) -> Layout:
    """`layout` with what the config.json at `path` says, if it is a model's. `origin` is for messages."""
    config = read_config(path)
    if config is None:
        return layout
    layout = replace(layout, config_file=str(path))
    try:
        own = dict(config.get(OWN_SETTINGS, {}))
        if _is_of_timm(config):
            layout = _from_timm(layout, config)
        elif is_of_transformers(config):
            layout = _from_transformers(layout, config, path, origin)
        else:
            validation = {name: own[name] for name in ("crop_size", "val_size", "interpolation")}
            settings = {name: own[name] for name in ("arch", "model_kwargs", "crop_size", "mean", "std")}
            if own["val_crop_size"]:
                validation["crop_size"] = settings["val_crop_size"] = own["val_crop_size"]
            layout = replace(
                layout,
                settings=settings,
                validation=validation,
                classes=_class_names(config.get("label_names")),
            )
        extra = {name: own[name] for name in _EXTRA_SETTINGS if name in own}
        validation = layout.validation | {name: extra[name] for name in extra.keys() & {"crop_mode"}}
        classes = _class_names(own.get("classes")) or layout.classes
        layout = replace(layout, settings=layout.settings | extra, validation=validation, classes=classes)
        is_multi_label = config.get("problem_type") == MULTI_LABEL
        return replace(layout, is_multi_label=is_multi_label, thresholds=own.get("thresholds"))
    except UserError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"The {CONFIG} of {origin} cannot be read ({problem}). Use another copy.") from error


def _from_timm(layout: Layout, config: Json) -> Layout:
    from timm.models import PretrainedCfg

    cfg = {name: value for name, value in config.get("pretrained_cfg", config).items() if value is not None}
    cfg = {**vars(PretrainedCfg()), **cfg}
    keywords = {
        key: value for key, value in (config.get("model_args") or {}).items() if not is_set_by_flags(key)
    }
    channels, height, width = map(int, cfg["input_size"])
    if keywords.setdefault("in_chans", channels) == 3:
        del keywords["in_chans"]
    if cfg["fixed_input_size"] and "img_size" in keywords:  # older exports left input_size as it was
        side = keywords["img_size"]
        height, width = side if isinstance(side, list) else (side, side)
    if keywords.get("img_size") in (width, [width, width]) and _has_fixed_size(config["architecture"]):
        del keywords["img_size"]  # so that --crop-size can set it
    if pool := config.get("global_pool"):
        keywords = _with_pooling(config["architecture"], keywords, pool)

    outputs = int(config.get("num_classes", cfg["num_classes"]))
    names = config.get("label_names") or cfg.get("label_names") or cfg.get("labels") or config.get("id2label")
    statistics = {key: [float(value) for value in cfg[key]] * (3 // len(cfg[key])) for key in ("mean", "std")}
    testing = {
        "crop_size": int((cfg["test_input_size"] or [width])[-1]),
        "crop_fraction": float(cfg["test_crop_pct"] or cfg["crop_pct"]),
    }
    validation = {
        "crop_size": width,
        "crop_fraction": float(cfg["crop_pct"]),
        "crop_mode": cfg["crop_mode"],
        "interpolation": cfg["interpolation"] or "bicubic",
    }
    if validation["interpolation"] not in INTERPOLATIONS:
        raise ValueError(f"its interpolation is not one of {', '.join(INTERPOLATIONS)}")
    return replace(
        layout,
        weights=_without_background(layout.weights, cfg, outputs),
        settings={
            "arch": f"timm:{config['architecture']}",
            "model_kwargs": as_words(keywords),
            **statistics,
        },
        validation=validation,
        testing={} if testing.items() <= validation.items() else testing,
        other_resize="was trained on crops that are not square" if height != width else "",
        # timm takes outputs that have no names for ImageNet's, but our own export has none to give.
        classes=_class_names(names) if names or OWN_SETTINGS in config else pretrained_classes(outputs),
    )


def _has_fixed_size(architecture: str) -> bool:
    import timm

    cfg = timm.models.get_pretrained_cfg(architecture)
    return bool(cfg and cfg.fixed_input_size)


def _with_pooling(architecture: str, keywords: dict[str, Any], pool: str) -> dict[str, Any]:
    """Earlier releases of timm wrote the pooling at the top of the file, and not among the arguments."""
    import timm
    import torch

    if "global_pool" in keywords or not timm.is_model(architecture):
        return keywords
    try:
        with torch.device("meta"):
            timm.create_model(architecture, global_pool=pool, **keywords)
    except (TypeError, AssertionError):  # this model has only one way to pool
        return keywords
    except (RuntimeError, NotImplementedError):  # it cannot be built without values
        pass
    return {**keywords, "global_pool": pool}


def _without_background(weights: dict[str, Any], cfg: Json, outputs: int) -> dict[str, Any]:
    """Heads that come from TensorFlow begin with a row that is no class."""
    offset, heads = cfg["label_offset"] or 0, cfg["classifier"] or ()
    heads = [heads] if isinstance(heads, str) else heads
    return {
        key: value[offset:] if key.rpartition(".")[0] in heads and len(value) == outputs + offset else value
        for key, value in weights.items()
    }


def _from_transformers(layout: Layout, config: Json, path: Path, origin: str) -> Layout:
    require("transformers", f"{origin} is a model of transformers', and", "transformers")
    described = make_config(config["model_type"], config, origin)
    settings = {
        "arch": TRANSFORMERS + config["model_type"],
        "model_kwargs": as_words(config_keywords(described)),
    }
    layout = replace(layout, settings=settings, classes=_class_names(config.get("id2label")))
    if not path.with_name(PROCESSOR).exists():
        return replace(layout, lacks=PROCESSOR)
    measured = measure_processor(path.parent, origin)
    statistics = {"mean": measured.mean, "std": measured.std}
    return replace(
        layout,
        weights=for_rgb(layout.weights, Path(origin))
        if measured.is_bgr and layout.weights
        else layout.weights,
        settings={**settings, **statistics},
        validation=measured.validation or {"crop_size": measured.crop_size, "crop_fraction": 1.0},
        other_resize="" if measured.validation else "is validated with a resize and crop of its own",
    )


def _class_names(labels: Json | Sequence[str] | None) -> list[str] | None:
    """A distinct name for each output, from a list or by number. None if they are only placeholders."""
    if not labels:
        return None
    if isinstance(labels, Mapping):
        by_number = {int(number): name for number, name in labels.items()}
        if not 0 <= min(by_number) <= max(by_number) < 2**20:
            raise ValueError("a label's number is out of range")
        labels = [by_number.get(number, str(number)) for number in range(max(by_number) + 1)]
    elif not isinstance(labels, list):
        raise TypeError("the labels are not a list")
    names = list(map(str, labels))
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    if len(names) in (1000, 1001) and _are_imagenet_words(names[-1000:]):  # the extra one is the background
        names[-1000:] = pretrained_classes(1000) or []
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if first[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def _are_imagenet_words(names: list[str]) -> bool:
    """Copies of ImageNet's list differ in a few of its words, but agree on the order."""
    from timm.data import ImageNetInfo

    def first_term(text: str) -> str:
        return text.partition(",")[0].replace("_", " ").strip().lower()

    words = ImageNetInfo("imagenet-1k").label_descriptions()
    return sum(first_term(own) == first_term(name) for own, name in zip(words, names, strict=True)) > 950


def pretrained_classes(width: int) -> list[str] | None:
    """The WordNet ids of a pretrained model's outputs, if it has as many as ImageNet-1k, 12k or 21k."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": width})
    return list(ImageNetInfo(subset).label_names()) if subset else None
