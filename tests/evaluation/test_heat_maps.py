"""Heat maps point at the evidence, in networks of any kind."""

import pytest
import timm
import torch
from PIL import Image
from support import pillow_input
from timm.models import SwinTransformer, VisionTransformer
from torch import nn
from torch.nn import functional

from dali_imagenet.evaluation.heat_maps import heat_maps
from dali_imagenet.models.imagenet import imagenet_wordnet_ids

SMALL = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "num_classes": 3}
MODELS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    ),
    "class token": lambda: VisionTransformer(**SMALL, depth=1, num_heads=2, reg_tokens=2),
    "mean of tokens": lambda: VisionTransformer(**SMALL, depth=1, num_heads=2, global_pool="avg"),
    "windows": lambda: SwinTransformer(**SMALL, depths=(1,), num_heads=(2,), window_size=2),
}


def marked_images(count):
    """A red, green or blue patch on noise. The patch's colour is the label."""
    images, labels = 0.1 * torch.randn(count, 3, 16, 16), torch.arange(count) % 3
    places = torch.randperm(count) % 16
    for image, label, place in zip(images, labels, places.tolist(), strict=True):
        top, left = 4 * (place // 4), 4 * (place % 4)
        image[label, top : top + 4, left : left + 4] = 2
    return images, labels, places


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_the_hottest_place_is_the_one_that_decides(kind):
    torch.manual_seed(0)
    model = MODELS[kind]()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        images, labels, _ = marked_images(18)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels, places = marked_images(48)
    hits = heat_maps(model.eval(), images, labels).flatten(1).argmax(1) == places
    # Chance is 1 in 16. Attention within a window spreads the evidence over its four places.
    assert hits.float().mean() > (0.3 if kind == "windows" else 0.7)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k"])
def test_of_two_photographs_a_pretrained_model_looks_at_the_one_that_it_is_asked_about(name, real_images):
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    files = sorted((real_images / "sample200/val").glob("*/*"))[::50]
    halves = [pillow_input(Image.open(file).convert("RGB").resize((112, 224))) for file in files]
    images = torch.stack([torch.cat([halves[n], halves[n - 1]], dim=2) for n in range(len(files))])
    labels = torch.tensor([imagenet_wordnet_ids().index(file.parent.name) for file in files])
    columns = heat_maps(model, images, labels).sum(dim=(0, 1))
    half = len(columns) // 2
    assert columns[:half].sum() > 3 * columns[-half:].sum()


def test_a_resnets_map_is_its_class_activation_map():
    torch.manual_seed(0)
    model, images = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(2, 3, 128, 128)
    with torch.no_grad():
        answers, weight = model(images).argmax(1), model.fc.weight - model.fc.weight.mean(0)
        expected = torch.einsum("nchw,nc->nhw", model.forward_features(images), weight[answers])
        expected = (expected - expected.mean((1, 2), keepdim=True)).relu()
        found = heat_maps(model, images, answers)
    torch.testing.assert_close(found, expected / expected.amax((1, 2), keepdim=True), atol=1e-4, rtol=0)


def test_a_model_without_a_grid_has_none():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    assert heat_maps(model, torch.randn(1, 3, 4, 4), torch.tensor([0])) is None
