"""One network, written in the ways that people write them. Each gives the logits of `Plain` for its weights."""

import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6)
        self.second, self.fc = nn.Conv2d(6, 4, 3), nn.Linear(64, 10)

    def features(self, x):
        return self.second(self.bn(self.conv(x)).relu()).relu()

    def forward(self, x):
        return self.fc(self.features(x - 0.5).flatten(1))


class Views(Plain):
    def forward(self, x):
        return self.fc(self.features(x - 0.5).view(x.size(0), -1))


class ViewsInTraining(Plain):
    def forward(self, x):
        return Views.forward(self, x) if self.training else super().forward(x)


class SqueezesLogits(Plain):
    def forward(self, x):
        return super().forward(x).squeeze()


class SqueezesFeatures(Plain):
    def forward(self, x):
        logits = self.fc(self.features(x - 0.5).reshape(-1, 64, 1, 1).squeeze())
        return logits + 0 * logits.sum(dim=1, keepdim=True)


class ChangesItsInput(Plain):
    def forward(self, x):
        x -= 0.5
        return self.fc(self.features(x).flatten(1))


class TrainReturnsNothing(Plain):
    def train(self, mode=True):
        super().train(mode)


class KeepsFeatures(Plain):
    def forward(self, x):
        self.kept = [self.features(x - 0.5)]
        return self.fc(self.kept[0].flatten(1))


class NormalisesWeights(Plain):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.conv)
        nn.utils.parametrizations.weight_norm(self.fc)


class Prints(Plain):
    def __init__(self):
        super().__init__()
        print("| Plain 2x6")


class NeedsFp32(Plain):
    def forward(self, x):
        features = self.features(x - 0.5)
        features.detach().cpu().numpy()
        return self.fc(features.flatten(1))


HABITS = [
    Views, ViewsInTraining, SqueezesLogits, SqueezesFeatures, ChangesItsInput, TrainReturnsNothing, KeepsFeatures,
    NormalisesWeights, Prints, NeedsFp32,
]  # fmt: skip


class HidesAPath(Plain):
    """Another function: half of its gradient is hidden, which tracing does not see."""

    def forward(self, x):
        with torch.no_grad():
            hidden = self.features(x)
        return self.fc((hidden + self.features(1 - x)).flatten(1))
