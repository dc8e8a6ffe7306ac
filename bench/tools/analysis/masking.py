"""The appendix on masked gradients: its tables, its figure and its text. masking_checks.py has the checks."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.ticker import NullLocator

from bench.core.cli import print_stderr
from bench.core.config import Threat
from bench.core.errors import BadInput
from bench.core.formatting import format_eps
from bench.core.hashing import short_hash
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.external.named_model import EvalSetup
from bench.models.checkpoints.loader import LoadedModel
from bench.records.columns import DEFAULT_PGD_STEP
from bench.records.score_warnings import WEAKER_ERRORS, WEAKER_POINTS
from bench.reporting.render import formats
from bench.reporting.render.latex_text import latex_text
from bench.reporting.render.plotting import GREY, drawing, line_styles, wrapped
from bench.reporting.render.table import NOTHING, Cell, Table
from bench.tools.analysis import masking_checks
from bench.tools.analysis.masking_checks import MIN_IMAGES, Outcomes, Verdict, checks, run_attacks, unbounded_radius
from bench.tools.analysis.models import add_footnotes, distinct_titles, target_of
from bench.tools.analysis.output import publish
from bench.tools.analysis.transfer import transfer_outcomes

MAX_MODELS = 12
FIGURE_INCHES = 5.5  # the width of a one-column page's text
LEGEND_COLUMNS = 2
NOT_RUN = "not run"
FIGURE_CAPTION = (
    "Accuracy against PGD's steps, against its radius, and under each attack at eps. The dotted line marks eps, and "
    "at the largest radius the attack is unbounded."
)


def masking(models: Sequence[LoadedModel], checked: int, setup: EvalSetup, size: int, out: Path) -> None:
    """Check the first `checked` models on the first `size` test images, and write the appendix into `out`.

    Each gets the transfer attack from all the other models.
    """
    if checked > MAX_MODELS:
        raise BadInput(f"the appendix holds at most {MAX_MODELS} models: give fewer, and the others as --source")
    images = setup.dataset.test[:size]
    ball = ball_of(setup.threat)
    if ball.eps >= unbounded_radius(ball, images):
        raise BadInput(f"at {setup.threat.shown} any image can become any other: give a smaller --eps")
    titles = distinct_titles(models)
    targets = [target_of(loaded, setup.dataset) for loaded in models]
    transferred: list[np.ndarray | None] = [None]
    if len(models) > 1:
        print_stderr("PGD on each model, for the transfer attack")
        robust, _ = transfer_outcomes(targets, images, ball, masking_checks.STEPS[-1])
        transferred = [np.asarray(np.delete(robust[:, index], index, axis=0).all(0)) for index in range(checked)]
    found = {
        title: run_attacks(title, target, images, ball, transfer)
        for title, target, transfer in zip(titles, targets, transferred, strict=False)
    }

    verdicts = _verdict_table(found)
    accuracies = _accuracy_table(found, setup.threat, len(images), titles[checked:])
    add_footnotes(accuracies, models)
    paragraphs = [_method(), " ".join(_finding(title, outcomes) for title, outcomes in found.items())]
    stem = out / "masking"
    _draw(found, setup.threat, stem)
    formats.write_latex(stem.with_suffix(".tex"), _latex(paragraphs, [verdicts, accuracies], stem))
    publish(stem, verdicts, _numbers(found, setup.threat), [accuracies], paragraphs)
    print_stderr(f"The appendix for a paper is {stem}.tex")


def _percent(right: np.ndarray) -> float:
    return 100 * int(right.sum()) / len(right)


def _at_eps(outcomes: Outcomes) -> dict[str, np.ndarray | None]:
    """Return the outcomes that the checks compare at eps, by their headings."""
    return {
        "FGSM": outcomes.fgsm,
        **{f"PGD{steps}": outcomes.by_steps[steps] for steps in masking_checks.STEPS[-2:]},
        "White-box": outcomes.white_box,
        "Square": outcomes.square,
        "Transfer": outcomes.transfer,
        "Worst": outcomes.worst,
    }


def _verdict_table(found: dict[str, Outcomes]) -> Table:
    header = ["Model", *(check.name for check in checks())]
    table = Table("Checks for masked gradients", header, alignments="l" + "c" * len(checks()))
    for title, outcomes in found.items():
        verdicts = [check.judge(outcomes) for check in checks()]
        table.rows.append([Cell(title), *(Cell(str(each or NOT_RUN), bold=each is Verdict.FAIL) for each in verdicts)])
    return table


def _accuracy_table(found: dict[str, Outcomes], threat: Threat, images: int, sources: Sequence[str]) -> Table:
    steps = masking_checks.STEPS[-1]
    caption = [
        f"In percent, on the first {images:,} test images at {threat.shown}.",
        f"PGD starts at random and steps by {DEFAULT_PGD_STEP:g} of its radius.",
        f"White-box is PGD{steps} on the cross-entropy and on the margin loss together.",
        f"Square has {masking_checks.SQUARE.budget.queries:,} queries.",
    ]
    if origins := [*(["each other model of the table"] if len(found) > 1 else []), *sources]:
        caption.append(f"Transfer tries the PGD{steps} images of {_joined(origins)}.")
    caption.append("Worst counts the images that are robust to every attack at eps.")
    columns = {
        title: {"Clean": outcomes.clean, **_at_eps(outcomes), "Unbounded": outcomes.unbounded}
        for title, outcomes in found.items()
    }
    table = Table("Accuracy under each attack", ["Model", *next(iter(columns.values()))], caption)
    for title, own in columns.items():
        cells = [NOTHING if right is None else Cell(f"{_percent(right):.1f}") for right in own.values()]
        table.rows.append([Cell(title), *cells])
    return table


def _method() -> str:
    listed = " ".join(f"{check.name}: {check.expects}." for check in checks())
    return (
        "A model can look robust only because its gradients mislead the attack. We test for that with checks from "
        "Athalye, Carlini and Wagner (ICML 2018) and Carlini et al. (2019, arXiv:1902.06705). "
        f"{listed} A check fails if it is off by more than {WEAKER_POINTS} points and by more than {WEAKER_ERRORS} "
        "standard errors, with the attacks compared image by image. It is unclear if it is off by those points alone, "
        f"if the unbounded attack leaves any image, or if there are fewer than {MIN_IMAGES} images. Passing the checks "
        "does not prove robustness."
    )


def _finding(title: str, outcomes: Outcomes) -> str:
    """Return a sentence or two on one model's verdicts."""
    verdicts = {check.name: verdict for check in checks() if (verdict := check.judge(outcomes))}
    failed, unclear = (
        [name for name in verdicts if verdicts[name] is kind] for kind in (Verdict.FAIL, Verdict.UNCLEAR)
    )
    if failed:
        return (
            f"{title} fails {_named(failed)}, so PGD cannot be trusted on it. PGD{masking_checks.STEPS[-1]} leaves "
            f"{_percent(outcomes.pgd):.1f}%, and all attacks together leave {_percent(outcomes.worst):.1f}%."
        )
    if unclear:
        return f"{title} fails no check, but {_named(unclear)} {'is' if len(unclear) == 1 else 'are'} unclear."
    return f"{title} passes all {len(verdicts)} checks{'' if len(verdicts) == len(checks()) else ' that were run'}."


def _named(names: Sequence[str]) -> str:
    return f"the {_joined(names)} check{'s' if len(names) > 1 else ''}"


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _numbers(found: dict[str, Outcomes], threat: Threat) -> list[dict[str, object]]:
    lines = []
    for title, outcomes in found.items():
        longest = f"PGD{masking_checks.STEPS[-1]}"
        measured = {(f"PGD{steps}", threat.eps): right for steps, right in outcomes.by_steps.items()}
        measured |= {(attack, threat.eps): right for attack, right in _at_eps(outcomes).items() if right is not None}
        measured |= {(longest, radius): right for radius, right in outcomes.by_radius.items()}
        lines += [
            {"model": title, "attack": attack, "eps": round(radius, 6), "accuracy": round(_percent(right), 4)}
            for (attack, radius), right in measured.items()
        ]
    return lines


def _draw(found: dict[str, Outcomes], threat: Threat, stem: Path) -> None:
    styles = line_styles(found)
    legend_rows = math.ceil(len(found) / LEGEND_COLUMNS)
    with drawing(stem, FIGURE_INCHES, 1.9 + 0.18 * legend_rows) as figure:
        by_steps, by_radius, by_attack = figure.subplots(1, 3, sharey=True, width_ratios=[1, 1.25, 1])
        for number, (title, outcomes) in enumerate(found.items()):
            style = styles[title]
            label = wrapped(title, 40)
            by_steps.plot(
                list(outcomes.by_steps), [*map(_percent, outcomes.by_steps.values())], label=label, **style.line
            )
            multiples = [radius / threat.eps for radius in outcomes.by_radius]
            by_radius.plot(multiples, [*map(_percent, outcomes.by_radius.values())], **style.line)
            attacks = {name: right for name, right in _at_eps(outcomes).items() if right is not None}
            del attacks[f"PGD{masking_checks.STEPS[-2]}"]
            offset = 0.5 * ((number + 0.5) / len(found) - 0.5)  # so that equal accuracies hide no marker
            by_attack.plot(np.arange(len(attacks)) + offset, [*map(_percent, attacks.values())], **style.point)

        by_steps.set(xscale="log", xlabel="PGD steps", ylabel="Accuracy (%)", ylim=(-4, 104))
        by_steps.set_xticks(masking_checks.STEPS, map(str, masking_checks.STEPS))
        by_radius.set_xscale("symlog", linthresh=1, linscale=0.6)
        by_radius.set_xlabel(f"Radius, in multiples of eps = {format_eps(threat.eps)}")
        ticks = [multiple for multiple in (0, 1, 2, 4, 16, 64, 256) if multiple < multiples[-1] / 1.5]
        by_radius.set_xticks([*ticks, multiples[-1]], [*map(str, ticks), "\N{INFINITY}"])
        by_radius.set_xlim(-0.15, 1.2 * multiples[-1])
        by_radius.axvline(1, color=GREY, linewidth=0.6, linestyle=":")
        by_attack.set_xticks(range(len(attacks)), attacks, rotation=40, ha="right", rotation_mode="anchor")
        for axes in (by_steps, by_radius, by_attack):
            axes.xaxis.set_minor_locator(NullLocator())
            axes.grid(axis="y", linewidth=0.3, alpha=0.5)
        figure.legend(loc="outside upper center", ncols=min(LEGEND_COLUMNS, len(found)), handlelength=2.6)


def _latex(paragraphs: Sequence[str], tables: Sequence[Table], stem: Path) -> str:
    """Return the appendix. Its labels end in a hash, so that one paper can hold several of them."""
    key = f"masking-{short_hash([formats.tabular(table) for table in tables], 6)}"
    verdicts, accuracies = tables
    where = (
        rf"Table~\ref{{tab:{key}}} gives the verdicts and the accuracies behind them, and Figure~\ref{{fig:{key}}} "
        "the curves."
    )
    table = [
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        formats.latex_caption(
            " ".join([f"{verdicts.title}, and the accuracy under each attack.", *accuracies.caption])
        ),
        rf"\label{{tab:{key}}}\smallskip",
        _within_line(formats.tabular(verdicts)),
        r"\par\medskip",
        _within_line(formats.tabular(accuracies)),
        r"\par\smallskip\raggedright\footnotesize",
        *(rf"{note}\par" for note in formats.latex_notes(accuracies)),
    ]
    figure = [
        r"\centering",
        _within_line(rf"\includegraphics{{{stem.name}.pdf}}"),
        formats.latex_caption(FIGURE_CAPTION),
        rf"\label{{fig:{key}}}",
    ]
    method, findings = map(latex_text, paragraphs)
    blocks = [
        rf"% Needs \usepackage{{booktabs,graphicx}}, and {stem.name}.pdf.",
        f"{method}\n",
        f"{where} {findings}\n",
        formats.latex_float("table*", table, "[htbp]"),
        formats.latex_float("figure*", figure, "[htbp]"),
    ]
    return "\n".join(blocks)


def _within_line(box: str) -> str:
    """Return LaTeX that shrinks a box to the width of the line, if it is wider."""
    return "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n" + box + "%\n}"
