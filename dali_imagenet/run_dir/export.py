"""A model's files for use without this project: plain weights, and ONNX."""

import io
import json
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from dali_imagenet.checkpoint.schema import (
    ASSUMED_CLASSES,
    DESCRIPTION_KEYS,
    FIRST_NUMBER,
    MODEL_KEYS,
    THRESHOLDS,
    write_description,
)
from dali_imagenet.config.declaration import Trait
from dali_imagenet.config.options import settings_with
from dali_imagenet.engine.task import Logits
from dali_imagenet.models.imagenet import readable_names
from dali_imagenet.models.network import BACKBONES, resnet_key
from dali_imagenet.run_dir.outputs import numbered, reserve
from dali_imagenet.run_dir.preprocessing_steps import describe_preprocessing
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.files import utf8_name, write_atomic

log = logging.getLogger(__name__)

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_MAX_INLINE_BYTES = 1536 * 2**20  # an ONNX file is one protobuf message, which ends at 2 GiB
_ONNX_TOLERANCE = 1e-3  # relative to the largest logit
_ONNX_SUMMARY = (
    "An image classifier. Prepare `images` by the steps of the metadata's `preprocessing`. `logits` has a "
    "column for each of its `labels`. Any flip averaging is part of the graph."
)
_ONNX_TAGS_SUMMARY = (
    " An image may have several labels. `probabilities` has one for each, and `tags` is true where that is "
    "above the label's entry in `thresholds`."
)


class _WithTags(nn.Module):
    """The logits, each class's probability, and whether that is above its threshold."""

    limits: Tensor

    def __init__(self, scorer: nn.Module, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.scorer = scorer
        # As logits, since float32 cannot tell probabilities near 1 apart.
        self.register_buffer("limits", torch.tensor(thresholds, dtype=torch.float64).logit().float())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.scorer(images)
        return logits, logits.sigmoid(), logits > self.limits


def plain_weights(weights: Mapping[str, Tensor], arch: str) -> dict[str, Tensor]:
    """On the CPU and contiguous. An old_resnet gets the keys of torchvision's ResNet."""
    plain = {}
    for key, tensor in weights.items():
        name = resnet_key(key) if arch in BACKBONES else key
        plain[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return plain


def write_weights(
    weights: Mapping[str, Tensor], description: Mapping[str, Any], stem: Path, formats: Sequence[str]
) -> list[Path]:
    """Write `stem` in each format, and its JSON description. Return the files, with the description last."""
    plain = plain_weights(weights, description["arch"])
    files = [Path(f"{stem}.{extension}") for extension in formats]
    for file in files:
        write_atomic(file, _pickled(plain) if file.suffix == ".pth" else safetensors.torch.save(plain))
    return [*files, write_description(Path(f"{stem}.json"), json_description(description), files)]


def write_weights_beside(
    weights: Mapping[str, Tensor],
    description: Mapping[str, Any],
    stem: Path,
    formats: Sequence[str],
    earlier: Path,
) -> list[str]:
    """`write_weights` in a scratch folder, for files that will take the place of the description `earlier`.

    Return the names of the files in other formats that `earlier` describes, and the new description does not.
    """
    new, before = Path(f"{stem}.json"), _read_json(earlier)
    others = [
        suffix
        for suffix in (".pth", ".safetensors")
        if suffix in before.get("checksums", ())
        and suffix[1:] not in formats
        and not new.with_suffix(suffix).exists()
    ]
    if others:  # these links let the new description cover them too, if they are of the same model
        for suffix in (*others, ".json"):
            new.with_suffix(suffix).symlink_to(earlier.with_suffix(suffix).absolute())
    write_weights(weights, description, stem, formats)
    after = _read_json(new)
    orphans = [suffix for suffix in others if suffix not in after["checksums"]]
    if before and any(before.get(key) != after.get(key) for key in MODEL_KEYS):
        orphans.append(".onnx")  # which has no checksum
    return [new.with_suffix(suffix).name for suffix in orphans]


def _read_json(description: Path) -> dict[str, Any]:
    try:
        return json.loads(description.read_bytes())
    except (OSError, ValueError):
        return {}


def _pickled(weights: Mapping[str, Tensor]) -> memoryview:
    content = io.BytesIO()
    torch.save(weights, content)
    return content.getbuffer()


def json_description(description: Mapping[str, Any]) -> dict[str, Any]:
    settings = description["settings"]
    basics = {key: description[key] for key in sorted(DESCRIPTION_KEYS)}
    if settings.get("modality", "image") != "image":
        return basics | {"settings": {name: settings[name] for name in ("arch", "modality", "model_kwargs")}}
    return {
        **basics,
        **({ASSUMED_CLASSES: True} if description.get(ASSUMED_CLASSES) else {}),
        **{key: description[key] for key in (FIRST_NUMBER, THRESHOLDS) if key in description},
        "settings": {name: settings[name] for name in settings_with(Trait.EXPORTED)},
        "class_names": readable_names(description["classes"]),
        "preprocessing": describe_preprocessing(settings),
        **({"size": description["size"]} if "size" in description else {}),
    }


def write_onnx(model: nn.Module, described: Mapping[str, Any], path: Path, final_folder: Path) -> float:
    """Export a graph from normalized `images` (any batch size) to `logits`. Return its largest error.

    `described` is from `json_description`. The file's metadata gets its labels and preprocessing, as JSON.
    A model of tags also gives `probabilities` and `tags`, and its thresholds are in the metadata.
    `path` is in a scratch folder. Weights that do not fit in the graph go straight to `final_folder`.
    """
    # This must be set before onnxruntime is imported, or it sends telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    preprocessing = described["preprocessing"]
    scorer, crop_size = Logits(model, preprocessing["flip_average"]).eval(), preprocessing["center_crop"]
    images = torch.randn(3, 3, crop_size, crop_size, generator=torch.Generator().manual_seed(0))
    thresholds = described.get(THRESHOLDS)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithTags(scorer, thresholds).eval() if thresholds else scorer,
                (images[:2],),
                input_names=["images"],
                output_names=["logits", "probabilities", "tags"] if thresholds else ["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export this model to ONNX: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    metadata = {
        "labels": described["classes"],
        "label_descriptions": described["class_names"],
        "preprocessing": preprocessing,
        "size": described["size"],
        **({THRESHOLDS: thresholds} if thresholds else {}),
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.model.doc_string = _ONNX_SUMMARY + _ONNX_TAGS_SUMMARY if thresholds else _ONNX_SUMMARY
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # torch's stack traces, with this machine's paths
    is_large = sum(tensor.nbytes for tensor in model.state_dict().values()) > _MAX_INLINE_BYTES
    if not is_large:
        program.save(path)
        return _largest_error(path, scorer, images)
    # A graph refers to its data by name. So earlier data is never moved, and this takes a name that is free.
    free = (final_folder / f"{numbered(path, number).name}.data" for number in count())
    data = next(filter(reserve, free))
    try:
        written = path.with_name(data.stem)
        program.save(written, external_data=True)
        difference = _largest_error(written, scorer, images)
        written.with_name(data.name).replace(data)
    except BaseException:
        data.unlink()
        raise
    written.replace(path)
    log.info("Its weights are too large for one ONNX file. Keep %s beside it.", data)
    return difference


def _largest_error(path: Path, scorer: nn.Module, images: Tensor) -> float:
    return max(_checked_error(path, scorer, batch) for batch in (images, images[:1]))


@torch.no_grad()
def _checked_error(path: Path, scorer: nn.Module, images: Tensor) -> float:
    """The largest difference between onnxruntime's logits and torch's. Raises if it is too large."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with utf8_name(path.parent) as folder:
        session = onnxruntime.InferenceSession(str(folder / path.name), providers=["CPUExecutionProvider"])
    expected = scorer(images).numpy()
    error = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
    if not error <= _ONNX_TOLERANCE * max(np.abs(expected).max(), 1):
        raise UserError(f"The ONNX model's logits differ from torch's by {error:.3g}, so it was not written.")
    return error
