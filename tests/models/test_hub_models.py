"""Folders and Hub models of timm and transformers, against those libraries themselves."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hub_models import (
    CLASSES,
    DINO,
    VIT,
    our_logits,
    save_timm,
    save_transformers,
    timms_logits,
    transformers_logits,
)
from PIL import Image
from support import command, evaluated, predicted, saved

from dali_imagenet import load_model
from dali_imagenet.assembly.trained_model import load_trained
from dali_imagenet.checkpoint.hub import UnavailableError
from dali_imagenet.cli.main import main
from dali_imagenet.config.options import Config
from dali_imagenet.models import create_model
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.optim.registry import make_optimizer
from dali_imagenet.utils.errors import UserError

slow = pytest.mark.slow


@pytest.fixture
def paths(data):
    return sorted(data.glob("val/*/[01].jpg"))


def change_config(folder, **changes):
    """A value of None removes its key."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize("name", ["local-dir:net", "net", "net/model.safetensors"])
def test_timms_folder_brings_its_pooling_preprocessing_and_labels(paths, name):
    save_timm("net", global_pool="max")
    loaded = load_model(name)
    assert loaded.classes == CLASSES
    torch.testing.assert_close(our_logits(loaded, paths), timms_logits("local-dir:net", paths))


def test_pooling_that_an_earlier_timm_wrote_at_the_top_is_followed():
    model, images = save_timm("net", global_pool="max"), torch.randn(2, 3, 32, 32)
    change_config("net", model_args=None, global_pool="max")
    torch.testing.assert_close(load_model("net").model(images), model(images))


def test_create_model_takes_a_folder_with_its_weights_or_without():
    model, images = save_timm("net", "test_vit"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(create_model("local-dir:net", pretrained=True).eval()(images), model(images))
    torch.testing.assert_close(
        create_model("net/model.safetensors", pretrained=True).eval()(images), model(images)
    )
    assert create_model("local-dir:net", 5)(images).shape == (2, 5)


def test_the_test_size_of_a_folder_is_its_own():
    save_timm("net")
    tested = load_trained("net", {}, test_size=True).preprocessing
    assert (tested.crop_size, tested.mean) == (48, (0.2, 0.4, 0.6))


@slow
def test_an_evaluation_matches_the_folders_labels_by_name(data):
    save_timm("net")
    images = sorted(data.glob("val/*/*.jpg"))
    answers = timms_logits("local-dir:net", images).argmax(1)
    right = np.mean(
        [CLASSES[answer] == path.parent.name for answer, path in zip(answers, images, strict=True)]
    )
    results = evaluated("net", data / "val", "--loader", "torch", "--precision", "fp32")
    assert Path(results["model"]["file"]).samefile("net")
    (result,) = results["sets"].values()
    assert result["top1"] == pytest.approx(100 * right, abs=0.01)


def test_another_programs_config_is_ignored():
    torch.save(create_model("tiny", 3).state_dict(), "w.pth")
    Path("config.json").write_text('{"model_type": "resnet", "architecture": "mine", "lr": 0.1}')
    assert load_model("w.pth", arch="tiny").classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "no_such_net"}, "Unknown architecture"),
        ({"label_names": list("abcd")}, "names 4 classes"),
        ({"pretrained_cfg": {"interpolation": "hamming"}}, "interpolation is not one of"),
        ({"label_names": 7}, "cannot be read"),
        ({"model_args": {"in_chans": 4}}, "4 input channels"),
        ({"pretrained_cfg": {"input_size": [3, 32, 48]}}, "not square"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(changes, message):
    save_timm("net")
    change_config("net", **changes)
    with pytest.raises(UserError, match=message):
        load_model("net")


@pytest.mark.parametrize("length", [0, 60])
def test_a_config_that_was_cut_short_is_not_ignored(length):
    save_timm("net")
    os.truncate("net/config.json", length)
    with pytest.raises(UserError, match="is damaged"):
        load_model("net/model.safetensors", arch="timm:test_resnet")


def test_a_config_cannot_name_code_to_import():
    save_timm("net")
    Path("evil.py").write_text("open('ran', 'w')")
    own = {"arch": "evil.py:net", "model_kwargs": [], "crop_size": 32, "val_crop_size": None, "val_size": 32}
    own |= {"interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.5] * 3}
    Path("net/config.json").write_text(json.dumps({"dali_imagenet": own}))
    for load in (load_model, create_model):
        with pytest.raises(UserError, match="only you may ask for"):
            load("local-dir:net")
    assert main(["train", "-a", "local-dir:net", "--synthetic"]) == 2
    assert not Path("ran").exists()


RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
MOBILE_VIT = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 6 + [16], "num_attention_heads": 2}
CLIP = {"vision_config": VIT, "text_config": {"hidden_size": 8, "num_attention_heads": 1}}


@slow
@pytest.mark.parametrize(
    ("model", "processor", "fields", "processing"),
    [
        ("ViTForImageClassification", "ViT", VIT, {}),
        ("DeiTForImageClassificationWithTeacher", "DeiT", VIT, {"size": 39, "crop_size": 32}),
        ("ResNetForImageClassification", "ConvNext", RESNET, {"crop_pct": 0.9}),
        ("CLIPForImageClassification", "CLIP", CLIP, {"crop_size": 32}),
        ("MobileViTForImageClassification", "MobileViT", MOBILE_VIT, {"size": 72, "crop_size": 64}),  # BGR
    ],
)
def test_transformers_folder_gives_its_logits(paths, model, processor, fields, processing):
    save_transformers("net", model, processor, fields, **processing)
    loaded = load_model("net")
    assert loaded.classes == CLASSES
    torch.testing.assert_close(
        our_logits(loaded, paths), transformers_logits("net", paths), atol=2e-3, rtol=0
    )


@slow
def test_weights_in_shards_are_joined(paths):
    model = save_transformers("net")
    Path("net/model.safetensors").unlink()
    model.save_pretrained("net", max_shard_size="8KB")
    assert len(list(Path("net").glob("*.safetensors"))) > 1
    expected = transformers_logits("net", paths)
    torch.testing.assert_close(our_logits(load_model("net"), paths), expected, atol=2e-3, rtol=0)


@slow
def test_a_repositorys_code_is_never_run():
    save_transformers("net")
    Path("net/evil.py").write_text("open('ran', 'w')")
    code = dict.fromkeys(["AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor"], "evil.Net")
    change_config("net", auto_map=code, attn_implementation="a/b", _attn_implementation="a/b")
    assert load_model("net").classes == CLASSES
    change_config("net", model_type="evil")
    with pytest.raises(UserError, match="is never run"):
        load_model("net")
    assert not Path("ran").exists()


@slow
def test_a_model_without_its_processor_needs_the_statistics(data):
    save_transformers("net")
    Path("net/preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="no preprocessor_config") as refusal:
        load_model("net")
    flags = str(refusal.value).partition("such as ")[2].removesuffix(".").split()
    assert main(["predict", "net", str(data / "val/red/0.jpg"), "--loader", "torch", *flags]) == 0


@slow
@pytest.mark.parametrize(
    "kind", ["ViTModel", "DINOv3ViTModel"]
)  # transformers has no classifier for the second
def test_a_backbone_gives_features_and_no_answers(paths, kind):
    model = save_transformers("net", kind)
    assert main(["predict", "net", str(paths[0])]) == 2
    flags = ["--features", "f.npz", "--loader", "torch", "--precision", "fp32"]
    assert main(["predict", "net", *map(str, paths), *flags]) == 0
    squashed = [np.asarray(Image.open(path).resize((32, 32), Image.Resampling.BILINEAR)) for path in paths]
    images = torch.tensor(np.stack(squashed)).permute(0, 3, 1, 2) / 127.5 - 1
    expected = model(images).last_hidden_state[:, 0].detach().numpy()
    np.testing.assert_allclose(np.load("f.npz")["features"], expected, atol=0.03)


def test_timms_backbone_gives_what_follows_its_last_hidden_layer(paths):
    model, images = save_timm("net", "test_convnext", labels=[]), torch.randn(2, 3, 32, 32)
    loaded = load_model("net")
    assert loaded.classes == []
    torch.testing.assert_close(loaded.model(images), model(images))


def test_other_weights_take_the_model_and_preprocessing_of_a_folder(paths):
    torch.save(save_timm("net", global_pool="max").state_dict(), "w.pth")
    loaded = load_model("w.pth", arch="local-dir:net")
    torch.testing.assert_close(our_logits(loaded, paths), timms_logits("local-dir:net", paths))


@slow
def test_a_multi_label_model_is_not_read_as_one_choice(paths, capsys):
    save_transformers("net")
    change_config("net", problem_type="multi_label_classification")
    entries = predicted(capsys, "net", *paths, "--loader", "torch")
    ours = torch.tensor([list(entry["probabilities"].values()) for entry in entries])
    torch.testing.assert_close(ours, transformers_logits("net", paths).sigmoid(), rtol=0, atol=5e-3)


@slow
def test_a_backbone_trains_with_a_frozen_body_and_resumes_without_its_folder(data):
    save_transformers("net", "Dinov2Model", fields=DINO)
    body = safetensors.torch.load_file("net/model.safetensors")
    flags = ["-d", data, "-c", "run", "-a", "./net", "--pretrained", "--freeze", "--resume", "auto"]
    flags += ["--model-kwargs", "drop_path_rate=0.1", "--loader", "torch"]
    assert command(*flags, "--epochs", 1) == 0
    first = saved("run")["state_dict"]
    shutil.rmtree("net")
    assert command(*flags, "--epochs", 2) == 0
    last = saved("run")["state_dict"]
    assert [key for key in last if not last[key].equal(first[key])] == [
        "classifier.weight",
        "classifier.bias",
    ]
    assert last["dinov2.layernorm.weight"].equal(body["layernorm.weight"])


@slow
def test_a_resume_with_another_folder_is_refused(data):
    save_timm("net"), save_timm("other", "test_vit")
    flags = ["-d", data, "-c", "run", "--pretrained", "--resume", "auto", "--loader", "torch"]
    assert command(*flags, "-a", "local-dir:net", "--epochs", 1) == 0
    assert command(*flags, "-a", "local-dir:other", "--epochs", 2) == 2


@slow
def test_layer_decay_follows_the_blocks_of_a_transformers_model():
    pytest.importorskip("transformers")
    architecture = find_architecture("hf-transformers:vit").with_keywords(VIT)
    model = architecture.build(3, 32)
    groups = make_optimizer(Config(layer_decay=0.5), model, architecture.head_keys(32)).param_groups
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    assert list(dict.fromkeys(scales[parameter] for parameter in model.parameters())) == [
        1 / 8,
        1 / 4,
        1 / 2,
        1,
    ]


def from_the_hub(name, **options):
    try:
        return load_trained(name, {}, **options)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("REQUIRE_HUB_MODELS") else pytest.skip)(str(error))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "peer"),
    [("hf-hub:timm/resnet18.a1_in1k", timms_logits), ("microsoft/resnet-50", transformers_logits)],
)
def test_published_classifiers_give_their_librarys_logits(real_images, name, peer):
    from_the_hub(name)
    paths, loaded = sorted(real_images.glob("mini/val/*/*"))[::13][:4], load_model(name)
    torch.testing.assert_close(our_logits(loaded, paths), peer(name, paths), atol=0.02, rtol=0)
    assert loaded.classes[0] == "n01440764"


@pytest.mark.integration
def test_dinov2s_features_begin_with_its_pooled_output():
    transformers = pytest.importorskip("transformers")
    trained, images = from_the_hub("facebook/dinov2-small", needs_head=False), torch.randn(2, 3, 56, 56)
    expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(images).pooler_output
    torch.testing.assert_close(trained.feature_reader()(trained.model, images)[:, :384], expected)
