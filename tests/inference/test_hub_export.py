"""`export`'s Hub folder, opened by timm and transformers; and its ONNX file, used by its metadata alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import (
    VIT,
    our_logits,
    save_timm,
    save_transformers,
    shaken,
    timms_logits,
    transformers_logits,
)
from huggingface_hub import ModelCard
from PIL import Image, ImageOps
from support import command, predicted, saved, tiny_flags, write_split

from dali_imagenet import load_model
from dali_imagenet.cli.main import main
from dali_imagenet.models import create_model

slow = pytest.mark.slow


@pytest.fixture
def paths(data):
    return sorted(data.glob("val/*/[01].jpg"))


def export(model, *flags):
    assert main(["export", model, "-o", "out", "--format", "safetensors", *map(str, flags)]) == 0


def train(data, *flags):
    assert command(*tiny_flags(data, "run", "--epochs", 1, "--lr", 0.001, "--loader", "torch", *flags)) == 0


@pytest.mark.parametrize(
    "flags",
    [
        "-a timm:test_resnet --val-crop-size 29 --val-size 37 --model-kwargs global_pool=max",
        "-a timm:test_vit --crop-size 32 --crop-mode squash --mean 0.1 0.2 0.3",
        pytest.param("-a old_resnet18 --crop-size 32", marks=pytest.mark.integration),
    ],
)
def test_timm_opens_a_run_and_gives_its_answers(data, paths, flags):
    train(data, *flags.split())
    export("run")
    torch.testing.assert_close(timms_logits("local-dir:out", paths), our_logits(load_model("run"), paths))
    assert json.loads(Path("out/config.json").read_text())["label_names"] == ["blue", "green", "red"]


@slow
@pytest.mark.parametrize(
    "arch", ["mobilenet_v3_small", pytest.param("efficientnet_b0", marks=pytest.mark.integration)]
)
def test_a_torchvision_model_becomes_its_twin_in_timm(paths, arch):
    torch.save(shaken(create_model(arch, 3)).state_dict(), "w.pth")
    export("w.pth", "-a", arch, "--crop-size", 32)
    expected = our_logits(load_model("w.pth", arch=arch, crop_size=32), paths)
    torch.testing.assert_close(timms_logits("local-dir:out", paths), expected)
    torch.testing.assert_close(our_logits(load_model("out"), paths), expected)


def test_a_grey_model_goes_back_with_one_channel(paths):
    save_timm("net", in_chans=1)
    export("net")
    torch.testing.assert_close(*(timms_logits(f"local-dir:{name}", paths, "L") for name in ("out", "net")))


@slow
@pytest.mark.parametrize(
    "flags", ["--val-flip", "-a timm:test_resnet --blurpool", "-a timm:test_resnet --val-flip"]
)
def test_the_hub_files_alone_give_the_same_model_here(data, paths, flags):
    train(data, *flags.split())
    export("run")
    Path("out/model.json").unlink()
    ours, exported = load_model("run"), load_model("out")
    assert (exported.classes, exported.transform) == (ours.classes, ours.transform)
    torch.testing.assert_close(our_logits(exported, paths), our_logits(ours, paths))


@slow
@pytest.mark.parametrize(
    "flags", ["--crop-size 32 --published-preprocessing", "--crop-size 48 --val-size 55"]
)
def test_a_transformers_model_goes_back_in_its_own_format(data, paths, flags):
    save_transformers("net", "ViTModel")
    train(data, "-a", "./net", "--pretrained", *flags.split())
    export("run")
    expected = our_logits(load_model("run"), paths)
    torch.testing.assert_close(transformers_logits("out", paths), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(our_logits(load_model("out"), paths), expected)
    assert Path("out/model.safetensors").stat().st_mode == Path("out/README.md").stat().st_mode
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {
        "0": "blue",
        "1": "green",
        "2": "red",
    }


@slow
def test_a_backbone_that_has_no_classifier_in_transformers_keeps_its_head(data, paths):
    save_transformers("net", "DINOv3ViTModel", fields=VIT)
    train(data, "-a", "./net", "--pretrained")
    export("run")
    Path("out/model.json").unlink()
    torch.testing.assert_close(our_logits(load_model("out"), paths), our_logits(load_model("run"), paths))


def test_the_card_has_the_classes_recipe_and_scores_and_no_path(tmp_path):
    for split, seed in (("train", 0), ("val", 1)):
        write_split(Path("d", split), {"<b>old": 8, "a`|\nb": 8}, seed)
    train("d", "--label-smoothing", 0.1)
    export("run")
    card = ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == "image-classification"
    assert "\n    0  <b>old\n    1  a`|\\nb\n" in card.text
    assert "    label_smoothing: 0.1\n" in card.text
    assert f"| Top-1 | {saved('run')['history'][-1]['val_top1']:.2f}% |" in card.text
    assert "258 parameters" in card.text
    assert str(tmp_path) not in card.content


def test_an_earlier_folder_is_kept_whole_and_the_source_is_never_replaced():
    save_timm("net"), save_timm("other", "test_vit")
    export("net")
    earlier = {
        name: Path("out", name).read_bytes() for name in ("config.json", "model.safetensors", "README.md")
    }
    assert main(["export", "other", "-o", "out", "--format", "pth"]) == 0
    assert {name: Path("out", name.replace(".", ".1.")).read_bytes() for name in earlier} == earlier
    assert not Path("out/config.json").exists()
    assert main(["export", "net", "-o", "net", "--format", "safetensors"]) == 2


def prepared(path, steps):
    """An image, by what the metadata says."""
    image = Image.open(path)
    image = ImageOps.exif_transpose(image) if steps["exif_rotate"] else image
    if image.mode == "I;16":
        low, high = steps["pixel_range"]
        image = Image.fromarray(
            np.rint((np.asarray(image) - low) / (high - low) * 255).clip(0, 255).astype("uint8")
        )
    if image.mode == "RGBA" and steps["transparency"] == "show":  # the ink is dark, so the first level serves
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    side, crop = steps["resize_shorter_side"], steps["center_crop"]
    size = [side if steps["crop_mode"] == "squash" else own * side // min(image.size) for own in image.size]
    left, top = (round((own - crop) / 2) for own in size)
    image = image.convert("RGB").resize(size, Image.Resampling[steps["interpolation"].upper()])
    pixels = np.asarray(image.crop((left, top, left + crop, top + crop))) / 255
    return ((pixels - steps["mean"]) / steps["std"]).transpose(2, 0, 1).astype("float32")


@slow
def test_the_onnx_file_alone_gives_predicts_answers(data, capsys, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    # Unlike a small convolutional net, a linear model cares which way is up.
    train(data, "-a", "lr", "--crop-size", 28, "--val-flip", "--pixel-range", 0, 4095)
    assert main(["export", "run", "-o", "alone.onnx"]) == 0
    photo, exif = Image.open(data / "val/red/0.jpg"), Image.Exif()
    exif[0x0112] = 6
    photo.save("turned.jpg", exif=exif)
    Image.fromarray(np.asarray(photo)[..., 0].astype("uint16") * 16).save("deep.png")
    Image.merge("RGBA", [*photo.point(lambda level: level // 3).split(), photo.split()[0]]).save("ink.png")
    files = [str(data / "val/blue/0.jpg"), "turned.jpg", "deep.png", "ink.png"]

    session = onnxruntime.InferenceSession("alone.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    (logits,) = session.run(
        None, {"images": np.stack([prepared(file, metadata["preprocessing"]) for file in files])}
    )
    entries = {
        e["path"]: e["top"]
        for e in predicted(capsys, "run", *files, "--precision", "fp32", "--loader", "torch")
    }
    for file, probabilities in zip(files, torch.tensor(logits).softmax(1).tolist(), strict=True):
        expected = {top["class"]: top["probability"] for top in entries[file]}
        assert dict(zip(metadata["labels"], probabilities, strict=True)) == pytest.approx(expected, abs=5e-3)
    assert b"site-packages" not in Path("alone.onnx").read_bytes()
