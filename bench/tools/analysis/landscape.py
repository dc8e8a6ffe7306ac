"""The loss around one test image, as in Figure 1 of the QUB paper."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.core.formatting import format_eps
from bench.core.precision import tf32
from bench.evaluation.external.named_model import EvalSetup
from bench.evaluation.target import Target
from bench.models.checkpoints.loader import LoadedModel
from bench.reporting.render.plotting import ORANGE, SKY, drawing, wrapped
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.models import add_footnotes, distinct_titles, losses, target_of
from bench.tools.analysis.output import publish

POINTS = 51
MAX_MODELS = 8


@tf32(False)
def surface(target: Target, image: Tensor, label: Tensor, eps: float, random: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and whether the prediction is right, on a grid of points around an image.

    Both are shaped (POINTS, POINTS), and indexed [step along the gradient's sign, step along `random`].

    Args:
        target: The model.
        image: One image, shaped (1, channels, height, width), in [0, 1]. Points of the grid may leave that range.
        label: Its true class, shaped (1,).
        eps: How far the grid reaches in each direction, in pixel units.
        random: The second direction, shaped as `image`, with entries of -1 or 1.
    """
    ascent = target.loss_gradient(image, label).sign()
    sizes = torch.linspace(0, eps, POINTS).to(image)
    labels = label.expand(POINTS)
    loss = []
    right = []
    for size in sizes:
        line = image + size * ascent + sizes.view(-1, 1, 1, 1) * random
        loss.append(losses(target, line, labels))
        right.append(target.judge(line) == labels)
    return torch.stack(loss).cpu(), torch.stack(right).cpu()


def landscape(models: Sequence[LoadedModel], setup: EvalSetup, index: int, out: Path) -> None:
    """Write each model's loss surface around test image `index` into `out`, as a table, numbers and a figure."""
    images = setup.dataset.test
    eps = setup.threat.eps
    if not 0 <= index < len(images):
        raise BadInput(f"there is no test image {index}: choose from 0 to {len(images) - 1}")
    if len(models) > MAX_MODELS:
        raise BadInput(f"a landscape figure holds at most {MAX_MODELS} models: give fewer")
    image, label = images[index : index + 1].floats(default_device())
    generator = torch.Generator().manual_seed(0)
    is_positive = torch.rand(image.shape, generator=generator) >= 0.5
    random = torch.where(is_positive, 1.0, -1.0).to(image)
    surfaces = {
        title: tuple(part.numpy() for part in surface(target_of(loaded, setup.dataset), image, label, eps, random))
        for title, loaded in zip(distinct_titles(models), models, strict=True)
    }
    sizes = np.linspace(0, eps, POINTS)
    _draw(surfaces, sizes, out / "landscape")

    header = ["Model", "Clean loss", "Highest loss", "Right (% of the surface)"]
    table = Table("Loss landscape", header, [f"Test image {index}, up to eps {format_eps(eps)} in both directions."])
    for title, (loss, right) in surfaces.items():
        texts = [title, f"{loss[0, 0]:.3f}", f"{loss.max():.3f}", f"{100 * right.mean():.1f}"]
        table.rows.append([Cell(text) for text in texts])
    numbers = [
        {
            "model": title,
            "gradient": sizes[i].round(6),
            "random": sizes[j].round(6),
            "loss": round(float(loss[i, j]), 5),
            "right": int(right[i, j]),
        }
        for title, (loss, right) in surfaces.items()
        for i, j in np.ndindex(loss.shape)
    ]
    add_footnotes(table, models)
    publish(out / "landscape", table, numbers)


def _draw(surfaces: dict[str, tuple[np.ndarray, ...]], sizes: np.ndarray, stem: Path) -> None:
    """Draw each model's surface twice: coloured by the loss above, and by whether the prediction is right below."""
    highest = max(float(np.nanmax(loss)) for loss, _ in surfaces.values())
    scale = Normalize(0, highest or 1)
    along_gradient, along_random = np.meshgrid(sizes, sizes, indexing="ij")
    with drawing(stem, 0.8 + 2.2 * len(surfaces), 4.4) as figure:
        grid: Any = figure.subplots(2, len(surfaces), squeeze=False, subplot_kw={"projection": "3d"})
        for column, (title, (loss, right)) in zip(grid.T, surfaces.items(), strict=True):
            column[0].set_title(wrapped(title, 32))
            by_loss = colormaps["viridis"](scale(loss))
            by_verdict = np.where(right[..., None], to_rgba(SKY), to_rgba(ORANGE))
            for axes, colours in zip(column, (by_loss, by_verdict), strict=True):
                axes.plot_surface(
                    along_gradient, along_random, loss, facecolors=colours, rstride=1, cstride=1,
                    shade=False, linewidth=0.2, rasterized=True,
                )  # fmt: skip
                axes.view_init(24, -125)
                axes.set_box_aspect(None, zoom=0.85)
                axes.set_zlim(0, scale.vmax)
                axes.tick_params(labelsize=6, pad=-3)
                for axis, name in zip(
                    (axes.xaxis, axes.yaxis, axes.zaxis), ("Gradient sign", "Random", "Loss"), strict=True
                ):
                    axis.set_major_locator(MaxNLocator(3))
                    axis.set_label_text(name)
                    axis.labelpad = -7
        figure.colorbar(ScalarMappable(scale, "viridis"), ax=grid[0], shrink=0.7, label="Cross-entropy")
        verdicts = [Patch(color=SKY, label="right"), Patch(color=ORANGE, label="wrong")]
        figure.legend(handles=verdicts, loc="outside lower center", ncols=2)
