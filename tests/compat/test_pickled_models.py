"""`torch.save(model)` stores each class by its module's name, so those names must keep importing."""

import pickle

import pytest

from dali_imagenet.models import create_model


@pytest.mark.parametrize(
    ("arch", "module", "name"),
    [
        ("resnet20", "small_resnet", "SmallResNet"),
        ("resnet20", "small_resnet", "_Block"),
        ("old_resnet18", "network", "Network"),
    ],
)
def test_the_classes_of_a_released_model_unpickle(arch, module, name):
    found = pickle.loads(f"cdali_imagenet.models.{module}\n{name}\n.".encode())
    assert found in map(type, create_model(arch).modules())
