"""The catalogue of columns: what can be measured, by name. Nothing here imports torch.

A new column takes an entry in COLUMNS, and one for its code: in ATTACKS (bench/evaluation/attacks/dispatch.py) or in
DIAGNOSTIC_FUNCTIONS (bench/evaluation/measure.py).
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bench.core.errors import BadInput, unknown_name_error
from bench.core.limits import MAX_STEPS
from bench.core.references import is_file_reference
from bench.records.scores import AUDITED, MARGIN, Score

CLEAN = "sa"
PAPER_COLUMNS = (CLEAN, "pgd10", "pgd20", "pgd50-10", "aa")
CORRUPTION_KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5
DEFAULT_PGD_STEP = 0.25  # in units of eps
# Targeted DLR compares the four largest logits.
MIN_AUTOATTACK_CLASSES = 4


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["clean", "attack", "corruption", "diagnostic"] = "attack"
    cost: int = 500  # roughly, in forward passes for an image that is robust
    library: Literal["foolbox", "pyautoattack"] | None = None
    needs_gradient: bool = True
    linf_only: bool = False
    definition: str | None = None  # for a paper, where the title alone would be unclear


# The families pgdK, cwK and bimK, and users' own attacks, are not listed: `column_entry` makes theirs.
COLUMNS = {
    CLEAN: Column("Clean", "clean", cost=0, needs_gradient=False),
    "fgsm": Column("FGSM", cost=2, library="foolbox"),
    "mi-fgsm": Column("MI-FGSM", cost=40, library="foolbox"),
    "deepfool": Column("DeepFool", cost=300, library="foolbox"),
    "cw": Column(
        "Clipped L2 C&W", cost=1000, library="foolbox", definition="Carlini and Wagner's L2 attack, clipped to the ball"
    ),
    "square": Column("Square", cost=5000, library="pyautoattack", needs_gradient=False),
    MARGIN: Column(
        "Margin",
        cost=1100,  # the search takes 200, and Square follows it on a masked model
        library="pyautoattack",
        definition="a targeted search on the logit margin, followed by Square on a model that fails its masking test",
    ),
    "apgd": Column("APGD", cost=2000, library="pyautoattack", definition="the APGD-CE and APGD-T stages of AutoAttack"),
    AUDITED: Column("Audited", cost=2100, library="pyautoattack"),
    "aa": Column("AA", cost=9800, library="pyautoattack", definition="standard AutoAttack at its full budget"),
    # Common corruptions (Hendrycks and Dietterich, ICLR 2019). The title is also the published folder's name.
    "cifar10-c": Column("CIFAR-10-C", "corruption", cost=1, needs_gradient=False),
    "cifar100-c": Column("CIFAR-100-C", "corruption", cost=1, needs_gradient=False),
    "eigenvalue": Column("Eigenvalue", "diagnostic"),
    "sparsity": Column("Sparsity", "diagnostic", linf_only=True),
}
DIAGNOSTICS = tuple(name for name, entry in COLUMNS.items() if entry.kind == "diagnostic")
CORRUPTIONS = tuple(name for name, entry in COLUMNS.items() if entry.kind == "corruption")
# The columns that come from AutoAttack's ensemble, weakest first.
ENSEMBLES = ("apgd", AUDITED, "aa")
# The columns that are stronger than any PGD, weakest first.
STRONG_ATTACKS = ("apgd", MARGIN, AUDITED, "aa")


def column_entry(name: str) -> Column:
    """Return the catalogue's entry for a column, or make one for a PGD or a user's attack."""
    if name in COLUMNS:
        return COLUMNS[name]
    if budget := pgd_budget(name):
        steps, restarts = budget
        return Column(name.upper(), cost=2 * steps * restarts)
    if is_file_reference(name):
        return Column(name, needs_gradient=False)
    return Column(name.upper())


def pgd_budget(name: str) -> tuple[int, int] | None:
    """Return the steps and restarts of a PGD, or None for other names.

    Those are pgdK and pgdK-R, cwK and cwK-R (on the margin loss), and bimK (from the clean image).
    """
    number = "([1-9][0-9]{0,99})"
    found = re.fullmatch(f"(?:pgd|cw){number}(?:-{number})?|bim{number}", name)
    if not found:
        return None
    steps = int(found[1] or found[3])
    restarts = int(found[2] or 1)
    return steps, restarts


def canonical_attack(name: str, classes: int) -> str:
    """Return an attack's standard spelling. Refuse one that does not exist, or that cannot run on this many classes."""
    if is_file_reference(name):
        return name
    name = name.lower()
    if budget := pgd_budget(name):
        if budget[0] * budget[1] > MAX_STEPS:
            raise BadInput(f"{name} takes over {MAX_STEPS:,} steps an image, the limit: use fewer")
        return name.removesuffix("-1")
    if name in ENSEMBLES and classes < MIN_AUTOATTACK_CLASSES:
        raise BadInput(
            f"{name} needs at least {MIN_AUTOATTACK_CLASSES} classes, and this data has {classes}: "
            "choose other attacks, such as pgd20,pgd50-10"
        )
    if name == "autoattack":
        raise BadInput("unknown attack 'autoattack': did you mean 'aa'?")
    if re.fullmatch("cifar-?100?[-_]?c", name):
        name = re.sub(r"\D*(\d+).*", r"cifar\1-c", name)
    known = [each for each in COLUMNS if each not in DIAGNOSTICS]
    if name not in known:
        raise unknown_name_error("attack", name, dict.fromkeys([*PAPER_COLUMNS, "cw20", *known]))
    return name


def check_diagnostic(name: str, norm: str) -> None:
    """Refuse a diagnostic that does not exist, or that is not defined for this norm."""
    if name not in DIAGNOSTICS:
        raise unknown_name_error("diagnostic", name, DIAGNOSTICS)
    if COLUMNS[name].linf_only and norm != "linf":
        raise BadInput(f"{name} is defined for L-infinity only: leave it out of eval.diagnostics")


def is_attack(name: str) -> bool:
    """Return whether a column is an attack's, and so neither clean or corrupted accuracy nor a diagnostic."""
    return column_entry(name).kind == "attack"


def rough_cost(name: str) -> int:
    """Return a measurement's rough cost in forward passes for each image. Cheap measurements go first."""
    return column_entry(name).cost


def strongest(attacks: Iterable[str]) -> str:
    """Return the last of STRONG_ATTACKS that is there, else the longest PGD. Others can cost more and find less."""

    def rank(name: str) -> tuple[int, bool, int, bool]:
        strength = STRONG_ATTACKS.index(name) if name in STRONG_ATTACKS else -1
        return strength, pgd_budget(name) is not None, rough_cost(name), name.startswith("pgd")

    return max(attacks, key=rank, default=CLEAN)


def column_order(name: str) -> tuple[bool, int, str]:
    """Return the key that sorts columns: the cheapest first, and diagnostics last."""
    return name in DIAGNOSTICS, rough_cost(name), name


def column_title(name: str) -> str:
    """Return a column's heading in a table."""
    return column_entry(name).title


def title_for_scores(name: str, scores: Sequence[Score], beside: Collection[str]) -> str:
    """Return the title for `scores`: AA if all of them are full AutoAttack, unless `beside` has an AA column."""
    if scores and name in ENSEMBLES and all(score.averaged for score in scores):
        return "AA-rand"
    if scores and "aa" not in beside and all(score.is_full_aa for score in scores):
        return column_title("aa")
    return column_title(name)


def column_key(name: str) -> str:
    """Return a column's name in CSV and JSON."""
    return re.sub(r"\W", "_", name)
