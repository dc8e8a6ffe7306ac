"""A figure of adversarial images. It shows the first test images, so that none is picked for its looks."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from torch import Tensor

from bench.core.config import Eval
from bench.core.errors import BadInput
from bench.core.parsing import validate
from bench.data.class_names import class_names
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.external.named_model import EvalSetup
from bench.evaluation.external.scores import as_launched
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.reference import RunCheckpoint
from bench.records.columns import column_title
from bench.reporting.render.plotting import VERMILLION, drawing, wrapped
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.adversarial import Examples, adversarial_examples
from bench.tools.analysis.inputs import plan_attack
from bench.tools.analysis.models import add_footnotes, distinct_titles
from bench.tools.analysis.output import publish

MAX_MODELS = 5
IMAGE_INCHES = 0.62


def examples(models: Sequence[LoadedModel], setup: EvalSetup, attack: str, size: int, out: Path) -> None:
    """Write the first `size` test images into `out`: clean, and as `attack` changes them for each model."""
    if len(models) > MAX_MODELS:
        raise BadInput(f"a figure of examples holds at most {MAX_MODELS} models: give fewer")
    found = {}
    for title, loaded in zip(distinct_titles(models), models, strict=True):
        own = as_launched(loaded.origin.run, setup.threat) if isinstance(loaded.origin, RunCheckpoint) else {}
        settings = validate(Eval, own | {"size": size})
        measurement, files = plan_attack(attack, settings, setup.threat, setup.dataset, loaded.outputs)
        found[title] = adversarial_examples(loaded.model, setup.source, setup.dataset.test, measurement, files)
    names = dict(enumerate(class_names(setup.source, setup.dataset)))
    _draw(found, names, out / "examples")

    caption = [
        f"The first {measurement.size} test images under {column_title(measurement.name)}, at {setup.threat.shown}.",
        "Each attacked image has the model's prediction above it, framed and in bold if it is wrong. Below it is the "
        "perturbation, scaled to fill the range, where grey is no change. An image that is wrong when clean is not "
        "attacked.",
    ]
    table = Table("Adversarial examples", ["Model", "Wrong when clean", "Broken by the attack", "Robust"], caption)
    numbers = []
    for title, each in found.items():
        counts = ~each.correct, each.correct & ~each.robust, each.robust
        table.rows.append([Cell(title), *(Cell(str(int(count.sum()))) for count in counts)])
        distances = ball_of(setup.threat).measure(each.adversarial - each.clean)
        numbers += [
            {
                "model": title,
                "image": index,
                "label": _name(each.labels[index], names),
                "prediction": _name(each.predictions[index], names),
                "correct": int(each.correct[index]),
                "robust": int(each.robust[index]),
                "distance": round(float(distances[index]), 6),
            }
            for index in range(measurement.size)
        ]
    add_footnotes(table, models)
    publish(out / "examples", table, numbers)


def _name(output: Tensor, names: dict[int, str]) -> str:
    """Return the name of a class. A network may have more outputs than the data has classes."""
    return names.get(int(output), "another class")


def _draw(found: dict[str, Examples], names: dict[int, str], stem: Path) -> None:
    first = next(iter(found.values()))
    rows, columns = 1 + 2 * len(found), len(first.labels)
    height = rows * (IMAGE_INCHES + 0.04) + (1 + len(found)) * 0.2
    with drawing(stem, 0.9 + columns * (IMAGE_INCHES + 0.08), height) as figure:
        grid = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for axes, image, label in zip(grid[0], first.clean, first.labels, strict=True):
            _show(axes, image, _name(label, names))
        for attacked, changes, each in zip(grid[1::2], grid[2::2], found.values(), strict=True):
            for index, change in enumerate(each.adversarial - each.clean):
                prediction = _name(each.predictions[index], names)
                _show(attacked[index], each.adversarial[index], prediction, is_wrong=not each.robust[index])
                _show(changes[index], 0.5 + change / (2 * float(change.abs().max()) or 1))
        headings = ["Clean", *(heading for title in found for heading in (title, "perturbation"))]
        for axes, heading in zip(grid[:, 0], headings, strict=True):
            axes.set_ylabel(wrapped(heading, 14), rotation=0, ha="right", va="center")


def _show(axes: Axes, image: Tensor, title: str = "", is_wrong: bool = False) -> None:
    axes.imshow(image.permute(1, 2, 0).expand(-1, -1, 3).clamp(0, 1).numpy(), interpolation="none")
    axes.spines[:].set(visible=is_wrong, color=VERMILLION, linewidth=1.5)
    style = {"color": VERMILLION, "weight": "bold"} if is_wrong else {}
    axes.set_title(wrapped(title, 12), size=6, pad=2.5, **style)  # type: ignore[arg-type]
