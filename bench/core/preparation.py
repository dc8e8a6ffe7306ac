"""A model's own way to resize and crop images, which a folder of images can be decoded with."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image


@dataclass(frozen=True)
class Preparation:
    settings: str  # they identify it
    apply: Callable[[Image.Image], Image.Image] = field(compare=False)  # from RGB of any size to RGB of one size
