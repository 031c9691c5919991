"""`dali-imagenet export`."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dali_imagenet.config.flags import Parser, settings_in
from dali_imagenet.config.layers import Settings
from dali_imagenet.run_dir.outputs import Outputs, claim
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.installing import extra_command
from dali_imagenet.utils.plugins import require

if TYPE_CHECKING:
    from dali_imagenet.checkpoint.schema import Checkpoint

log = logging.getLogger(__name__)

_FORMATS = ("pth", "safetensors", "onnx")


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet export",
        "Write a model as a folder for the Hugging Face Hub, which timm or transformers opens, with its "
        "plain weights and an ONNX file. Each comes with the classes and the preprocessing.",
    )
    parser.add_argument(
        "model",
        metavar="CHECKPOINT",
        help="a run's folder, a checkpoint, weights, a pretrained model's name, or hf-hub:OWNER/NAME",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="a folder, or one file (default: export/ beside the checkpoint)",
    )
    parser.add_argument("--format", nargs="+", choices=_FORMATS, help="(default: all)")
    parser.add_settings("use_ema", "arch", "class_map", "crop_size", "val_size", "mean", "std")
    args = parser.parse(argv)

    from dali_imagenet.inference.hub_folder import HUB_FILES
    from dali_imagenet.run_dir.export import PACKAGES

    stem, formats, is_folder = _destination(args.model, args.output, args.format)
    if formats is None:
        formats = list(_FORMATS)
        if not all(map(find_spec, PACKAGES)):
            formats.remove("onnx")
            log.warning("ONNX is left out. It needs: %s", extra_command("onnx"))
    elif "onnx" in formats:
        for package in PACKAGES:
            require(package, "ONNX export", "onnx")
    json_file = Path(f"{stem}.json")
    if json_file.is_file() and b'"export_version"' not in json_file.read_bytes():
        raise UserError(f"The model's description would overwrite {json_file}. Name another place with -o.")

    names = [f"{stem.name}.{extension}" for extension in (*formats, "json")]
    is_hub_folder = is_folder and "safetensors" in formats
    with claim(stem.parent, [*names, *HUB_FILES] if is_hub_folder else names, "-o") as outputs:
        _export(args.model, settings_in(args), outputs, stem.name, formats, is_hub_folder)
    return 0


def _export(
    model: str, flags: Settings, outputs: Outputs, stem: str, formats: list[str], is_hub_folder: bool
) -> None:
    from dali_imagenet.assembly.trained_model import load_trained
    from dali_imagenet.inference.hub_folder import HUB_FILES, write_hub_folder
    from dali_imagenet.models.size import describe_size
    from dali_imagenet.run_dir.export import json_description, write_onnx, write_weights_beside

    trained = load_trained(model, flags)
    log.info("%s", trained.provenance)
    trained.head.explain_numbers()
    description = trained.description()
    described = json_description(description)
    log.info("Model: %s, %s.", trained.config.arch, describe_size(described["size"], trained.input_size))
    weight_formats = [extension for extension in formats if extension != "onnx"]
    with outputs.writing() as scratch:
        if is_hub_folder and not write_hub_folder(trained, described, scratch):
            weight_formats.remove("safetensors")  # it is in its library's form, so config.json describes it
        outputs.companions = write_weights_beside(
            trained.model.state_dict(),
            description,
            scratch / stem,
            weight_formats,
            outputs.path(f"{stem}.json"),
        )
        moved = [*outputs.companions, *(f"{stem}.{extension}" for extension in formats)]
        if "model.safetensors" in moved and _is_hub_folder(outputs):
            outputs.companions += HUB_FILES
        _check_source_stays(trained.source, outputs, [*moved, *outputs.companions])
        if "onnx" in formats:
            error = write_onnx(trained.model, described, scratch / f"{stem}.onnx", outputs.folder)
            log.info("In onnxruntime its logits are within %.1g of torch's.", error)
        written = [f"{stem}.{extension}" for extension in (*formats, "json")]
        written += [name for name in HUB_FILES if (scratch / name).exists()]
    for name in written:
        log.info("Wrote %s.", outputs.path(name))
    if trained.config.blurpool and weight_formats:
        log.warning(
            "Plain %s has no BlurPool: load these weights with create_model, or use ONNX.",
            trained.config.arch,
        )


def _is_hub_folder(outputs: Outputs) -> bool:
    from dali_imagenet.checkpoint.hub_config import CONFIG, read_config

    return read_config(outputs.path(CONFIG)) is not None


def _check_source_stays(source: "Checkpoint", outputs: Outputs, moved: list[str]) -> None:
    from dali_imagenet.checkpoint.hub import LOCAL
    from dali_imagenet.checkpoint.hub_config import WEIGHTS

    origin = source.origin
    own = [Path(origin.removeprefix(LOCAL), WEIGHTS) if origin.startswith(LOCAL) else Path(origin)]
    own += [Path(source.layout.config_file)] if source.layout.config_file else []
    if {outputs.path(name).resolve() for name in moved} & {path.resolve() for path in own}:
        raise UserError(f"That would overwrite {origin}, or its description. Name another place with -o.")


def _destination(
    model: str, output: str | None, formats: list[str] | None
) -> tuple[Path, list[str] | None, bool]:
    """The output path without an extension, the requested formats if any, and whether -o is a folder."""
    from dali_imagenet.checkpoint.hub import LOCAL

    source = Path(model.removeprefix(LOCAL)).expanduser()
    beside = source if source.is_dir() else source.parent if source.exists() else Path()
    path = Path(output).expanduser() if output else beside / "export"
    extension = path.suffix[1:]
    if extension in _FORMATS:
        return path.with_suffix(""), formats or [extension], False
    return path / "model", formats, True
