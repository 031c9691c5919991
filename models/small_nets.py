"""The Horovod-style trainer's small classifiers. They have its layer names, so its weights load."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

# The convolutions in each stage, by depth (Simonyan and Zisserman, 2014, table 1).
VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_VGG_WIDTHS = (64, 128, 256, 512, 512)
_MNIST_PIXELS = 28 * 28


class CifarVGG(nn.Module):
    """A VGG for 32 px, with BatchNorm and a single linear layer."""

    def __init__(self, depth: int, num_classes: int) -> None:
        super().__init__()
        self.features, inputs = nn.Sequential(), 3
        for width, count in zip(_VGG_WIDTHS, VGG_STAGES[depth], strict=True):
            for _ in range(count):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width)])
                self.features.append(nn.ReLU(inplace=True))
                inputs = width
            self.features.append(nn.MaxPool2d(2))
        self.fc = nn.Linear(inputs, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images).mean(dim=(2, 3)))


class MnistNet(nn.Module):
    """Two convolutions and two linear layers, for grey images of 28 px."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.fc1, self.fc2 = nn.Linear(20 * 4 * 4, 50), nn.Linear(50, num_classes)
        self.pool = nn.Sequential(nn.MaxPool2d(2), nn.ReLU())
        self.channel_dropout, self.dropout = nn.Dropout2d(), nn.Dropout()

    def forward(self, images: Tensor) -> Tensor:
        features = self.pool(self.conv1(images.mean(dim=1, keepdim=True)))
        features = self.pool(self.channel_dropout(self.conv2(features)))
        return self.fc2(self.dropout(self.fc1(features.flatten(1)).relu()))


class Perceptron(nn.Module):
    """Linear layers with ReLUs between them, for grey images of 28 px."""

    def __init__(self, hidden_sizes: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        for number, sizes in enumerate(pairwise([_MNIST_PIXELS, *hidden_sizes, num_classes]), start=1):
            self.add_module(f"fc{number}", nn.Linear(*sizes))

    def forward(self, images: Tensor) -> Tensor:
        *hidden, head = self.children()
        features = images.mean(dim=1).flatten(1)
        for layer in hidden:
            features = functional.relu(layer(features))
        return head(features)
