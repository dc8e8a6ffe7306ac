"""What can be measured, by name. Nothing here imports torch."""

import re
from collections.abc import Collection, Iterable, Sequence

from bench.core.errors import BadInput, unknown
from bench.core.limits import MAX_STEPS
from bench.core.references import is_file_reference
from bench.records.scores import AUDITED, Score

CLEAN = "sa"
PAPER_COLUMNS = (CLEAN, "pgd10", "pgd20", "pgd50-10", "aa")
DIAGNOSTICS = {"eigenvalue": "Eigenvalue", "sparsity": "Sparsity"}
# Accuracy under common corruptions (Hendrycks and Dietterich, ICLR 2019). A title is also the published folder's name.
CORRUPTIONS = {"cifar10-c": "CIFAR-10-C", "cifar100-c": "CIFAR-100-C"}
CORRUPTION_KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5
# The title of each attack from a library, and its rough cost in forward passes for an image that survives.
LIBRARY_ATTACKS = {
    "fgsm": ("FGSM", 2),
    "mi-fgsm": ("MI-FGSM", 40),
    "deepfool": ("DeepFool", 300),
    "cw": ("Clipped L2 C&W", 1000),
    "square": ("Square", 5000),
    "apgd": ("APGD", 2000),
    AUDITED: ("APGD-audited", 2800),
    "aa": ("AA", 9800),
}
# The columns that come from AutoAttack, weakest first.
ENSEMBLES = ("apgd", AUDITED, "aa")
DEFAULT_PGD_STEP = 0.25  # in units of eps
UNKNOWN_COST = 500
# Targeted DLR compares the four largest logits.
MIN_AUTOATTACK_CLASSES = 4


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
    """Return an attack's one spelling. Refuse one that does not exist, or that cannot run on this many classes."""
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
    if name not in (CLEAN, *LIBRARY_ATTACKS, *CORRUPTIONS):
        raise unknown("attack", name, dict.fromkeys([*PAPER_COLUMNS, "cw20", *LIBRARY_ATTACKS, *CORRUPTIONS]))
    return name


def is_attack(name: str) -> bool:
    """Return whether a column is an attack's, and so neither clean or corrupted accuracy nor a diagnostic."""
    return name not in (CLEAN, *CORRUPTIONS, *DIAGNOSTICS)


def rough_cost(name: str) -> int:
    """Return a measurement's rough cost in forward passes for each image. Cheap measurements go first."""
    if budget := pgd_budget(name):
        return 2 * budget[0] * budget[1]
    if name == CLEAN:
        return 0
    if name in CORRUPTIONS:
        return 1
    return LIBRARY_ATTACKS[name][1] if name in LIBRARY_ATTACKS else UNKNOWN_COST


def strongest(attacks: Iterable[str]) -> str:
    """Return the strongest of AutoAttack's columns, else the longest PGD. Others can cost more and find less."""

    def rank(name: str) -> tuple[bool, bool, int, bool]:
        return name in ENSEMBLES, pgd_budget(name) is not None, rough_cost(name), name.startswith("pgd")

    return max(attacks, key=rank, default=CLEAN)


def column_order(name: str) -> tuple[bool, int, str]:
    """Return the key that sorts columns: the cheapest first, and diagnostics last."""
    return name in DIAGNOSTICS, rough_cost(name), name


def column_title(name: str) -> str:
    """Return a column's heading in a table."""
    if name in LIBRARY_ATTACKS:
        return LIBRARY_ATTACKS[name][0]
    return name if is_file_reference(name) else (DIAGNOSTICS | CORRUPTIONS).get(name, name.upper())


def title_for_scores(name: str, scores: Sequence[Score], beside: Collection[str]) -> str:
    """Return the title of a column of `scores`. An audited one is AA once all are, unless AA stands `beside` it."""
    if scores and name in ENSEMBLES and all(score.averaged for score in scores):
        return "AA-rand"
    if scores and "aa" not in beside and all(score.is_full_aa for score in scores):
        return column_title("aa")
    return column_title(name)


def column_key(name: str) -> str:
    """Return a column's name in CSV and JSON."""
    return re.sub(r"\W", "_", name)
