"""`dali-imagenet export`."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from dali_imagenet.config.flags import Parser, settings_in
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import require

log = logging.getLogger(__name__)

_FORMATS = ("pth", "safetensors", "onnx")


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet export",
        "Write a model's weights for plain torchvision or timm, and as ONNX. A JSON file beside them has its "
        "classes and preprocessing.",
    )
    parser.add_argument("model", metavar="CHECKPOINT", help="a checkpoint, weights, or a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="a folder, or one file (default: export/ beside the checkpoint)",
    )
    parser.add_argument("--format", nargs="+", choices=_FORMATS, help="(default: all)")
    parser.add_settings("use_ema", "arch", "class_map", "crop_size", "val_size")
    arguments = parser.parse(argv)

    from dali_imagenet.checkpoint.export import PACKAGES, write_onnx, write_weights
    from dali_imagenet.jobs.predict import load_trained

    source = Path(arguments.model).expanduser()
    stem, formats = _destination(source, arguments.output, arguments.format)
    for package in PACKAGES if formats and "onnx" in formats else ():
        require(package, "ONNX export", "onnx")
    if formats is None:
        formats = list(_FORMATS if all(map(find_spec, PACKAGES)) else _FORMATS[:-1])
        if "onnx" not in formats:
            log.warning("ONNX is left out. It needs: pip install 'dali-imagenet[onnx]'")
    if any(Path(f"{stem}.{ending}").resolve() == source.resolve() for ending in formats):
        raise UserError(f"That would overwrite {source}. Name another place with -o.")
    if (beside := Path(f"{stem}.json")).is_file() and b'"export_version"' not in beside.read_bytes():
        raise UserError(f"The model's description would overwrite {beside}. Name another place with -o.")

    trained = load_trained(arguments.model, settings_in(arguments))
    config, plain = trained.config, [ending for ending in formats if ending != "onnx"]
    for file in write_weights(trained.model.state_dict(), trained.description(), stem, plain):
        log.info("Wrote %s.", file)
    if config.blurpool and plain:
        log.warning(
            "Plain %s has no BlurPool: load these weights with create_model, or use ONNX.", config.arch
        )
    if "onnx" in formats:
        assert config.crop_size
        path = Path(f"{stem}.onnx")
        error = write_onnx(trained.model, config.val_crop_size or config.crop_size, config.val_flip, path)
        log.info("Wrote %s. In onnxruntime its logits are within %.1g of torch's.", path, error)
    return 0


def _destination(
    source: Path, output: str | None, formats: list[str] | None
) -> tuple[Path, list[str] | None]:
    """The files' path but for its ending, and the formats that were asked for."""
    place = Path(output).expanduser() if output else (source if source.is_dir() else source.parent) / "export"
    if place.suffix[1:] in _FORMATS:
        return place.with_suffix(""), formats or [place.suffix[1:]]
    return place / "model", formats
