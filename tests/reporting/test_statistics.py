from itertools import combinations

import numpy as np
import pytest

from bench.planning.planner import make_plan
from bench.records.columns import column_key
from bench.records.published import table1
from bench.reporting.leaderboard import figures
from bench.reporting.leaderboard.intervals import over_images, over_seeds
from bench.reporting.leaderboard.write import read
from tests.reporting.records import fabricate

TRIALS = 2000


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_over_seeds_covers(seeds):
    draws = np.random.default_rng(0).normal(0.4, 0.7, (TRIALS, seeds))
    covered = np.mean([(found := over_seeds(draw.tolist())).low <= 0.4 <= found.high for draw in draws])
    assert covered == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("images", "gain", "loss"), [(100, 0.08, 0.05), (100, 0.01, 0), (500, 0.03, 0.06), (32, 0.2, 0.1)]
)
def test_the_interval_over_images_covers(images, gain, loss):
    covered = 0
    for gained, lost, same in np.random.default_rng(0).multinomial(images, [gain, loss, 1 - gain - loss], TRIALS):
        found = over_images("0" * gained + "1" * (lost + same), "1" * gained + "0" * lost + "1" * same)
        covered += found.low <= 100 * (gain - loss) <= found.high
    assert covered / TRIALS >= 0.94
    assert covered / TRIALS <= 0.975 or not loss


def test_the_pareto_front():
    points = [figures.Point(None, x, y) for x, y in [(5, 40), (5, 44), (8, 43), (3, 10), (24, 48), (30, 48)]]
    assert [(point.x, point.y) for point in figures.pareto_front(points)] == [(3, 10), (5, 44), (24, 48)]


def test_no_labels_overlap_with_table_1_s_31_rows(tmp_path, monkeypatch):
    plan = make_plan("cifar10", "table1", assignments=["seeds=0", "eval.attacks=aa"], results=tmp_path)
    fabricate(plan, lambda spec, name: table1()[spec.row.name][column_key(name)])
    placed, label_points = [], figures.label_points
    monkeypatch.setattr(figures, "label_points", lambda *arguments: placed.append(label_points(*arguments)))
    assert len(figures.draw_figures(read([tmp_path])[0], tmp_path)) == 3
    for boxes in placed:
        assert len(boxes) == 12
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
