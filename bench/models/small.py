"""Small networks: two from the MNIST literature, and three that train in seconds or minutes on a CPU."""

from collections import OrderedDict
from itertools import pairwise

from torch import nn

Shape = tuple[int, int, int]  # channels, height, width


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    """Return the MNIST network of TRADES (Zhang et al., ICML 2019), named and initialised as in its code."""
    channels, height, width = shape
    padding = 0 if min(height, width) >= 16 else 1  # or nothing would be left of the image
    rows, columns = (side // 4 if padding else ((side - 4) // 2 - 4) // 2 for side in (height, width))
    convs = [nn.Conv2d(i, o, 3, padding=padding) for i, o in pairwise((channels, 32, 32, 64, 64))]
    output = nn.Linear(200, classes)
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight)
        assert conv.bias is not None
        nn.init.zeros_(conv.bias)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    features = named(
        conv1=convs[0], relu1=nn.ReLU(), conv2=convs[1], relu2=nn.ReLU(), maxpool1=nn.MaxPool2d(2),
        conv3=convs[2], relu3=nn.ReLU(), conv4=convs[3], relu4=nn.ReLU(), maxpool2=nn.MaxPool2d(2),
    )  # fmt: skip
    classifier = named(
        fc1=nn.Linear(64 * rows * columns, 200), relu1=nn.ReLU(), drop=nn.Dropout(0.5),
        fc2=nn.Linear(200, 200), relu2=nn.ReLU(), fc3=output,
    )  # fmt: skip
    return named(feature_extractor=features, flatten=nn.Flatten(), classifier=classifier)


def fast_mnist(shape: Shape, classes: int) -> nn.Module:
    """Return the MNIST network of Wong, Rice and Kolter, ICLR 2020."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *head(32 * (height // 4) * (width // 4), 100, classes),
    )


def digits_cnn(shape: Shape, classes: int) -> nn.Module:
    """Return a network of two convolutions with BatchNorm, for images as small as 8x8."""
    channels, height, width = shape
    return nn.Sequential(
        *normalised_conv(channels, 8, kernel=3, stride=1),
        *normalised_conv(8, 16, kernel=4, stride=2),
        *head(16 * (height // 2) * (width // 2), 64, classes),
    )


def tiny_cnn(shape: Shape, classes: int) -> nn.Module:
    """Return a network of three convolutions with BatchNorm, each of which halves the image's sides."""
    channels, height, width = shape
    return nn.Sequential(
        *normalised_conv(channels, 16, kernel=4, stride=2),
        *normalised_conv(16, 32, kernel=4, stride=2),
        *normalised_conv(32, 64, kernel=4, stride=2),
        *head(64 * (height // 8) * (width // 8), 128, classes),
    )


def pooled_cnn(shape: Shape, classes: int) -> nn.Module:
    """Return a network of three convolutions with BatchNorm, which ends in average pooling as a ResNet does.

    It has no hidden linear layer, whose ReLUs can all die under a ResNet's recipe.
    """
    channels, _, _ = shape
    return nn.Sequential(
        *normalised_conv(channels, 32, kernel=4, stride=4, padding=0),
        *normalised_conv(32, 64, kernel=3, stride=2),
        *normalised_conv(64, 128, kernel=3, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, classes),
    )


def normalised_conv(inputs: int, outputs: int, kernel: int, stride: int, padding: int = 1) -> list[nn.Module]:
    """Return a convolution, its BatchNorm and a ReLU."""
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def head(inputs: int, hidden: int, classes: int) -> list[nn.Module]:
    """Return the layers from a feature map of `inputs` values, through one hidden layer, to the logits."""
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes)]


def named(**layers: nn.Module) -> nn.Sequential:
    """Return the layers in sequence, under the names that their weights have in a checkpoint."""
    return nn.Sequential(OrderedDict(layers))
