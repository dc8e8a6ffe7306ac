"""What every analysis leaves behind: its numbers as CSV, and a Markdown page with its table and figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.core.cli import say
from bench.core.device import default_device
from bench.core.files import write_text
from bench.evaluation.external.loaded_model import LoadedModel
from bench.evaluation.target import Target
from bench.reporting.render import formats
from bench.reporting.render.table import Table


def publish(stem: Path, table: Table, numbers: Sequence[Mapping[str, Any]]) -> None:
    """Write `numbers` to `stem`.csv and the table to `stem`.md, and print the table. The caller draws the figure."""
    write_text(stem.with_suffix(".csv"), formats.csv(numbers))
    write_text(stem.with_suffix(".md"), f"{formats.markdown(table, 1)}\n![{stem.name}]({stem.name}.png)\n")
    formats.show(table)
    say(f"Written to {stem}.md, .csv, .png and .pdf")


def distinct_titles(subjects: Sequence[LoadedModel]) -> list[str]:
    """Return the models' titles, with the seed added, or failing that a number, where two models have one title."""
    titles = [subject.title for subject in subjects]
    with_seeds = []
    for title, subject in zip(titles, subjects, strict=True):
        if titles.count(title) > 1 and subject.run:
            title += f", seed {subject.run.spec.seed}"
        with_seeds.append(title)
    distinct = []
    for number, title in enumerate(with_seeds, 1):
        if with_seeds.count(title) > 1:
            title += f" #{number}"
        distinct.append(title)
    return distinct


def note_findings(table: Table, subjects: Sequence[LoadedModel]) -> None:
    """Add each model's notes and alarms to the table's footnotes."""
    for title, subject in zip(distinct_titles(subjects), subjects, strict=True):
        table.note(f"{title}: {note}" for note in subject.notes)
        table.note(f"Alarm for {title}: {alarm}." for alarm in subject.alarms)


def target_of(subject: LoadedModel) -> Target:
    """Return the subject's model, ready to be attacked on the default device."""
    example, _ = subject.dataset.test[:2].floats(default_device())
    return Target(subject.model, example, has_gradient=not subject.traits.without_gradient)


@torch.no_grad()
def losses(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """Return each image's cross-entropy, shaped (n,), on the model that judges attacks."""
    return torch.nn.functional.cross_entropy(target.exact()(images), labels, reduction="none")
