"""Sizes and augmentation that change in a run."""

import copy
import math
import pickle
import signal

import numpy as np
import pytest
import timm
import torch
from support import after_each_step, assert_same_training, command, concatenated, saved, signalled
from torchvision.models import VisionTransformer

from dali_imagenet import Config, UserError
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.models.resizable_vit import make_resizable
from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.optim.registry import make_schedule
from dali_imagenet.pipelines import Augmentation, train_loader
from dali_imagenet.utils.schedules import progressive_size

FAST = Config(recipe="deit-s-fast")


def flags(data, folder, *more):
    model = ["--model-kwargs", "depth=1", "embed_dim=12", "patch_size=8", "--precision", "fp32"]
    sizes = ["--crop-size", 40, "--epochs", 5, "--global-batch-size", 24, "--loader", "torch"]
    return ["-d", data, "-c", folder, "--recipe", "deit-s-fast", *model, *sizes, *more]


def test_the_recipe_spends_the_compute_of_100_epochs_in_the_sources_shares():
    curriculum = Curriculum.of(FAST)
    costs = {size: len(epochs) * (size / 224) ** 2 for size, epochs in curriculum.stages}
    assert costs == pytest.approx({96: 20, 160: 40, 192: 20, 224: 20}, abs=0.6)


def test_the_recipes_learning_rate_and_magnitude_follow_the_sources_ten_runs():
    """The source trains a tenth of a run for each, of as many epochs as cost 100 at 224 px."""
    expected, finished, earlier = [], 0, 96
    for magnitude, size in enumerate([96] * 2 + [160] * 4 + [192] * 2 + [224] * 2):
        epochs, warmup = (int(share * 100 * (224 / size) ** 2) for share in (1, 0.2))
        start, finished = round(finished * earlier**2 / size**2), int(epochs / 10 * (magnitude + 1))
        for epoch in range(start, finished):
            cosine = (1 + math.cos(math.pi * (epoch - warmup) / (epochs - warmup))) / 2
            expected.append((4e-3 * (epoch / warmup if epoch < warmup else cosine), magnitude))
        earlier = size
    rates, magnitudes = np.transpose(expected)
    schedule, curriculum = make_schedule(FAST, 4096, 312), Curriculum.of(FAST)
    assert len(expected) == FAST.epochs
    assert list(map(schedule, range(FAST.epochs))) == pytest.approx(rates, abs=6e-5)
    differences = [curriculum.magnitude(0, 9, epoch) for epoch in range(FAST.epochs)] - magnitudes
    assert abs(differences).max() <= 1 and np.count_nonzero(differences) < 9  # a step may be an epoch off


@pytest.mark.parametrize("epochs", [1, 2, 24, 88])
def test_progressive_resizing_has_ffcvs_sizes(epochs):
    curriculum = Curriculum.of(
        Config(epochs=epochs, start_crop_size=88, crop_size=200, resize_span=(0.3, 0.8))
    )
    size = progressive_size(88, 200, round(0.3 * epochs), round(0.8 * epochs))
    assert list(map(curriculum.size, range(epochs))) == list(map(size, range(epochs)))


@pytest.mark.parametrize("epochs", [1, 2, 3, 10, 2**31 - 1])
def test_a_run_of_any_length_ends_at_the_full_size_and_magnitude(epochs):
    curriculum = Curriculum.of(Config(recipe="deit-s-fast", epochs=epochs))
    assert (curriculum.size(epochs - 1), curriculum.magnitude(0, 9, epochs - 1)) == (224, 9)


def test_a_crop_size_scales_the_early_sizes_of_lower_layers():
    assert Config(recipe="deit-s-fast", crop_size=112).early_crop_sizes == (48, 80, 80, 96)
    assert ConfigLayers({"recipe": "fast", "crop_size": 96}).given.start_crop_size == 80
    from_file = ConfigLayers({"crop_size": 32}, {"crop_size": 64, "early_crop_sizes": (16, 32)})
    assert from_file.given.early_crop_sizes == (8, 16)
    assert Config(recipe="fast", crop_size=96, start_crop_size=32).start_crop_size == 32
    stored = {"recipe": "fast", "crop_size": 96, "start_crop_size": None}  # as earlier releases left it
    assert ConfigLayers({"crop_size": 96}).merge(stored).start_crop_size is None


def test_either_rule_replaces_the_other_and_both_are_refused():
    assert ConfigLayers({"recipe": "deit-s-fast", "start_crop_size": 224}).given.early_crop_sizes == ()
    assert Config(recipe="fast", early_crop_sizes=[96]).start_crop_size is None
    with pytest.raises(UserError, match="Give one of them"):
        Config(start_crop_size=96, early_crop_sizes=[96])
    with pytest.raises(UserError, match=r"--early-crop-sizes \(256\) must be at most --crop-size"):
        Curriculum.of(Config(crop_size=224, early_crop_sizes=[256]))


def test_the_warm_up_keeps_its_share_as_the_stages_do():
    assert Config(recipe="deit-s-fast", epochs=117).warmup_epochs == 54


@pytest.mark.parametrize(
    "name", ["deit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "vit_wee_patch16_reg1_gap_256"]
)
def test_a_timm_vit_has_the_logits_and_gradients_of_timms_dynamic_size(name):
    options = {"img_size": 80, "depth": 1, "embed_dim": 12, "num_heads": 3, "num_classes": 3}
    own, peer = timm.create_model(name, **options), timm.create_model(name, dynamic_img_size=True, **options)
    torch.nn.init.normal_(own.pos_embed)
    make_resizable(own)
    own = copy.deepcopy(own)  # as the self-check of CUDA graphs does
    peer.load_state_dict(own.state_dict())
    for size in (16, 48, 80):
        images = torch.randn(2, 3, size, size)
        logits = [model(images) for model in (own, peer)]
        torch.testing.assert_close(*logits)
        pairs = zip(logits, (own, peer), strict=True)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.pos_embed) for y, model in pairs))


def test_torchvisions_vit_is_unchanged_at_its_size_and_learns_its_positions_at_another():
    model, images = VisionTransformer(32, 8, 1, 2, 8, 8, num_classes=3), torch.randn(2, 3, 32, 32)
    torch.nn.init.normal_(model.heads.head.weight)
    before = model(images)
    make_resizable(model)
    assert torch.equal(model(images), before)
    model = pickle.loads(pickle.dumps(model))  # as `torch.save(model)` in a hook does
    model(images[..., :16, :16]).square().sum().backward()
    assert model.encoder.pos_embedding.grad.abs().sum(2).all()


def test_the_loader_has_each_epochs_magnitude(data):
    def images(constant, **options):
        augmentation = Augmentation(auto_augment="randaugment", randaugment_magnitude=constant)
        loader = train_loader(data / "train", 48, 16, backend="torch", augmentation=augmentation, **options)
        return concatenated(loader.epoch(2))[0]

    assert torch.equal(images(9, magnitude=float), images(2))
    assert not torch.equal(images(9), images(2))


@pytest.mark.slow
def test_a_vit_trains_on_whole_patches_resumes_exactly_and_is_saved_as_the_plain_model(data, capsys):
    sizes = []
    with after_each_step(lambda _, phase: phase.name == "train" and sizes.append(phase.batch[0].shape[-1])):
        assert command(*flags(data, "whole", "--ema-decay", 0.5)) == 0
    assert sizes == [16] * 4 + [32] * 4 + [40] * 2
    assert "Epochs: 2 at 16 px, 2 at 32 px, 1 at 40 px" in capsys.readouterr().out
    assert signalled(signal.SIGTERM, 3, *flags(data, "run", "--ema-decay", 0.5)) == 143
    assert signalled(signal.SIGTERM, 8, *flags(data, "run", "--resume", "auto")) == 143
    assert command("--resume", "run", "--loader", "torch") == 0
    assert_same_training("whole", "run")
    options = {"img_size": 40, "depth": 1, "embed_dim": 12, "patch_size": 8, "num_classes": 3}
    timm.create_model("deit_small_patch16_224", **options).load_state_dict(saved("run")["state_dict"])


@pytest.mark.slow
def test_a_model_of_one_size_is_refused_with_flags_that_work(data, capsys):
    eva = ["depth=1", "embed_dim=24", "num_heads=3"]
    more = flags(data, "run", "-a", "timm:eva02_tiny_patch14_224", "--crop-size", 28, "-t", "--model-kwargs")
    assert command(*more, *eva) == 2
    assert "Give --start-crop-size 28 to train at one size, or add dynamic_img" in capsys.readouterr().err
    assert command(*more, *eva, "--start-crop-size", 28) == 0
    assert command(*more, *eva, "dynamic_img_size=True") == 0


@pytest.mark.slow
def test_a_vit_is_still_refused_another_size_in_validation_which_evaluate_could_not_repeat(data, capsys):
    assert command(*flags(data, "run", "--val-crop-size", 48)) == 2
    assert "cannot take 48 px" in capsys.readouterr().err
