"""How each trainer lays out its checkpoints: the weights, their EMA, and what is recorded of the model."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import IMAGENET_MEAN, IMAGENET_STD, INTERPOLATIONS

Content = Mapping[str, Any]

TIMM, TORCHVISION, DEIT, LIGHTNING = "timm", "torchvision", "DeiT", "Lightning"

# timm's arguments that change what a model computes and leave its tensors as they are, with their keywords.
TIMM_MODEL_KEYWORDS = {"gp": "global_pool", "bn_eps": "bn_eps"}

_IMAGENET_STATISTICS = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
_MMPRETRAIN_RESNETS = {
    ("ResNet", None, None): "resnet{}",
    ("ResNeXt", 32, 4): "resnext{}_32x4d",
    ("ResNeXt", 32, 8): "resnext{}_32x8d",
}


@dataclass(frozen=True)
class Layout:
    """What a file says of its model."""

    weights: dict[str, Any]
    writer: str | None = None  # None for this project's files, and for those of an unknown script
    ema_weights: dict[str, Any] | None = None
    is_ema: bool = False  # whether `weights` are an average too
    settings: dict[str, Any] = field(default_factory=dict)  # the fields of Config that the weights depend on
    validation: dict[str, Any] = field(default_factory=dict)  # its trainer's resize, as in Preprocessing
    other_resize: str = ""  # what its validation does that `validation` cannot say
    has_caffe_strides: bool = False  # in the first convolution of a ResNet's bottlenecks, not the second
    class_map: str = ""  # the file that gave its labels their order
    dataset: str = ""  # its training data, if its trainer's head can be wider than those need
    config_file: str = ""  # the config.json that all this comes from, if it does
    lacks: str = ""  # the file that would have said how to preprocess
    classes: list[str] | None = None
    is_multi_label: bool = False
    thresholds: list[float] | None = None  # of such a model's tags, if it has its own
    testing: dict[str, Any] = field(default_factory=dict)  # what changes `validation` for --test-size

    def was_trained_on(self, folder: Path) -> bool:
        """A relative path was recorded without the working folder, so only its own parts are compared."""
        recorded = Path(self.dataset)
        if recorded.is_absolute():
            return recorded.resolve() == folder.resolve()
        parts = tuple(part for part in recorded.parts if part != "..")
        return bool(parts) and folder.absolute().parts[-len(parts) :] == parts


def recognize(content: Content, path: Path) -> Layout | None:
    """None if the file holds no weights."""
    return next(filter(None, (read(content, path) for read in _WRITERS)), None)


def arguments_of(content: Content) -> Content:
    """The command line that the file's trainer recorded."""
    return _dict(content, "args") or {}


def _timm(content: Content, _: Path) -> Layout | None:
    weights, args = _dict(content, "state_dict"), arguments_of(content)
    if not (weights and content.get("version") == 2 and {"arch", "epoch"} <= content.keys()):
        return None
    name = args.get("model")  # without `args`, the key "arch" holds only the name of the model's class
    size = args["input_size"][-1] if args.get("input_size") else args.get("img_size")
    statistics = {key: list(args[key]) * (3 // len(args[key])) for key in ("mean", "std") if args.get(key)}
    keywords = {keyword: args[name] for name, keyword in TIMM_MODEL_KEYWORDS.items() if args.get(name)}
    keywords |= _dict(args, "model_kwargs") or {}
    words = [f"{key}={value!r}" for key, value in keywords.items() if (key, value) != ("img_size", size)]
    is_oblong = len(set((args.get("input_size") or ())[1:])) > 1
    return Layout(
        weights,
        TIMM,
        _dict(content, "state_dict_ema"),
        settings=_recorded(arch=name and f"timm:{name}", crop_size=size, model_kwargs=words, **statistics),
        validation=_recorded(crop_fraction=args.get("crop_pct"), interpolation=_interpolation(args)),
        other_resize="was trained on crops that are not square" if is_oblong else "",
        class_map=str(args.get("class_map") or ""),
        dataset=str(args.get("data_dir") or args.get("data") or ""),
    )


def _deit(content: Content, _: Path) -> Layout | None:
    weights, args = _dict(content, "model"), arguments_of(content)
    if not (weights and {"model", "input_size", "sched"} <= args.keys()):
        return None
    name = re.sub(r"^deit_(\w+)_LS$", r"deit3_\1_224", str(args["model"]))
    # DeiT's script scales any size by this fraction, and rounds down as timm does.
    fraction = args.get("eval_crop_ratio", 0.875) if args["input_size"] > 32 else 1.0
    return Layout(
        weights,
        DEIT,
        _dict(content, "model_ema"),
        settings={"arch": f"timm:{name}", "crop_size": args["input_size"], **_IMAGENET_STATISTICS},
        validation={"crop_fraction": fraction, "interpolation": "bicubic", "crop_mode": "center"},
        dataset=str(args.get("data_path") or ""),
    )


def _torchvision(content: Content, _: Path) -> Layout | None:
    weights, args = _dict(content, "model"), arguments_of(content)
    if not (weights and {"lr_scheduler", "epoch", "args"} <= content.keys()):
        return None
    crop, val_crop, size = (args.get(f"{name}_size") for name in ("train_crop", "val_crop", "val_resize"))
    sizes = {"crop_size": val_crop, "val_size": size} if val_crop and size else {}
    return Layout(
        weights,
        TORCHVISION,
        _dict(content, "model_ema"),
        settings=_recorded(
            arch=args.get("model"), crop_size=crop, val_crop_size=crop != val_crop and val_crop
        ),
        validation=_recorded(**sizes, interpolation=_interpolation(args)),
    )


def _lightning(content: Content, _: Path) -> Layout | None:
    weights = _dict(content, "state_dict")
    if not (weights and "pytorch-lightning_version" in content):
        return None
    trained = _dict(content, "current_model_state")  # WeightAveraging puts the average in their place
    return Layout(trained or weights, LIGHTNING, weights if trained else None)


def _mmpretrain(content: Content, path: Path) -> Layout | None:
    weights = _dict(content, "state_dict")
    if not (weights and "meta" in content and any(str(key).startswith("backbone.") for key in weights)):
        return None
    recorded, is_bgr = _mmpretrain_config(str((_dict(content, "meta") or {}).get("cfg", "")))
    trained = _dict(content, "ema_state_dict")  # EMAHook swaps the two before it saves
    if trained:
        trained = {key.removeprefix("module."): value for key, value in trained.items() if key != "steps"}
    if is_bgr:
        weights, trained = for_rgb(weights, path), trained and for_rgb(trained, path)
    return Layout(trained or weights, "mmpretrain", weights if trained else None, **recorded)


def for_rgb(weights: Content, path: Path) -> dict[str, Any]:
    """Reverse the input channels of the first convolution. The model then does the same for RGB images."""
    shapes: dict[str, Any] = {key: getattr(value, "shape", ()) for key, value in weights.items()}
    first = [key for key, shape in shapes.items() if len(shape) == 4 and shape[1] == 3]
    if len(first) != 1:
        raise UserError(
            f"{path} takes images in BGR order, and has {len(first)} convolutions of three channels. Reverse "
            "the channels of those that see the image, and save the weights as a state dict."
        )
    return {**weights, first[0]: weights[first[0]].flip(1)}


def _mmpretrain_config(source: str) -> tuple[dict[str, Any], bool]:
    """Layout's fields, and whether the model takes BGR. The config is Python source, which is not run."""
    try:
        config = {
            statement.targets[0].id: _literal(statement.value)
            for statement in ast.parse(source).body
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
        }
        backbone = config["model"]["backbone"]
        preprocessor = config["model"].get("data_preprocessor") or config.get("data_preprocessor") or {}
        steps = {step["type"]: step for step in config["test_dataloader"]["dataset"]["pipeline"]}
        kind = backbone["type"], backbone.get("groups"), backbone.get("width_per_group")
        arch = _MMPRETRAIN_RESNETS.get(kind, "").format(backbone.get("depth"))
        statistics = {key: [value / 255 for value in preprocessor.get(key) or ()] for key in ("mean", "std")}
    except (SyntaxError, ValueError, KeyError, TypeError, AttributeError):
        return {}, False
    if backbone["type"] == "TIMMBackbone":
        arch = f"timm:{backbone.get('model_name')}"
    is_bgr = bool(statistics["mean"]) and not preprocessor.get("to_rgb")
    if is_bgr:
        statistics = {key: values[::-1] for key, values in statistics.items()}
    validation = _mmpretrain_validation(steps)
    has_bottlenecks = backbone.get("depth") not in (18, 34)
    recorded = {
        "settings": _recorded(arch=arch, crop_size=validation.get("crop_size"), **statistics),
        "validation": validation,
        "other_resize": "" if validation else "is validated with a resize and crop of its own",
        "has_caffe_strides": backbone.get("style") == "caffe" and has_bottlenecks,
    }
    return recorded, is_bgr


def _mmpretrain_validation(steps: Mapping[str, Content]) -> dict[str, Any]:
    """Empty unless the steps are a resize of the shorter side or to a square, and then a square crop."""
    resize = steps.get("ResizeEdge") or steps.get("Resize") or {}
    size, mode = _side(resize.get("scale")), "center" if "ResizeEdge" in steps else "squash"
    crop = _side(steps["CenterCrop"].get("crop_size")) if "CenterCrop" in steps else None
    if mode == "squash" and "CenterCrop" not in steps:
        crop = size
    if not (crop and size) or resize.get("edge", "short") != "short" or resize.get("keep_ratio"):
        return {}
    interpolation = _interpolation({"interpolation": "bilinear", **resize})
    return _recorded(crop_size=crop, val_size=size, crop_mode=mode, interpolation=interpolation)


def _side(size: object) -> int | None:
    """Of a square that is given as one number or as two."""
    if isinstance(size, list) and len(size) == 2 and size[0] == size[1]:
        size = size[0]
    return size if isinstance(size, int) else None


def _literal(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, but with calls of `dict`. Any other expression is None."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(element) for element in node.elts]
    return node.value if isinstance(node, ast.Constant) else None


def _moco(content: Content, _: Path) -> Layout | None:
    saved = _dict(content, "state_dict") or {}
    weights = _under(saved, "encoder_q.") or _under(saved, "base_encoder.")  # versions 1 and 2; version 3
    if not weights:
        return None
    # The layer in the classifier's place projects features for the contrastive loss.
    backbone = {key: value for key, value in weights.items() if not key.startswith(("fc.", "head."))}
    arch = content.get("arch")
    settings = _recorded(arch=arch, **_IMAGENET_STATISTICS)
    if arch in ("vit_small", "vit_base"):
        settings["arch"] = f"timm:{arch}_patch16_224"
    if arch == "vit_small":
        settings["model_kwargs"] = ["num_heads=12"]  # timm's has 6, and tensors of the same shapes
    return Layout(backbone, "MoCo", settings=settings)


def _dino(content: Content, _: Path) -> Layout | None:
    weights, args = _under(_dict(content, "teacher") or {}, "backbone."), arguments_of(content)
    if not weights:
        return None
    arch = re.sub(r"^deit_", "vit_", str(args.get("arch", "")))
    if arch.startswith("vit_"):
        arch = f"timm:{arch}_patch{args.get('patch_size', 16)}_224"
    # DINO's own evaluations take the teacher, which is an EMA of the student.
    return Layout(weights, "DINO", weights, True, _recorded(arch=arch, **_IMAGENET_STATISTICS))


def _ffcv(content: Content, path: Path) -> Layout | None:
    """FFCV saves a bare state dict, and its settings in a file beside it."""
    if path.name == "final_weights.pt" and _is_state_dict(content):
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.with_name("params.json").read_bytes())
            settings = {
                "arch": saved["model.arch"],
                "crop_size": saved["validation.resolution"],
                "val_flip": bool(saved["validation.lr_tta"]),
            }
            return Layout(dict(content), "FFCV", settings=settings, validation={"crop_fraction": 224 / 256})
    return None


def _any_script(content: Content, _: Path) -> Layout | None:
    if _is_state_dict(content):
        return Layout(dict(content))
    arch = content.get("arch")
    for key in ("state_dict", "model_state_dict", "model", "state"):
        # An optimizer's file has the key "state" too, but no tensors directly under it.
        if (weights := _dict(content, key)) is not None and (key != "state" or _is_state_dict(weights)):
            ema = _dict(content, "state_dict_ema") or _dict(content, "model_ema")
            return Layout(weights, None, ema, settings={"arch": arch} if isinstance(arch, str) else {})
    return None


_WRITERS: tuple[Callable[[Content, Path], Layout | None], ...] = (
    _timm,
    _deit,
    _torchvision,
    _lightning,
    _mmpretrain,
    _moco,
    _dino,
    _ffcv,
    _any_script,
)


def _is_state_dict(content: Content) -> bool:
    import torch

    return bool(content) and all(isinstance(value, torch.Tensor) for value in content.values())


def _dict(content: Content, key: str) -> dict[str, Any] | None:
    return dict(content[key]) if isinstance(content.get(key), dict) else None


def _under(weights: Content, prefix: str) -> dict[str, Any]:
    unwrapped = {str(key).removeprefix("module."): value for key, value in weights.items()}
    return {key.removeprefix(prefix): value for key, value in unwrapped.items() if key.startswith(prefix)}


def _interpolation(args: Content) -> str | None:
    return args["interpolation"] if args.get("interpolation") in INTERPOLATIONS else None


def _recorded(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
