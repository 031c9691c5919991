"""What happens to the classifier head of `--weights`, and how its labels are mapped."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import command, metrics, saved, tiny_flags, write_split

from dali_imagenet.checkpoint.schema import read_checkpoint
from dali_imagenet.models import create_model
from dali_imagenet.models.registry import find_architecture

ROWS = {"n01440764": 0, "n02102040": 217, "n03888257": 701}


def dataset(names):
    for split in ("train", "val"):
        write_split(Path("set", split), dict.fromkeys(names, 4), seed=len(split))
    return "set"


def start_from(weights, names, *flags):
    """The head's weight and bias at the start of a run from `weights`."""
    assert command(*tiny_flags(dataset(names), "run", "--weights", weights, "--test", "--lr", 0, *flags)) == 0
    return saved("run")["state_dict"]["6.weight"], saved("run")["state_dict"]["6.bias"]


@pytest.fixture
def imagenet_weights():
    weights = create_model("tiny", 1000).state_dict()
    torch.save(weights, "imagenet.pth")
    return weights


def test_a_subset_by_wordnet_id_keeps_its_rows(imagenet_weights, capsys):
    head = start_from("imagenet.pth", ROWS)
    assert all(
        map(torch.equal, head, (imagenet_weights[key][[0, 217, 701]] for key in ("6.weight", "6.bias")))
    )
    assert "Kept the rows of this run's 3 classes from the 1000-class head" in capsys.readouterr().out


def test_other_classes_get_a_new_head(imagenet_weights, capsys):
    weight, _ = start_from("imagenet.pth", ["griffin", "unicorn"])
    assert len(weight) == 2 and not torch.equal(weight[0], imagenet_weights["6.weight"][0])
    assert torch.equal(saved("run")["state_dict"]["0.weight"], imagenet_weights["0.weight"])
    assert "Replaced the 1000-class head" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "rows", "said"),
    [
        (["blue", "green", "red"], [0, 1, 2], None),
        (["green", "red"], [1, 2], "Kept"),
        (["a", "b", "c"], None, "Replaced"),
    ],
)
def test_our_checkpoints_know_their_classes(data, names, rows, said, capsys):
    assert command(*tiny_flags(data, "first")) == 0
    capsys.readouterr()
    trained, (weight, _) = (
        saved("first")["state_dict"]["6.weight"],
        start_from("first/checkpoint.pth.tar", names),
    )
    assert torch.equal(weight, trained[rows]) if rows else not torch.isin(weight, trained).any()
    printed = capsys.readouterr().out
    assert [word for word in ("Kept", "Replaced") if word in printed] == ([said] if said else [])


def test_evaluating_maps_wordnet_ids_and_bare_numbers_to_imagenets(imagenet_weights):
    def labels():
        assert (
            command(*tiny_flags("set", "run", "-e", "--weights", "imagenet.pth", "--predictions", "p.csv"))
            == 0
        )
        return {int(line.split(",")[1]) for line in Path("p.csv").read_text().splitlines()[1:]}

    dataset(ROWS)
    assert labels() == {0, 217, 701}
    shutil.rmtree("set/val")
    shutil.copytree("set/train/n01440764", "set/val")
    Path("set/val.txt").write_text("0.jpg 0\n1.jpg 217\n2.jpg 701\n3.jpg 0\n")
    assert labels() == {0, 217, 701}


@pytest.mark.parametrize(
    "arch",
    [
        *("resnet18", "old_resnet18", "mobilenet_v3_small", "squeezenet1_1", "timm:resnet10t"),
        *(
            pytest.param(f"timm:{name}", marks=pytest.mark.slow)
            for name in ("caformer_s18", "levit_128s", "repvit_m0_9", "inception_next_atto")
        ),
    ],
)
def test_the_heads_width_is_found_in_any_order_of_keys(arch):
    weights = create_model(arch, 7).state_dict()
    safetensors.torch.save_file({key: value.contiguous() for key, value in weights.items()}, "w.safetensors")
    assert find_architecture(arch).inspect(read_checkpoint(Path("w.safetensors")), None).head_width == 7
    torch.testing.assert_close(create_model(arch, weights="w.safetensors").state_dict(), weights)


@pytest.mark.slow
def test_a_pretrained_model_knows_a_subset_before_it_has_learned_anything(real_images):
    flags = ["-d", real_images / "mini", "-a", "timm:resnet18.a1_in1k", "--pretrained", "-b", 80]
    assert command(*flags, "-c", "run", "--test", "--lr", 0, "--crop-size", 160) == 0
    assert saved("run")["num_classes"] == 20 and metrics("run")[0]["val_top1"] >= 80
