"""Free-AT: Shafahi et al., "Adversarial Training for Free!", NeurIPS 2019.

This is the step of Wong, Rice and Kolter, ICLR 2020, which clips the stored perturbation. The authors' own code clips
the image instead, so a black pixel whose perturbation is negative gets no gradient and is no longer attacked.
With QUB the perturbation ascends the QUB loss, since one backward pass serves both the weights and the attack.
"""

from pydantic import PositiveInt

from methods import Method, Setup, Step, register


@register(
    "free-at",
    title="Free-AT",
    source="Shafahi et al., NeurIPS 2019",
    graphs=True,
    defaults={"data=imagenet100": {"replays": 4}},
    search={"replays": (2, 10)},
)
class FreeAT(Method):
    """Replay each batch, and take the attack's gradient from the training backward pass."""

    replays: PositiveInt = 8

    ends_with_partial_pass = True

    def prepare(self, setup: Setup) -> None:
        self.perturbation = setup.zeros(setup.batch_size, *setup.image_shape)

    def update(self, step: Step) -> None:
        perturbation = self.perturbation[: len(step.images)]
        images = (step.images + perturbation).requires_grad_()
        step.descend(step.objective(step.logits(images)), images)
        assert images.grad is not None
        perturbation.copy_(step.project(images.detach() + step.eps * images.grad.sign()) - step.images)
