"""Residual networks for small images, with the field's usual parameter names so that public weights load."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import relu

RESNET_WIDTHS = (64, 128, 256, 512)

Block = Callable[[int, int, int], nn.Module]


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution without bias, padded so that only its stride shrinks the image."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def stage(block: Block, inputs: int, outputs: int, stride: int, depth: int = 2) -> nn.Sequential:
    """Return `depth` blocks in a row. Only the first changes the number of channels and has the stride."""
    first = block(inputs, outputs, stride)
    rest = [block(outputs, outputs, 1) for _ in range(depth - 1)]
    return nn.Sequential(first, *rest)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = conv(inputs, outputs, stride=stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn1(self.conv1(x)).relu_()
        out = self.bn2(self.conv2(out))
        return out.add_(self.shortcut(x)).relu_()


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, raw_shortcut: bool) -> None:
        super().__init__()
        self.raw_shortcut = raw_shortcut
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, stride=stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.shortcut = nn.Sequential(conv(inputs, outputs, 1, stride)) if stride != 1 or inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        out = self.bn2(self.conv1(active)).relu_()
        out = self.conv2(out)
        if self.shortcut is None:
            return out.add_(x)
        return out.add_(self.shortcut(x if self.raw_shortcut else active))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, stride=stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.dropout = nn.Dropout(dropout)
        self.convShortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        out = self.bn2(self.conv1(active)).relu_()
        out = self.conv2(self.dropout(out))
        return out.add_(x if self.convShortcut is None else self.convShortcut(active))


class ResNet18(nn.Module):
    """He et al., CVPR 2016, with a 3x3 stem and no max-pool."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.conv1 = conv(channels, 64)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = resnet_stages(BasicBlock)
        self.linear = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
        return self.linear(x.mean((2, 3)))


class PreActResNet18(nn.Module):
    """He et al., ECCV 2016. The defaults give the form of Rice, Wong and Kolter.

    With `raw_shortcut`, a projection takes its block's input before BatchNorm and ReLU. No weight's name shows that.
    """

    def __init__(self, channels: int, classes: int, raw_shortcut: bool = False, final_bn: bool = True) -> None:
        super().__init__()
        block = partial(PreActBlock, raw_shortcut=raw_shortcut)
        self.conv1 = conv(channels, RESNET_WIDTHS[0])
        self.layer1, self.layer2, self.layer3, self.layer4 = resnet_stages(block)
        self.bn = nn.BatchNorm2d(RESNET_WIDTHS[-1]) if final_bn else None
        self.linear = nn.Linear(RESNET_WIDTHS[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = layer(x)
        if self.bn is not None:
            x = relu(self.bn(x))
        return self.linear(x.mean((2, 3)))


def resnet_stages(block: Block) -> list[nn.Sequential]:
    """Return the four stages of a ResNet-18. Each but the first doubles the channels and halves the image's sides."""
    stages = []
    inputs = RESNET_WIDTHS[0]
    for outputs in RESNET_WIDTHS:
        stride = 1 if inputs == outputs else 2
        stages.append(stage(block, inputs, outputs, stride))
        inputs = outputs
    return stages


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis, BMVC 2016, named and initialised as in the TRADES code."""

    def __init__(self, channels: int, classes: int, depth: int, width: int, dropout: float) -> None:
        super().__init__()
        group = partial(stage, partial(WideBlock, dropout=dropout), depth=(depth - 4) // 6)
        self.conv1 = conv(channels, 16)
        self.block1 = nn.ModuleDict({"layer": group(16, 16 * width, 1)})
        self.block2 = nn.ModuleDict({"layer": group(16 * width, 32 * width, 2)})
        self.block3 = nn.ModuleDict({"layer": group(32 * width, 64 * width, 2)})
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, classes)
        nn.init.zeros_(self.fc.bias)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        for block in (self.block1, self.block2, self.block3):
            x = block["layer"](x)
        x = relu(self.bn1(x))
        return self.fc(x.mean((2, 3)))
