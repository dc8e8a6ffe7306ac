"""Users' methods on the contract's mechanisms: what they get in a line, and which mistakes are stopped."""

import pytest
import torch
from torch import nn

from methods import AWP, Method
from methods.elle_a import ELLEA
from methods.fgsm_ga import FGSMGA
from methods.fgsm_pgi import FGSMPGI
from methods.n_fgsm import NFGSM
from methods.sora import SORA
from methods.trades import divergence
from tests.methods.scenario import FILES, traced_trainer, trained
from tests.training.trainers import losses_of, trainer_for


def outcome(method, row="n-fgsm"):
    trainer = trainer_for(row, method=method)
    return losses_of(trainer, 3), trainer.result.state_dict()


class UsersPGD(Method):
    def perturb(self, step):
        images = (step.images + step.noise.uniform(step.eps)).clamp(0, 1)
        for _ in range(10):
            images = step.project(images + step.eps / 4 * step.input_gradient(images, "train").sign())
        step.logits(images)
        return images


@pytest.mark.parametrize("bases", [(AWP, UsersPGD), (UsersPGD, AWP)])
def test_awp_on_a_user_s_method_gives_the_authors_trace(bases):
    method = type("WithAWP", bases, {})(awp_warmup=1)
    losses, _ = trained(traced_trainer("newer", "pgd-at-awp", method=method)).drain()
    assert losses == pytest.approx(FILES["newer"]["rows"]["pgd-at-awp"]["losses"], rel=1e-6)


def test_awp_raises_a_regularised_loss_and_logs_it_once():
    class WithAWP(AWP, FGSMGA):
        pass

    still, shifted = (trainer_for("fgsm-ga+qub-static", method=WithAWP(awp_size=size)) for size in (0, 0.05))
    assert losses_of(shifted, 1) > losses_of(still, 1)
    shifted.advance()
    assert [name for name, _ in shifted.drain()[1]] == ["misalignment"]


@pytest.mark.parametrize(
    ("base", "message"),
    [(SORA, "place of SORA.update"), (FGSMPGI, "define WithAWP.perturb"), (ELLEA, "not change self.")],
)
def test_awp_refuses_a_method_that_it_would_get_wrong(base, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        outcome(type("WithAWP", (AWP, base), {})())


def test_a_loss_from_other_weights_than_the_update_s_is_refused():
    class Mixing(Method):
        def update(self, step):
            loss = step.objective(step.logits(step.images))
            with step.shifted_weights({name: 0.1 * weight for name, weight in step.weights().items()}):
                step.descend(loss)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outcome(Mixing())


def test_a_store_without_room_for_the_padding_is_refused():
    class Unpadded(Method):
        def perturb(self, step):
            return step.images + step.crops.read(torch.zeros(6, 1, 8, 8))

    with pytest.raises(ValueError, match="frame_shape"):
        outcome(Unpadded())


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_backward_pass_that_descend_would_discard_is_refused(when):
    class Accumulating(NFGSM):
        def update(self, step):
            if when == "after":
                super().update(step)
            step.logits(step.images).square().mean().backward()
            if when == "before":
                super().update(step)

    with pytest.raises(RuntimeError, match="add that loss"):
        outcome(Accumulating())


class Attacking(Method):
    """It takes its attack's gradient through the clean logits too, as TRADES' official code does."""

    own_backward: bool = False

    def perturb(self, step):
        start = (step.images + step.noise.normal(0.01)).requires_grad_()
        loss = divergence(step.logits(step.images, "eval"), step.logits(start, "eval"))
        if self.own_backward:
            loss.backward()
        return step.project(start + step.eps * (start.grad if self.own_backward else step.gradient(loss, start)).sign())


class Tempering(NFGSM):
    def prepare(self, setup):
        self.temperature = nn.Parameter(setup.zeros() + 1)

    def perturb(self, step):
        step.attack_loss(step.logits(step.images, "eval") / self.temperature).backward()
        return super().perturb(step)


class Sloping(NFGSM):
    def perturb(self, step):
        logits = step.logits(step.images, "eval")
        torch.autograd.grad(step.attack_loss(logits), logits)
        return super().perturb(step)


class Retaining(NFGSM):
    def perturb(self, step):
        logits = step.logits(step.images, "eval")
        logits.retain_grad()
        step.attack_loss(logits).backward()
        return super().perturb(step)


@pytest.mark.parametrize(
    ("method", "twin"),
    [(Attacking(own_backward=True), Attacking()), *((kind(), NFGSM()) for kind in (Tempering, Sloping, Retaining))],
)
def test_a_backward_pass_with_a_use_of_its_own_goes_on_working(method, twin):
    torch.testing.assert_close(outcome(method), outcome(twin), atol=0, rtol=0)


def test_state_that_was_not_detached_trains_as_if_it_had_been():
    class Remembering(NFGSM):
        careful: bool = False

        def prepare(self, setup):
            self.memory = setup.zeros(setup.samples, setup.classes)

        def loss(self, step):
            logits = step.logits(self.perturb(step))
            loss = step.objective(logits) + (logits - self.memory.mean(0)).square().mean()
            self.memory[step.indices] = logits.detach() if self.careful else logits
            return loss

    careless = Remembering()
    torch.testing.assert_close(outcome(careless), outcome(Remembering(careful=True)), atol=0, rtol=0)
    assert careless.memory.grad_fn is None


def test_a_method_may_still_ramp_eps_by_assigning_it():
    class Ramping(NFGSM):
        def perturb(self, step):
            step.eps /= 4
            self.reach = (step.project(step.images + 1) - step.images).max()
            return step.images

    outcome(method := Ramping())
    assert method.reach.item() == pytest.approx(2 / 255, rel=1e-4)
