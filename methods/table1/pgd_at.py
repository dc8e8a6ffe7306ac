"""PGD-AT as in Table 1 of You & Lee, ICML 2025."""

from torch import Tensor

from methods import Step, register
from methods.pgd_at import PGDAT, ascend


@register("pgd-at", variant="table1", title="PGD-AT", source="Madry et al., ICLR 2018", graphs=True)
class Table1PGDAT(PGDAT):
    """PGD-AT from a random start that is not clipped to [0, 1]."""

    def perturb(self, step: Step) -> Tensor:
        return ascend(step, step.images + step.ball.draw(step.noise), self.steps, self.step_size)
