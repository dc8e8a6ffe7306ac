"""FGSM-UAP as in Table 1 of You & Lee, ICML 2025."""

from methods import register
from methods.core.method import Share
from methods.fgsm_uap import FGSMUAP, AverageDecay


@register("fgsm-uap", variant="table1", title="FGSM-UAP", source="Pan et al., AAAI 2024", graphs=True)
class Table1FGSMUAP(FGSMUAP):
    """FGSM-UAP without label smoothing or weight averaging of its own."""

    smoothing: Share = 0.0
    average_decay: AverageDecay = 0.0
