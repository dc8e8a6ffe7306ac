"""Free-AT as in Table 1 of You & Lee, ICML 2025."""

from methods import Step, register, to_pixel_range
from methods.free_at import FreeAT


@register("free-at", variant="table1", title="Free-AT", source="Shafahi et al., NeurIPS 2019", graphs=True)
class Table1FreeAT(FreeAT):
    """Free-AT that makes only whole passes, and clips the image and not the perturbation, as Shafahi et al. do."""

    ends_with_partial_pass = False

    def update(self, step: Step) -> None:
        perturbation = self.perturbation[: len(step.images)]
        unclipped = step.images + perturbation
        images = to_pixel_range(unclipped).requires_grad_()
        step.descend(step.objective(step.logits(images)), images)
        assert images.grad is not None
        # An explicit mask, because torch versions disagree on clamp's gradient at exactly 0 and 1.
        ascent = images.grad.sign() * (images == unclipped)
        perturbation.add_(step.eps * ascent).clamp_(-step.eps, step.eps)
