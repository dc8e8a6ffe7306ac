"""QUB's changes beside the paper's, from made-up records."""

import math
import subprocess
import sys

import pytest
from scipy import stats

from tests.reporting.records import fabricate
from tests.support import environment, read_csv, tiny_plan

# Table 1 has gains under AA for N-FGSM and PGD-AT, and a loss for FGSM-RS.
ROBUST = {
    "n-fgsm": 40, "n-fgsm+qub-static": 50, "fgsm-rs": 40, "fgsm-rs+qub-static": 50, "pgd-at": 40,
    "pgd-at+qub-static": 40.1, "zerograd": 40, "zerograd+qub-static": 50,
}  # fmt: skip


def experiment(folder, percent, grid):
    settings = "seeds=0,1,2", "eval.size=300", "eval.attacks=pgd10,margin"
    return fabricate(tiny_plan(folder, grid, *settings), lambda spec, name: 90 if name == "sa" else percent(spec, name))


def changes(cli, folder, *flags):
    status, out, err = cli("analyze", "qub", folder, *flags)
    assert status == 0, err
    return {line["row"]: line for line in read_csv("results/analysis/qub.csv")}, " ".join(out.split())


def test_signs_are_compared_where_the_interval_excludes_zero(cli, tmp_path):
    lines, out = changes(cli, experiment(tmp_path, lambda spec, _: ROBUST[spec.row.name], ",".join(ROBUST)))
    assert {row: (line["sign"], float(line["robust_published"])) for row, line in lines.items()} == {
        "fgsm-rs+qub-static": ("disagrees", pytest.approx(38.48 - 43.34)),
        "n-fgsm+qub-static": ("agrees", pytest.approx(47.00 - 45.17)),
        "pgd-at+qub-static": ("cannot be told", pytest.approx(49.91 - 48.33)),
    }
    assert "agrees with the paper's in 1, disagrees in 1, and cannot be told in 1" in out
    # The seeds agree exactly, which leaves the t interval of 30 gains among 300 images.
    gains = [100] * 30 + [0] * 270
    expected = stats.t.interval(0.95, 299, 10, stats.tstd(gains) / math.sqrt(300))
    line = lines["n-fgsm+qub-static"]
    assert (float(line["robust_low"]), float(line["robust_high"])) == pytest.approx(expected, abs=1e-3)
    assert (float(line["clean_change"]), float(line["clean_published"])) == pytest.approx((0, 80.76 - 81.21))
    assert (tmp_path / "results/analysis/qub.png").stat().st_size


def test_only_seeds_that_both_sides_have_count(cli, tmp_path):
    def percent(spec, _):
        if spec.seed == 2:
            return None if spec.row.base else 10
        return ROBUST[spec.row.name]

    lines, _ = changes(cli, experiment(tmp_path, percent, "n-fgsm,n-fgsm+qub-static"))
    assert float(lines["n-fgsm+qub-static"]["robust_change"]) == 10


def test_the_attack_can_be_chosen(cli, tmp_path):
    def percent(spec, name):
        return 45 if name == "pgd10" and spec.row.base else ROBUST[spec.row.name]

    folder = experiment(tmp_path, percent, "n-fgsm,n-fgsm+qub-static")
    found = [changes(cli, folder, *flags)[0]["n-fgsm+qub-static"] for flags in ([], ["--attack", "PGD10"])]
    assert [float(line["robust_change"]) for line in found] == [10, 5]


def test_a_variant_is_compared_and_a_row_with_other_settings_is_not(cli, tmp_path):
    grid = "gat@variant=table1,pgd-at@variant=table1,pgd-at+qub-static@variant=table1,n-fgsm,n-fgsm+qub-static@noise=1"
    lines, _ = changes(cli, experiment(tmp_path, lambda *_: 40, grid))
    assert list(lines) == ["pgd-at+qub-static@variant=table1"]


def test_the_leaderboard_s_warnings_are_kept(cli, tmp_path):
    plan = tiny_plan(tmp_path, "n-fgsm,n-fgsm+qub-static")
    _, out = changes(cli, fabricate(plan, probes=lambda spec: (50, 5) if spec.row.base else (40, 50)))
    assert "1 of 1 overfit catastrophically, at epoch 2." in out
    assert "Without QUB" not in out


def test_one_run_is_refused(cli, tmp_path):
    run = next(experiment(tmp_path, lambda *_: 40, "n-fgsm,n-fgsm+qub-static").glob("runs/*"))
    status, _, err = cli("analyze", "qub", run)
    assert (status, "is one run" in err) == (2, True)


def test_an_experiment_without_such_a_pair_is_refused(cli, tmp_path):
    status, _, err = cli("analyze", "qub", experiment(tmp_path, lambda *_: 40, "zerograd,zerograd+qub-static,n-fgsm"))
    assert (status, "has no pair of Table 1" in err) == (2, True)


def test_it_needs_no_torch(tmp_path):
    folder = experiment(tmp_path, lambda spec, _: ROBUST[spec.row.name], "n-fgsm,n-fgsm+qub-static")
    code = "import sys; from bench.analyze import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "qub", folder, "--out", tmp_path]
    assert subprocess.run(command, env=environment()).returncode == 0
    assert (tmp_path / "qub.md").is_file()
