from torch import nn


def block(channels):
    # A bias before BatchNorm has only rounding errors for a gradient, and AdamW would magnify them.
    return nn.Sequential(nn.Conv2d(1, channels, 3, bias=False), nn.BatchNorm2d(channels), nn.ReLU())
