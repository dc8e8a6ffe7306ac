from methods import register
from methods.elle_a import ELLEA


@register("heir")
class Heir(ELLEA):
    """Its code hash covers a packaged method's file too."""

    max_weight: float = 4.0
