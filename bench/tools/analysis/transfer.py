"""Black-box transfer, as in the TRADES paper: images are made on a source model and shown to a target."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.core.config import Eval
from bench.core.device import default_device
from bench.core.precision import tf32
from bench.data.dataset import Images
from bench.evaluation.attacks.pgd import ascend, ball_of, random_starts
from bench.evaluation.external.named_model import EvalSetup
from bench.evaluation.target import Target
from bench.models.checkpoints.loader import LoadedModel
from bench.records.columns import DEFAULT_PGD_STEP
from bench.reporting.render.plotting import COLUMN_INCHES, drawing, wrapped
from bench.reporting.render.table import Cell, Table
from bench.tools.analysis.models import add_footnotes, distinct_titles, losses, target_of
from bench.tools.analysis.output import publish
from methods.core.threat import Ball


@tf32(False)
def transfer_outcomes(
    targets: Sequence[Target], images: Images, ball: Ball, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each image is robust to PGD, and its cross-entropy, both indexed [source, target, image].

    Every model is both a source and a target. As in scoring, an image that is wrong when clean counts as an error.
    """
    shape = (len(targets), len(targets), len(images))
    robust = np.zeros(shape, bool)
    loss = np.zeros(shape)
    shard = Eval().shard
    for seed, first in enumerate(range(0, len(images), shard)):
        part = slice(first, first + shard)
        clean, labels = images[part].floats(default_device())
        start = next(random_starts(clean, ball, seed))
        correct = [target.judge(clean) == labels for target in targets]
        for row, source in enumerate(targets):
            found = ascend(source, clean, labels, ball, start, steps, DEFAULT_PGD_STEP)
            for column, target in enumerate(targets):
                robust[row, column, part] = (correct[column] & (target.judge(found) == labels)).cpu().numpy()
                loss[row, column, part] = losses(target, found, labels).cpu().numpy()
    return robust, loss


def transfer(models: Sequence[LoadedModel], setup: EvalSetup, size: int, steps: int, out: Path) -> None:
    """Write the transfer matrix into `out`, for the first `size` test images and `steps` steps of PGD."""
    images = setup.dataset.test[:size]
    threat = setup.threat
    titles = distinct_titles(models)
    targets = [target_of(loaded, setup.dataset) for loaded in models]
    robust, image_losses = transfer_outcomes(targets, images, ball_of(threat), steps)
    accuracy = 100 * robust.sum(2) / len(images)
    loss = image_losses.mean(2)
    caption = (
        f"The target's accuracy in percent (and its mean cross-entropy) on PGD{steps} images made on the source, at "
        f"{threat.shown}, for the first {len(images):,} test images. The diagonal is the white-box attack."
    )
    table = Table("Black-box transfer", ["Source \\ target", *titles], [caption])
    for title, percents, means in zip(titles, accuracy, loss, strict=True):
        cells = [Cell(f"{percent:.2f} ({mean:.3f})") for percent, mean in zip(percents, means, strict=True)]
        table.rows.append([Cell(title), *cells])
    numbers = [
        {"source": titles[i], "target": titles[j], "accuracy": accuracy[i, j].round(4), "loss": loss[i, j].round(5)}
        for i, j in np.ndindex(accuracy.shape)
    ]
    _draw(titles, accuracy, loss, out / "transfer")
    add_footnotes(table, models)
    publish(out / "transfer", table, numbers)


def _draw(titles: list[str], accuracy: np.ndarray, loss: np.ndarray, stem: Path) -> None:
    side = max(COLUMN_INCHES, 1.6 + 0.4 * len(titles))
    names = [wrapped(title, 16) for title in titles]
    with drawing(stem, side, side - 0.3) as figure:
        axes = figure.add_subplot(xlabel="Target", ylabel="Source", title="Accuracy (%) and mean loss")
        axes.imshow(accuracy, cmap="cividis", vmin=0, vmax=100, aspect="auto")
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for i, j in np.ndindex(accuracy.shape):
            colour = "black" if accuracy[i, j] > 50 else "white"
            axes.text(j, i, f"{accuracy[i, j]:.1f}\n({loss[i, j]:.2f})", ha="center", va="center", color=colour, size=6)
