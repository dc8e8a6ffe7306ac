"""Free-AT: Shafahi et al., "Adversarial Training for Free!", NeurIPS 2019.

Table 1's version clips the image in the forward pass and leaves the stored perturbation alone. With QUB the
perturbation ascends the QUB loss, since one backward pass serves both the weights and the attack.
"""

from pydantic import PositiveInt

from methods import Method, Setup, Step, register, to_pixel_range


@register("free-at", title="Free-AT", source="Shafahi et al., NeurIPS 2019", graphs=True)
class FreeAT(Method):
    """Replay each batch, and take the attack's gradient from the training backward pass."""

    replays: PositiveInt = 8

    def prepare(self, setup: Setup) -> None:
        self.perturbation = setup.zeros(setup.batch_size, *setup.image_shape)

    def update(self, step: Step) -> None:
        perturbation = self.perturbation[: len(step.images)]
        unclipped = step.images + perturbation
        images = to_pixel_range(unclipped).requires_grad_()
        step.descend(step.objective(step.logits(images)), images)
        assert images.grad is not None
        # An explicit mask, because torch versions disagree on clamp's gradient at exactly 0 and 1.
        ascent = images.grad.sign() * (images == unclipped)
        perturbation.add_(step.eps * ascent).clamp_(-step.eps, step.eps)
