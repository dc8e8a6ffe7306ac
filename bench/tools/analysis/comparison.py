"""A per-image diagnostic, compared between models."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.ticker import NullFormatter, StrMethodFormatter

from bench.core.config import Eval
from bench.core.formatting import format_eps
from bench.evaluation.external.named_model import EvalSetup
from bench.evaluation.external.scores import score_model
from bench.models.checkpoints.loader import LoadedModel
from bench.records.scores import Measurement, Score
from bench.reporting.leaderboard.board import Summary
from bench.reporting.render.plotting import BLUE, COLUMN_INCHES, VERMILLION, drawing, wrapped
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.models import add_footnotes, distinct_titles
from bench.tools.analysis.output import publish

# Each diagnostic's title, and how to read it.
ABOUT = {
    "eigenvalue": ("Dominant eigenvalue of the input Hessian", "Lower is flatter."),
    "sparsity": (
        "Adversarial sparsity (free coordinates)",
        "Higher is harder to attack. It is defined on images that are right when clean and that PGD20 breaks.",
    ),
}


def compare(name: str, models: Sequence[LoadedModel], setup: EvalSetup, size: int, out: Path) -> None:
    """Measure a diagnostic on each model, and write the table, the values and a box plot into `out`.

    Args:
        name: "eigenvalue" or "sparsity".
        models: The models to compare.
        setup: Their data and threat model.
        size: How many test images to use, from the first.
        out: The folder to write in.
    """
    dataset = setup.dataset
    eps = setup.threat.eps
    measurement = Measurement(name=name, eps=eps, size=min(size, len(dataset.test)), shard=Eval().shard)
    scores = {
        title: score_model(loaded.model, dataset, [measurement], {})[name]
        for title, loaded in zip(distinct_titles(models), models, strict=True)
    }
    values = {title: [value for value in score.values if value is not None] for title, score in scores.items()}

    what, reading = ABOUT[name]
    header = ["Model", "Mean", "SD", "Median", "Images"]
    caption = f"The first {measurement.size:,} test images"
    if name == "sparsity":
        header += ["Wrong when clean", "Unbroken"]
        caption += f", at eps {format_eps(eps)}"
    table = Table(what, header, [f"{caption}. {reading}"])
    numbers = []
    for title, score in scores.items():
        counts = [len(values[title])]
        if name == "sparsity":
            counts += [score.correct.count("0"), score.robust.count("1")]
        texts = [title, *_shown_statistics(values[title]), *map(str, counts)]
        table.rows.append([Cell(text) for text in texts])
        numbers += _lines(title, score)
    _draw(values, what, logarithmic=name == "eigenvalue", stem=out / name)
    add_footnotes(table, models)
    publish(out / name, table, numbers)


def _shown_statistics(values: list[float]) -> list[str]:
    """Return the mean, the standard deviation and the median, with a dash for each that is undefined."""
    summary = Summary.of(values)
    if not summary:
        return ["-", "-", "-"]
    figures = (summary.mean, summary.sd, statistics.median(values))
    return ["-" if figure is None else f"{figure:.4g}" for figure in figures]


def _lines(title: str, score: Score) -> list[dict[str, object]]:
    name = score.measurement.name
    return [
        {"model": title, "image": index, "correct": int(correct), name: value}
        for index, (correct, value) in enumerate(zip(score.correct, score.values, strict=True))
    ]


def _draw(values: dict[str, list[float]], label: str, logarithmic: bool, stem: Path) -> None:
    with drawing(stem, COLUMN_INCHES, 0.8 + 0.28 * len(values)) as figure:
        axes = figure.add_subplot()
        drawn = axes.boxplot(
            list(values.values()),
            orientation="horizontal",
            tick_labels=[wrapped(title, 24) for title in values],
            widths=0.55,
            showmeans=True,
            medianprops={"color": BLUE},
            meanprops={"marker": "D", "markersize": 3, "markerfacecolor": VERMILLION, "markeredgewidth": 0},
            flierprops={"markersize": 2, "markeredgewidth": 0.4},
        )
        axes.invert_yaxis()
        if logarithmic:
            # Confident predictions have eigenvalues all the way down to 0.
            axes.set_xscale("symlog", linthresh=0.1)
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        figure.supxlabel(label, size=7)
        figure.legend([drawn["medians"][0], drawn["means"][0]], ["median", "mean"], loc="outside upper right", ncols=2)
