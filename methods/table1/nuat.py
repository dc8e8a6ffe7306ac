"""NuAT as in Table 1 of You & Lee, ICML 2025."""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Setup, Step, register
from methods.core.method import Share
from methods.nuat import NuAT, nuclear_norm


@register("nuat", variant="table1", title="NuAT", source="Sriramanan et al., NeurIPS 2021", qub=False)
class Table1NuAT(NuAT):
    """NuAT with a constant weight, no projection and the clean pass first. It divides by each batch's own size."""

    weight: NonNegativeFloat = 2.5
    project: bool = False
    ramp: Share = 0.0

    def prepare(self, setup: Setup) -> None:
        """It has no state."""

    def loss(self, step: Step) -> Tensor:
        clean = step.logits(step.images)
        adversarial = step.logits(self.perturb(step))
        return step.cross_entropy(clean) + self.current_weight(step) * self.penalty(clean - adversarial)

    def penalty(self, difference: Tensor) -> Tensor:
        return nuclear_norm(difference) / len(difference)
