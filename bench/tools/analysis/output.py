"""The output of every analysis: its numbers as CSV, and a Markdown page with its table and figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.core.cli import print_stderr
from bench.core.files import write_text
from bench.reporting.render import formats
from bench.reporting.render.table import Table


def publish(
    stem: Path,
    table: Table,
    numbers: Sequence[Mapping[str, Any]],
    further: Sequence[Table] = (),
    paragraphs: Sequence[str] = (),
) -> None:
    """Write `numbers` to `stem`.csv and the rest to `stem`.md, and print the tables. The caller draws the figure."""
    write_text(stem.with_suffix(".csv"), formats.csv(numbers))
    blocks = [
        formats.markdown(table, 1),
        *(f"{formats.markdown_text(paragraph)}\n" for paragraph in paragraphs),
        *map(formats.markdown, further),
        f"![{stem.name}]({stem.name}.png)\n",
    ]
    write_text(stem.with_suffix(".md"), "\n".join(blocks))
    for each in (table, *further):
        formats.show(each)
    print_stderr(f"Written to {stem}.md, .csv, .png and .pdf")
