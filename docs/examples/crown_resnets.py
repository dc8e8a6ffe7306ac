"""An example model file: the two small CIFAR-10 ResNets whose weights alpha-beta-CROWN publishes.

Parameter names must match the checkpoint's. These weights expect standardised images, so give --mean and --std.
"""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, stem: int, stages: int, classes: int) -> None:
        super().__init__()
        width, side = 2 * stem, 16 // 2**stages
        self.conv1 = nn.Conv2d(3, stem, 3, 2, 1)
        self.layer1 = nn.Sequential(Block(stem, width, 2), Block(width, width, 1))
        self.layer2 = nn.Sequential(Block(width, width, 2), Block(width, width, 1)) if stages == 2 else nn.Identity()
        self.linear1, self.linear2 = nn.Linear(width * side**2, 100), nn.Linear(100, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.linear1(self.layer2(self.layer1(self.conv1(x).relu())).flatten(1)).relu())


def resnet2b(num_classes: int) -> nn.Module:
    return ResNet(8, 1, num_classes)


def resnet4b(num_classes: int) -> nn.Module:
    return ResNet(16, 2, num_classes)
