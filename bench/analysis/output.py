"""What every analysis leaves behind: its numbers as CSV, and a Markdown page with its table and figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.checkpoints.subject import Subject
from bench.common.console import say
from bench.common.files import write_text
from bench.render import formats
from bench.render.table import Table
from bench.scoring.target import Target
from bench.system.hardware import default_device


def publish(stem: Path, table: Table, numbers: Sequence[Mapping[str, Any]]) -> None:
    write_text(stem.with_suffix(".csv"), formats.csv(numbers))
    write_text(stem.with_suffix(".md"), f"{formats.markdown(table, 1)}\n![{stem.name}]({stem.name}.png)\n")
    formats.show(table)
    say(f"Written to {stem}.md, .csv, .png and .pdf")


def distinct_titles(subjects: Sequence[Subject]) -> list[str]:
    """With the seed, or failing that a number, where two models have one title."""
    titles = [subject.title for subject in subjects]
    titles = [
        f"{title}, seed {subject.run.spec.seed}" if titles.count(title) > 1 and subject.run else title
        for title, subject in zip(titles, subjects, strict=True)
    ]
    return [f"{title} #{n}" if titles.count(title) > 1 else title for n, title in enumerate(titles, 1)]


def target_of(subject: Subject) -> Target:
    return Target(subject.model, subject.dataset.test[:2].floats(default_device())[0])


@torch.no_grad()
def losses(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(target.exact()(images), labels, reduction="none")
