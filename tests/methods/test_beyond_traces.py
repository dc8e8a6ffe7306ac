"""What no trace covers, against plain torch or a closed form."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from bench.models.weights import copy_weights
from bench.training.stage import TrainingStage
from methods import AWP, Step
from methods.atas import ATAS
from methods.fgsm_ga import FGSMGA
from methods.fgsm_rs_cs import FGSMRSCS
from methods.fgsm_uap import FGSMUAP
from methods.gat import GAT
from methods.liet import LIET
from methods.multigrad import MultiGrad
from methods.n_aaer import NAAER
from methods.n_fgsm import NFGSM
from methods.tdat import TDAT
from tests.methods.scenario import FILES, entry_of, traced_trainer, trained
from tests.support import finished, tiny_plan
from tests.training.trainers import losses_of, trainer_for

QUB_ROWS = [(file, row) for file in ("newer", "official") for row in FILES[file]["rows"] if entry_of(file, row).qub]


def bound(clean, adversarial, targets):
    """QUB as its paper writes it: the value and the slope of the cross-entropy at the clean logits, by autograd."""
    value = functional.cross_entropy(clean, targets)
    (slope,) = torch.autograd.grad(value, clean, create_graph=True)
    shift = adversarial - clean
    return value + (slope * shift).sum() + shift.square().sum(1).mean() / 4


def first_update(file, row, objective, monkeypatch):
    """Returns what was drained, the weights' gradients and the number of draws."""
    trainer, given, original = traced_trainer(file, row, objective), [], Step.objective
    # Or an attack in eval mode would see the statistics that the clean pass has moved.
    for layer in (trainer.learner.model.bn1, trainer.learner.model.bn2):
        layer.momentum = 0

    def watched(step, logits, targets=None, **options):
        loss = original(step, logits, targets, **options)
        if objective != "plain":
            return loss
        # The plain row's own loss, with the bound put in by hand.
        targets = step.labels if targets is None else targets
        given.append(targets)
        return bound(trainer.learner.model.train()(step.images), logits, targets)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "objective", watched)
        trainer.advance()
    assert len(given) == (objective == "plain") * trainer.method.replays
    return trainer.drain(), [weight.grad for weight in trainer.learner.model.parameters()], trainer.noise.requests


@pytest.mark.parametrize(("file", "row"), QUB_ROWS)
def test_a_qub_row_is_its_traced_row_with_the_bound_in_place_of_the_cross_entropy(file, row, monkeypatch):
    (by_hand, _), *expected = first_update(file, row, "plain", monkeypatch)
    (losses, _), *found = first_update(file, row, "qub-static", monkeypatch)
    torch.testing.assert_close([losses, *found], [by_hand, *expected])
    assert losses[-1] > FILES[file]["rows"][row]["losses"][len(losses) - 1]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_n_fgsm_can_expand_the_bound_around_its_noisy_start(mode):
    trainer, seen = trainer_for("n-fgsm+qub-static", method=NFGSM(qub_anchor="start", attack_mode=mode)), []
    model = trainer.learner.model
    reference = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    images, labels, *_ = trainer.batches.get(0, 0)
    trainer.advance()

    start, attacked = seen  # no pass on the clean images
    assert 8 / 255 < (start - images).abs().max() <= 16 / 255
    anchor = reference.train(mode == "train")(start.requires_grad_())
    (gradient,) = torch.autograd.grad(functional.cross_entropy(anchor, labels), start, retain_graph=True)
    torch.testing.assert_close(attacked, (start + 8 / 255 * gradient.sign()).clamp(0, 1))
    loss = bound(anchor, copy.deepcopy(reference).train()(attacked), labels)
    assert trainer.drain()[0] == pytest.approx([loss.item()])
    if mode == "train":
        reference.zero_grad()
        bound(reference(start), reference(attacked), labels).backward()
        torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, reference)))


def test_the_anchor_changes_nothing_without_qub():
    usual, anchored = (trainer_for("n-fgsm", method=NFGSM(qub_anchor=anchor)) for anchor in ("clean", "start"))
    assert losses_of(usual, 3) == losses_of(anchored, 3)


class OwnAttack(NFGSM):
    def perturb(self, step):
        return step.images


class WithAWP(AWP, NFGSM): ...


@pytest.mark.parametrize("heir", [OwnAttack, WithAWP])
def test_the_anchor_never_passes_over_an_heir_s_attack(heir):
    with pytest.raises(ValueError, match="own perturb"):
        trainer_for("n-fgsm+qub-static", method=heir(qub_anchor="start")).advance()


def test_sora_follows_the_cross_entropy_whatever_it_trains_on():
    trainers = [traced_trainer("newer", "sora", "qub-static"), traced_trainer("newer", "sora", label_smoothing=0.4)]
    for trainer in trainers:
        trainer.advance()
        assert trainer.method.linearity.item() == pytest.approx(FILES["newer"]["rows"]["sora"]["debug"]["v"][1])


def test_qub_under_awp_takes_all_of_its_bound_from_the_shifted_weights():
    trainer, seen = traced_trainer("newer", "pgd-at-awp", "qub-static", weight_decay=0), []
    trainer.method.awp_warmup, trainer.method.awp_size = 0, 0.2
    model = trainer.learner.model
    reference, start = copy.deepcopy(model), copy.deepcopy(model)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    trainer.advance()

    images, labels, *_ = trainer.batches.get(0, 0)
    for attacked in seen[:11]:  # the attack's passes move the statistics, and the search for the shift does not
        reference(attacked)
    searcher = copy.deepcopy(reference)
    functional.cross_entropy(searcher(attacked), labels).backward()
    for weight, searched in zip(reference.parameters(), searcher.parameters(), strict=True):
        if weight.dim() > 1:
            weight.data += 0.2 * weight.data.norm() * searched.grad / searched.grad.norm()
    loss = bound(reference(images), reference(attacked), labels)
    loss.backward()

    assert trainer.drain()[0] == pytest.approx([loss.item()])
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))
    for found, before, shifted in zip(model.parameters(), start.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found, before - 0.1 * shifted.grad)


def test_atas_carries_each_perturbation_through_its_image_s_crop_and_flip():
    trainer, seen = trainer_for("atas", "digits-cnn", (3, 6, 5), batch_size=8, crop_padding=2, method=ATAS()), []
    trainer.learner.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    originals = functional.pad(trainer.batches._pixels.permute(0, 3, 1, 2) / 255, (2, 2, 2, 2))
    expected, flips = trainer.method.perturbations.clone(), set()
    assert expected.shape == originals.shape
    for position in range(6):
        batch = trainer.batches.get(*divmod(position, 3))
        trainer.advance()
        for image, index, start, attacked in zip(batch.images, batch.indices, *seen[-2:], strict=True):
            # The crop is found from the pixels alone.
            ((window, axes),) = (
                (np.s_[index, :, top : top + 6, left : left + 5], axes)
                for top, left in np.ndindex(5, 5)
                for axes in ([], [2])
                if originals[index, :, top : top + 6, left : left + 5].flip(axes).equal(image)
            )
            assert start.equal((image + expected[window].flip(axes)).clamp(0, 1))
            expected[window] = (attacked - image).flip(axes)
            flips.add(bool(axes))
    assert trainer.method.perturbations.equal(expected)
    assert flips == {False, True}


@pytest.mark.parametrize(("epochs", "draws"), [(4, 2), (5, 3)])
def test_atas_does_not_reset_in_its_last_epoch(epochs, draws):
    assert trained(traced_trainer("newer", "atas", epochs=epochs)).noise.requests == draws


def test_fgsm_law_s_average_is_not_averaged_again():
    plain, averaged = (trained(traced_trainer("newer", "fgsm-law", weight_averaging=decay)) for decay in (0, 0.9))
    torch.testing.assert_close(averaged.result.state_dict(), plain.result.state_dict(), atol=0, rtol=0)


def test_fgsm_law_s_average_is_what_a_run_saves_for_scoring(tmp_path, monkeypatch):
    stages, train = [], TrainingStage.train
    monkeypatch.setattr(TrainingStage, "train", lambda stage, *rest: stages.append(stage) or train(stage, *rest))
    (run,) = finished(tiny_plan(tmp_path, "fgsm-law", "select.rule=last", "eval.attacks=sa"))
    trainer = stages[0].trainer
    assert trainer.method.count > 0
    for checkpoint in ("best", "last"):
        saved = safetensors.torch.load_file(run.weights_file(checkpoint))
        torch.testing.assert_close(saved, copy_weights(trainer.method.average), atol=0, rtol=0)
        assert not saved["0.weight"].equal(trainer.learner.model[0].weight)


def test_converge_smooth_rests_around_each_drop_of_the_rate():
    trainer = trainer_for("fgsm-rs-cs", method=FGSMRSCS(), epochs=20, milestones=(0.5, 0.8))
    active = []
    for epoch in range(20):
        trainer.position, before = 3 * epoch, trainer.learner.counters.passes
        trainer.advance()
        active += [epoch] * (trainer.learner.counters.passes - before == 2 * 8)
    assert active == [*range(2, 9), *range(12, 15), 18]


@pytest.mark.parametrize(("dissent", "moves"), [(0, [1, 0, 0, -1]), (1, [1, 1, -1, -1])])
def test_multigrad_steps_where_enough_samples_agree(monkeypatch, dissent, moves):
    votes = iter(torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, -1], [1, -1, -1, -1]]))
    monkeypatch.setattr(Step, "input_gradient", lambda step, *_: next(votes).expand_as(step.images))
    trainer, seen = trainer_for("multigrad", shape=(1, 4, 4), method=MultiGrad(dissent=dissent)), []
    trainer.learner.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trainer.advance()
    torch.testing.assert_close(seen[0], (trainer.example + trainer.eps * torch.tensor(moves)).clamp(0, 1))


def test_n_aaer_without_its_penalty_is_n_fgsm():
    methods = NAAER(weight=0), NFGSM()
    first, second = (losses_of(trainer_for("n-fgsm+qub-static", method=method), 4) for method in methods)
    assert first == pytest.approx(second, rel=1e-5)


def test_liet_refuses_targets_that_favour_a_wrong_class():
    with pytest.raises(ValueError, match="lower smoothing"):
        trainer_for("liet", method=LIET(smoothing=0.8))


def test_tdat_refuses_targets_that_favour_a_wrong_class():
    with pytest.raises(ValueError, match="raise gamma_min"):
        trainer_for("tdat", method=TDAT())


def inputs_of(trainer):
    seen = []
    trainer.learner.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    return seen


@pytest.mark.parametrize(("file", "attacks"), [("official", True), ("traces", False)])
def test_free_at_attacks_a_black_pixel_whose_perturbation_was_negative(file, attacks):
    trainer = traced_trainer(file, "free-at")
    trainer.method.replays = 3
    trainer.method.perturbation.fill_(-trainer.eps)
    seen, black = inputs_of(trainer), trainer.example == 0
    trainer.advance()
    assert (seen[-1][black] > 0).any() == attacks
    assert seen[-1].min() == 0
    assert trainer.method.ends_with_partial_pass == attacks


@pytest.mark.parametrize("decay", [0.5, 0.9995])
def test_fgsm_uap_s_average_is_a_weighted_mean_of_the_updated_networks_alone(decay):
    trainer, states = trainer_for("fgsm-uap", method=FGSMUAP(average_decay=decay), weight_averaging=0.9), []
    for _ in range(6):
        trainer.advance()
        states.append(copy.deepcopy(trainer.learner.model.state_dict()))
        shares = decay ** torch.arange(len(states)).flip(0).double()
        for name, found in trainer.result.state_dict().items():
            if found.is_floating_point():
                expected = sum(share * state[name].double() for share, state in zip(shares, states, strict=True))
                torch.testing.assert_close(found, (expected / shares.sum()).float(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("averaging", [0, 0.9])
def test_fgsm_uap_without_its_own_average_has_the_protocol_s(averaging):
    trainer = trainer_for("fgsm-uap", method=FGSMUAP(average_decay=0), weight_averaging=averaging)
    trainer.advance()
    assert trainer.has_average == bool(averaging)
    assert (trainer.result is trainer.learner.model) == (not averaging)


@pytest.mark.parametrize(("row", "own"), [("fgsm-pgi", {"label_weight": 0.64}), ("fgsm-uap", {"smoothing": 0.4})])
def test_a_method_s_own_smoothing_replaces_the_protocol_s_which_applies_without_it(row, own):
    def losses(file, shared, **settings):
        method = entry_of(file, row).method(**settings)
        recipe = {"label_smoothing": shared, "attack_smoothing": shared}
        return losses_of(traced_trainer(file, row, "qub-decreasing", method, **recipe), 5)

    assert losses("official", 0.1, **own) == pytest.approx(losses("traces", 0.4), rel=1e-9)


def test_fgsm_ga_trains_on_a_subclass_s_own_attack():
    class Inverting(FGSMGA):
        def perturb(self, step):
            return 1 - step.images

    trainer = trainer_for("fgsm-ga", method=Inverting())
    seen = inputs_of(trainer)
    trainer.advance()
    assert seen[1].equal(1 - trainer.example)


def test_gat_s_weight_rises_in_the_epoch_that_whole_numbers_give():
    for percent, epochs in np.ndindex(101, 201):
        method, first = GAT(late_from=percent / 100), epochs * percent // 100
        weights = [method.current_weight(SimpleNamespace(epoch=epoch, epochs=epochs)) for epoch in (first - 1, first)]
        assert weights == [10, 40]
