"""PGD-AT with AWP: Wu, Xia and Wang, "Adversarial Weight Perturbation Helps Robust Generalization", NeurIPS 2020.

This follows the official code. It leaves out a train-mode forward pass that is only for logging, and a bug by which
the first attack after each evaluation runs in eval mode.
"""

from methods import AWP, register
from methods.pgd_at import PGDAT


@register(
    "pgd-at-awp",
    title="PGD-AT-AWP",
    source="Wu et al., NeurIPS 2020",
    qub_is_extension=True,
    graphs=True,
    search={"awp_size": (0.001, 0.02)},
)
class PGDATAWP(AWP, PGDAT):
    """PGD-AT at adversarially shifted weights."""
