from layers import block
from torch import nn


def network(num_classes):
    return nn.Sequential(block(4), nn.Flatten(), nn.Linear(144, num_classes))
