"""Table 1 of You & Lee, ICML 2025, as published: CIFAR-10, ResNet-18, eps 8/255."""

import csv
from functools import cache
from pathlib import Path


@cache
def table1() -> dict[str, dict[str, float]]:
    """Return the published figures of each row, in the paper's order."""
    with (Path(__file__).parent.parent / "protocols" / "table1.csv").open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    return {line.pop("row"): {key: float(value) for key, value in line.items() if value} for line in lines}
