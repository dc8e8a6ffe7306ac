"""The mathematics of adversarial training, one file per method. `__all__` is what a plug-in may rely on."""

from methods.awp import AWP
from methods.core.method import Method, Setup
from methods.core.noise import Noise
from methods.core.registry import register
from methods.core.step import Mode, Step
from methods.core.threat import to_pixel_range

__all__ = ["AWP", "Method", "Mode", "Noise", "Setup", "Step", "register", "to_pixel_range"]
