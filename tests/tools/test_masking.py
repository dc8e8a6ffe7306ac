"""The checks for masked gradients, on models whose gradients are known to be sound or known to mislead."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from bench import api
from bench.data.readers import read_digits
from bench.evaluation.attacks.autoattack import Budget, Ensemble
from bench.evaluation.target import Target
from bench.tools.analysis import masking_checks
from bench.tools.analysis.masking_checks import Outcomes, checks, no_weaker, run_attacks
from bench.tools.analysis.transfer import transfer_outcomes
from methods.core.threat import L2Ball, LinfBall
from tests.support import CPU, read_csv, require, write


@pytest.fixture(autouse=True)
def _short_attacks(monkeypatch):
    monkeypatch.setattr(masking_checks, "SQUARE", Ensemble(["square"], Budget(queries=150)))
    monkeypatch.setattr(masking_checks, "STEPS", (1, 10, 20))


class Rounds(nn.Module):
    """It leaves the predictions nearly as they are, and the gradient zero."""

    def forward(self, images):
        return (images * 255).round() / 255


def first(count, size=200):
    return np.arange(size) < count


def verdicts(outcomes):
    return {check.name: check.judge(outcomes) for check in checks()}


@pytest.mark.parametrize(
    ("attack", "other", "verdict"),
    [
        (first(100), first(150), "pass"),
        (first(104), first(100), "pass"),  # 2 points
        (first(105), first(100), "fail"),  # 5 > 2 sqrt(5)
        (first(110), first(100)[::-1], "unclear"),  # 10 < 2 sqrt(190)
        (first(5, 20), first(5, 20), "unclear"),
        (first(15, 20), first(5, 20), "fail"),
    ],
)
def test_a_gap_fails_only_if_it_is_large_and_significant(attack, other, verdict):
    assert no_weaker(attack, other) == verdict


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {}),
        ({"fgsm": first(80)}, {"One-step": "fail"}),
        ({"by_steps": {10: first(120), 20: first(100)}}, {"Convergence": "fail"}),
        (
            {"by_radius": {0: first(190), 0.1: first(100), 0.2: first(104), 0.4: first(108), 1: first(0)}},
            {"Radius": "fail"},
        ),
        ({"by_radius": {0: first(190), 1: first(20)}}, {"Unbounded": "fail"}),
        ({"by_radius": {0: first(190), 1: first(1)}}, {"Unbounded": "unclear"}),
        ({"square": first(70)}, {"Square": "fail"}),
        ({"square": first(92)}, {}),  # the margin loss explains its lead over cross-entropy
        ({"transfer": first(70)}, {"Transfer": "fail"}),
        ({"transfer": None}, {"Transfer": None}),
    ],
)
def test_each_sign_of_masking_trips_its_own_check(change, expected):
    by_steps, by_radius = {10: first(101), 20: first(100)}, {0: first(190), 0.1: first(100), 1: first(0)}
    healthy = Outcomes(by_steps, by_radius, first(120), first(90), first(110), first(150))
    found = verdicts(replace(healthy, **change))
    assert {name: verdict for name, verdict in found.items() if verdict != "pass"} == expected


@pytest.mark.parametrize("ball", [LinfBall(0.15), L2Ball(0.7)], ids=["linf", "l2"])
def test_a_model_passes_and_fails_once_its_gradient_is_hidden(trained, ball):
    images = read_digits().test[:100]
    model = api.load_model(trained["n-fgsm"].path)
    sound, masked = (Target(each, images.floats(CPU)[0]) for each in (model, nn.Sequential(Rounds(), model)))
    transferred, _ = transfer_outcomes([sound, masked], images, ball, 20)
    assert set(verdicts(run_attacks("sound", sound, images, ball, transferred[1, 0])).values()) == {"pass"}
    found = verdicts(run_attacks("masked", masked, images, ball, transferred[0, 1]))
    assert [found[name] for name in ("Unbounded", "Square", "Transfer")] == ["fail"] * 3


def test_the_appendix_has_the_stored_scores_and_leaves_the_source_unchecked(cli, tmp_path, trained):
    run = trained["n-fgsm"]
    status, out, err = cli("analyze", "masking", run.path, "--source", trained["no-at"].path, "--size", 100)
    assert status == 0, err
    folder = tmp_path / "results" / "analysis"
    assert {file.suffix for file in folder.iterdir()} == {".csv", ".md", ".png", ".pdf", ".tex"}
    lines = read_csv(folder / "masking.csv")
    assert {line["model"] for line in lines} == {"N-FGSM"}
    found = {(line["attack"], float(line["eps"])): float(line["accuracy"]) for line in lines}
    stored = [run.score(measurement).accuracy for measurement in run.requested()]
    assert [found["PGD20", 0], found["PGD10", 0.2], found["PGD20", 0.2]] == stored
    assert found["PGD20", 1] == 0
    assert found["Worst", 0.2] <= found["White-box", 0.2] < found["Transfer", 0.2]
    assert "images of No AT." in out
    assert "N-FGSM passes all 6 checks." in (folder / "masking.tex").read_text()


@pytest.mark.slow
def test_the_appendix_fits_pages_of_one_and_two_columns(cli, tmp_path, trained):
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    weights = tmp_path / "50%_of_a_rival's_weights & a name that is far too long.pt"
    torch.save(api.load_model(trained["no-at"].path).state_dict(), weights)
    flags = "--model", "digits-cnn", "--dataset", "digits", "--size", 8, "--out", tmp_path
    status, out, err = cli("analyze", "masking", weights, *flags)
    assert (status, "not run" in out) == (0, True), err
    for columns in ("onecolumn", "twocolumn"):
        preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}\sloppy"
        write(tmp_path / "page.tex", preamble + r"\begin{document}\input{masking}\end{document}")
        log = subprocess.run(["pdflatex", "-interaction=nonstopmode", "page"], capture_output=True, text=True)
        assert (log.returncode, "Overfull" in log.stdout) == (0, False), log.stdout
