"""`Network`, the model class of the legacy scripts."""

from collections import OrderedDict

import torchvision
from torch import Tensor, nn

from dali_imagenet.utils.errors import UserError

BACKBONES = {f"old_resnet{depth}": f"resnet{depth}" for depth in (18, 34, 50, 101, 152)}


class Network(nn.Module):
    """A torchvision ResNet backbone, followed by global pooling and a linear classifier.

    Its state dict's keys start with `backbone.` and `classifier.`.

    Args:
        backbone: "old_resnet18", "old_resnet34", "old_resnet50", "old_resnet101" or "old_resnet152".
        num_classes: The number of logits.
    """

    def __init__(self, backbone: str = "old_resnet18", num_classes: int = 1000) -> None:
        super().__init__()
        if backbone not in BACKBONES:
            raise UserError(f"Unknown backbone {backbone!r}. Use one of {', '.join(BACKBONES)}.")
        resnet = torchvision.models.get_model(BACKBONES[backbone], num_classes=num_classes)
        stages = [(name, stage) for name, stage in resnet.named_children() if name not in ("avgpool", "fc")]
        self.backbone = nn.Sequential(OrderedDict(stages))
        self.pool = resnet.avgpool
        self.classifier = resnet.fc

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the pooled features and the logits.

        Args:
            images: A normalized batch, N x 3 x H x W.

        Returns:
            `(features, logits)`, each with a row for each image.
        """
        features = self.pool(self.backbone(images)).flatten(1)
        return features, self.classifier(features)


def network_key(key: str) -> str:
    """Translate a torchvision ResNet's state dict key to that of a `Network`."""
    module, _, rest = key.partition(".")
    return f"classifier.{rest}" if module == "fc" else f"backbone.{key}"


def resnet_key(key: str) -> str:
    """The reverse of `network_key`."""
    module, _, rest = key.partition(".")
    return f"fc.{rest}" if module == "classifier" else rest
