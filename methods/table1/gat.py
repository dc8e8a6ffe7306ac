"""GAT as in Table 1 of You & Lee, ICML 2025."""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Step, register
from methods.core.method import Share
from methods.gat import GAT, softmax_distance


@register("gat", variant="table1", title="GAT", source="Sriramanan et al., NeurIPS 2020", qub=False, graphs=True)
class Table1GAT(GAT):
    """GAT with an unclipped start and the clean pass first. Its weight rises sooner, and only in the loss."""

    attack_weight: NonNegativeFloat = 10.0
    late_from: Share = 0.85

    def loss(self, step: Step) -> Tensor:
        clean = step.logits(step.images)
        adversarial = step.logits(self.perturb(step))
        return step.cross_entropy(clean) + self.current_weight(step) * softmax_distance(clean, adversarial)

    def random_start(self, step: Step) -> Tensor:
        return step.images + step.noise.signs(self.noise * step.eps)
