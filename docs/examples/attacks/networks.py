"""A Vision Transformer that is small enough for AutoAttack on a CPU."""

from torch import nn

from bench.models.vit import VisionTransformer


def small_vit(num_classes: int) -> nn.Module:
    return VisionTransformer((3, 32, 32), num_classes, patch=8, width=48, depth=3, heads=3)
