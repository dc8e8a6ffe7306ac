"""FGSM-PGI as in Table 1 of You & Lee, ICML 2025."""

from methods import register
from methods.core.method import Share
from methods.fgsm_pgi import FGSMPGI


@register("fgsm-pgi", variant="table1", title="FGSM-PGI", source="Jia et al., ECCV 2022", graphs=True)
class Table1FGSMPGI(FGSMPGI):
    """FGSM-PGI without label smoothing of its own."""

    label_weight: Share = 1.0
