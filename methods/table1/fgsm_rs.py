"""FGSM-RS as in Table 1 of You & Lee, ICML 2025."""

from methods import Mode, register
from methods.fgsm_rs import FGSMRS


@register("fgsm-rs", variant="table1", title="FGSM-RS", source="Wong et al., ICLR 2020", graphs=True)
class Table1FGSMRS(FGSMRS):
    """FGSM-RS with its attack in eval mode."""

    attack_mode: Mode = "eval"
