import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from bench import api
from bench.evaluation.diagnostics import adversarial_sparsity, dominant_eigenvalues, fewest_free_pixels
from bench.evaluation.target import Target
from bench.launch import launcher
from bench.tools.analysis.landscape import surface
from bench.tools.analysis.tightness import EPS, STEP, STEPS, HingeTRADES, hinge, risks
from tests.support import TINY, finished, in_this_process, read_csv, tiny_plan
from tests.training.trainers import trainer_for


@pytest.fixture(autouse=True)
def _workers_in_this_process(monkeypatch):
    monkeypatch.setattr(launcher, "run_locally", in_this_process)


def linear(weight, bias):
    layer = nn.Linear(weight.shape[1], len(weight)).double()
    layer.load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_the_eigenvalue_matches_a_dense_hessian(activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), activation(), nn.Flatten(), nn.Linear(36, 5)).double()
    images, labels = torch.rand(6, 1, 5, 5).double(), torch.arange(6) % 5
    found = dominant_eigenvalues(Target(model.eval(), images), images, labels)
    for image, label, value in zip(images, labels, found, strict=True):
        dense = torch.autograd.functional.hessian(lambda x, y=label: cross_entropy(model(x[None]), y[None]), image)
        assert value.item() == pytest.approx(torch.linalg.eigvalsh(dense.view(25, 25)).abs().max().item(), rel=2e-3)


def test_sparsity_matches_a_linear_model_s_closed_form():
    torch.manual_seed(0)
    weight, image, eps, margin = torch.randn(64).double(), torch.full((1, 8, 8), 0.5).double(), 0.1, 2.0
    model = linear(torch.stack([0 * weight, weight]), torch.tensor([0, -margin - 0.5 * weight.sum()]))
    corners, ranks = torch.randn(50, 64).sign().double(), torch.rand(50, 64).argsort(1)
    # With the first m coordinates free, each of them gives eps |w| and the others stay at their corner.
    reach = torch.stack([eps * torch.where(ranks < m, weight.abs(), weight * corners).sum(1) for m in range(65)], 1)
    expected = (reach <= margin).sum(1)
    target = Target(model, image[None])
    found = fewest_free_pixels(target, image, torch.tensor(0), eps, corners.view(50, 1, 8, 8), ranks.view(50, 1, 8, 8))
    assert found.equal(expected)

    images = torch.stack([image, image, image - 0.3 * weight.sign().view(1, 8, 8)])
    robust, values = adversarial_sparsity(target, images, torch.tensor([0, 1, 0]), eps, 0)
    assert robust.tolist() == [False, False, True]
    assert values.isnan().tolist() == [False, True, True]
    assert values[0].item() == pytest.approx(expected.double().mean().item(), abs=4)


def test_the_landscape_s_first_axis_is_the_gradient():
    weight, image = torch.tensor([[0.0] * 4, [1, -1, 1, -1]]).double(), torch.full((1, 1, 2, 2), 0.5).double()
    target = Target(linear(weight, torch.tensor([0, -0.25])), image)
    loss, right = surface(target, image, torch.tensor([0]), 0.1, torch.ones_like(image))
    margins = (4 * torch.linspace(0, 0.1, 51).double() - 0.25)[:, None].expand(51, 51)
    torch.testing.assert_close(loss, nn.functional.softplus(margins))
    assert right.equal(margins < 0)


def test_tightness_on_a_linear_model():
    torch.manual_seed(0)
    weight, images = torch.randn(1, 16).double(), 0.2 + 0.6 * torch.rand(200, 1, 4, 4).double()
    network = linear(weight, -0.5 * weight.sum(1))
    output, reach = network(images)[:, 0].detach(), EPS * weight.abs().sum()
    labels = (output + 0.3 * torch.randn(200) > 0).long()
    found = risks(network, images, labels, 3)
    assert found.robust_error == pytest.approx(((2 * labels - 1) * output <= reach).double().mean().item())
    assert found.regulariser == pytest.approx((1 - output.abs() * (output.abs() - reach) / 3).relu().mean().item())
    assert found.regulariser_label_attack < found.regulariser
    assert found.robust_error <= found.hinge + found.regulariser


def test_leaving_out_the_images_of_a_flat_hinge_changes_no_attack():
    def network():
        return linear(torch.randn(1, 64).double(), torch.zeros(1).double()).float()

    attacked = []

    class Watched(HingeTRADES):
        def _attacked(self, step, scale):
            state = trainer.noise.generator.get_state()
            found = super()._attacked(step, scale)
            trainer.noise.generator.set_state(state)
            # The authors' loop, on every image.
            reference = step.logits(step.images, "eval").detach()
            images = step.images + step.noise.normal(0.001)
            for _ in range(STEPS):
                gradient = step.input_gradient(images, "eval", lambda output: hinge(reference * output / scale).mean())
                images = step.project(images + STEP * step.eps * gradient.sign())
            attacked.append((found, images, step.images))
            return found

    trainer = trainer_for("no-at", network, batch_size=64, method=Watched(scale=3), crop_padding=0)
    trainer.advance()
    ((found, expected, clean),) = attacked
    assert found.equal(expected)
    has_moved = (found - clean).flatten(1).abs().amax(1) > 0.01
    assert 0 < has_moved.sum() < len(clean)


def analysed(cli, tmp_path, name, *arguments):
    status, _, err = cli("analyze", name, *arguments)
    assert status == 0, err
    folder = tmp_path / "results" / "analysis"
    assert {file.suffix for file in folder.glob(f"{name}.*")} == {".csv", ".md", ".png", ".pdf"}
    return read_csv(folder / f"{name}.csv")


def test_transfer_s_diagonal_is_the_white_box_score(cli, tmp_path, trained):
    runs = trained["no-at"], trained["n-fgsm"]
    matrix = [
        float(line["accuracy"]) for line in analysed(cli, tmp_path, "transfer", *(r.path for r in runs), "--size", 100)
    ]
    assert matrix[::3] == [run.score(run.requested()[-1]).accuracy for run in runs]
    assert matrix[1] > matrix[3] > matrix[0]


def test_adversarial_training_flattens_the_loss(cli, tmp_path, trained):
    lines = analysed(cli, tmp_path, "eigenvalue", trained["no-at"].path, trained["n-fgsm+qub-static"].path)
    natural, robust = np.array([float(line["eigenvalue"]) for line in lines]).reshape(2, 100).mean(1)
    assert robust < natural


def test_tradeoff_is_a_sweep_whose_errors_add_up(cli, tmp_path):
    lines = analysed(cli, tmp_path, "tradeoff", "--betas", "1,6", *(f"--set={setting}" for setting in TINY))
    (board,) = api.leaderboards().values()
    for line, (_, row) in zip(lines, board.loc[["trades@beta=1", "trades"]].iterrows(), strict=True):
        natural, boundary, robust = (float(line[f"{name}_error"]) for name in ("natural", "boundary", "robust"))
        assert (natural, natural + boundary, robust) == pytest.approx((100 - row.sa, 100 - row.pgd20, 100 - row.pgd20))


def test_tightness_on_mnist(cli, monkeypatch, tmp_path, real_data):
    monkeypatch.setattr("bench.tools.analysis.tightness.STEPS", 2)
    monkeypatch.setattr("bench.tools.analysis.tightness.STEP", 0.5)
    (line,) = analysed(cli, tmp_path, "tightness", "--lambdas", "3", "--epochs", 1, "--data", real_data)
    assert float(line["left"]) <= float(line["right"])
    assert float(line["natural_error"]) < 0.05


def test_diagnostics_can_be_columns(tmp_path):
    finished(tiny_plan("results", "no-at", "eval.diagnostics=eigenvalue,sparsity", "eval.diagnostic_size=4"))
    (board,) = api.leaderboards().values()
    assert board.eigenvalue["no-at"] > 0
    assert 0 < board.sparsity["no-at"] < 64


def test_tradeoff_names_a_protocol_s_step_and_a_variant(cli, tmp_path):
    settings = *TINY, "eval.attacks=pgd25", "eval.pgd_step=0.01", "methods.trades.variant=table1"
    assert cli("analyze", "tradeoff", "--betas", "1", *(f"--set={setting}" for setting in settings)).status == 0
    text = (tmp_path / "results" / "analysis" / "tradeoff.md").read_text()
    assert "PGD25 steps by 0.01." in text
    assert "under PGD25." in text
    assert "Lee's version." in text
