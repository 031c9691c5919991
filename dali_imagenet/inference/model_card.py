"""The README.md of an exported folder: what the model is, how it was trained, and how to use it.

It is meant to be published, so it names no file or folder of this machine. Text from the user, such as a
class name, stands only in indented blocks, where Markdown shows it as it is.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.checkpoint.hub import HUB
from dali_imagenet.checkpoint.ranking import Best, is_scored
from dali_imagenet.config import options
from dali_imagenet.config.declaration import Scope
from dali_imagenet.models.architectures import Timm
from dali_imagenet.models.hub.transformers_model import Transformers
from dali_imagenet.models.size import describe_size
from dali_imagenet.utils.terminal import escaped

_RECIPE_GROUPS = (
    options.FINE_TUNING,
    options.AUGMENTATION,
    options.TRAINING,
    options.OPTIMIZER,
    options.LEARNING_RATE,
)
_ALWAYS_SHOWN = ("recipe", "epochs", "optimizer", "lr", "schedule", "weight_decay", "crop_size", "precision")
_CROP_MODES = {"timm": ("center", "squash", "border"), "transformers": ("center-floor", "squash")}
_PERCENTAGES = {"top1": "Top-1", "top5": "Top-5", "balanced_top1": "Balanced top-1"}
_PERCENTAGES |= {"map": "mAP", "micro_f1": "Micro F1 at 0.5", "macro_f1": "Macro F1 at 0.5"}

_USAGE = {
    "timm": """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:OWNER/NAME"
transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
logits = model(transform(Image.open("photo.jpg").convert("{mode}"))[None])""",
    "transformers": """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("FOLDER")  # or "OWNER/NAME"
processor = AutoImageProcessor.from_pretrained("FOLDER")
logits = model(**processor(Image.open("photo.jpg").convert("{mode}"), return_tensors="pt")).logits""",
    None: """\
from dali_imagenet import load_model
from PIL import Image

loaded = load_model("FOLDER")  # or "hf-hub:OWNER/NAME"
logits = loaded.model(loaded.transform(Image.open("photo.jpg"))[None])""",
}
_TAGS_USAGE = """

with open("FOLDER/config.json") as file:
    thresholds = json.load(file)["dali_imagenet"]["thresholds"]
probabilities = logits[0].sigmoid().tolist()
tags = [number for number, threshold in enumerate(thresholds) if probabilities[number] > threshold]"""


def model_card(trained: TrainedModel, description: Mapping[str, Any], library: str | None) -> str:
    """`description` is the content of model.json. `library` opens the folder."""
    architecture, base = trained.architecture, _base_model(trained)
    is_backbone_only = isinstance(architecture, Transformers) and not architecture.has_classifier
    metadata = {
        "pipeline_tag": "image-classification",
        "library_name": library or "dali-imagenet",
        "tags": ["image-classification", *(["multi-label"] if trained.thresholds else []), "dali-imagenet"],
        **({"base_model": base} if base else {}),
    }
    facts = [
        f"Architecture: {trained.config.saved_settings()['arch'].partition('(')[0].rpartition('/')[2]}",
        f"Size: {describe_size(description['size'], trained.input_size)}",
        *([f"Began from: {base}, whose licence may apply"] if base else []),
    ]
    usage = _USAGE[None if is_backbone_only else library].format(mode="L" if architecture.is_grey else "RGB")
    kind = "A multi-label" if trained.thresholds else "An"
    if trained.thresholds:
        usage = f"import json\n{usage}{_TAGS_USAGE}"
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {kind} image classifier of {len(trained.classes)} classes",
        _block(facts),
        "## Use",
        f"```python\n{usage}\n```",
        *(what_differs(trained, library) if library else ()),
        "## Scores",
        _scores(trained),
        "## Preprocessing",
        "\n".join(
            f"{number}. {step}" for number, step in enumerate(description["preprocessing"]["steps"], 1)
        ),
        "## Recipe",
        _recipe(trained),
        "## Classes",
        _classes(trained, description["class_names"]),
    ]
    return "\n\n".join(sections) + "\n"


def _classes(trained: TrainedModel, readable: list[str]) -> str:
    lines = [
        f"{number}  {name}" if name == words else f"{number}  {name}  {words}"
        for number, (name, words) in enumerate(zip(trained.classes, readable, strict=True))
    ]
    if trained.thresholds:
        lines = [
            f"{line}  (above {limit:.4g})" for line, limit in zip(lines, trained.thresholds, strict=True)
        ]
        return f"An image has each class whose probability is above its threshold.\n\n{_block(lines)}"
    if trained.source.head_width == 1:
        return f"The one output is the log-odds of the second class.\n\n{_block(lines)}"
    return _block(lines)


def what_differs(trained: TrainedModel, library: str) -> list[str]:
    """A sentence for each thing that `predict` does, and that the library cannot be told to do."""
    config, architecture, sentences = trained.config, trained.architecture, []
    if isinstance(architecture, Transformers) and not architecture.has_classifier:
        sentences.append(
            "AutoModel opens the backbone. Apply the file's `classifier.weight` and `classifier.bias` to its "
            "pooled output, since this type of model has no classifier there."
        )
    if config.val_flip:
        sentences.append("Average the logits of each image and its mirror image, as the run did.")
    if config.crop_mode not in _CROP_MODES[library]:
        is_close = str(config.crop_mode).startswith("center")
        sentences.append(
            "The crop of some images lies one pixel away from the run's."
            if is_close
            else f"There is no crop mode {config.crop_mode}. Resize and crop as the model card says."
        )
    if config.pixel_range and config.pixel_range[0] < config.pixel_range[1]:
        sentences.append("Scale 16-bit and float images to 8 bits first, as the model card says.")
    return sentences


def _base_model(trained: TrainedModel) -> str | None:
    source, architecture = trained.source, trained.architecture
    for name in (source.origin, str(source.settings.get("weights"))):
        if name.startswith(HUB):
            return name.removeprefix(HUB).partition("@")[0]
    if isinstance(architecture, Timm) and (trained.is_pretrained or source.settings.get("pretrained")):
        return architecture.hub_id
    return None


def _scores(trained: TrainedModel) -> str:
    source = trained.source
    history = source.content["history"] if source.is_resumable and not source.content["progress"] else []
    if not (history and is_scored(history[-1])):
        return "These weights come with no scores. `dali-imagenet evaluate` measures them."
    record, saved = history[-1], source.settings
    figures = Best(record, "", source.is_ema)
    rows = [
        f"| {title} | {value:.2f}% |"
        for name, title in _PERCENTAGES.items()
        if (value := figures.figure(name)) is not None and (name != "top5" or len(trained.classes) > 5)
    ]
    if (loss := figures.figure("loss")) is not None:
        rows.append(f"| Loss | {loss:.4f} |")
    images = source.content["data"].get("validation", {}).get("images")
    side = saved.get("val_crop_size") or saved["crop_size"]
    sentence = (
        f"The {'EMA ' if source.is_ema else ''}weights of epoch {record['epoch']}, on the run's "
        f"{f'{images:,} ' if images else ''}validation images at {side} px."
    )
    if source.best and len(history) > 1:
        sentence += " The same images chose that epoch, so new ones may score a little lower."
    if trained.thresholds:
        sentence += " They also tuned the thresholds below, so F1 is given at a probability of 0.5 instead."
    return "\n".join([sentence, "", "| Metric | Value |", "| --- | --- |", *rows])


def _recipe(trained: TrainedModel) -> str:
    source = trained.source
    if not source.is_resumable:
        return "These weights do not record how they were trained."
    shown = {name: source.settings[name] for name in _ALWAYS_SHOWN if source.settings.get(name) is not None}
    for name, option in options.OPTIONS.items():
        value = source.settings.get(name, option.default)
        is_default = (tuple(value) if isinstance(value, list) else value) == option.default
        if option.group in _RECIPE_GROUPS and option.scope is Scope.RUN and not is_default:
            shown[name] = value
    if source.content["global_batch"]:
        shown["global_batch_size"] = source.content["global_batch"]
    lines = (
        f"{name}: {'(a file)' if '/' in str(value) else json.dumps(value)}" for name, value in shown.items()
    )
    return f"Trained with dali-imagenet. Settings that are not listed had their defaults.\n\n{_block(lines)}"


def _block(lines: Iterable[str]) -> str:
    return "\n".join(f"    {escaped(line)}" for line in lines)
