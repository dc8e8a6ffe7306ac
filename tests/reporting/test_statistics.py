from itertools import combinations

import numpy as np
import pytest

from bench.planning.planner import make_plan
from bench.records.columns import column_key
from bench.records.published import table1
from bench.reporting.leaderboard import figures
from bench.reporting.leaderboard.charts import Point, pareto_front
from bench.reporting.leaderboard.figure_files import update_figures
from bench.reporting.leaderboard.intervals import over_images, over_seeds, over_seeds_and_images
from bench.reporting.leaderboard.ranking import Ranking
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


@pytest.mark.parametrize(
    ("seeds", "other_seeds", "by_seed", "by_image"),
    [(3, 3, 0.06, 0), (3, 3, 0, 0.25), (3, 3, 0.04, 0.2), (2, 2, 0.03, 0.2), (3, 5, 0.06, 0.1)],
)
def test_the_interval_over_seeds_and_images_covers(seeds, other_seeds, by_seed, by_image):
    """Two methods that are equally good, each with its own lucky seeds and its own easy images."""
    random = np.random.default_rng(0)

    def outcomes(count):
        chances = 0.5 + random.normal(0, by_seed, (count, 1)) + random.normal(0, by_image, 300)
        bits = (random.random(chances.shape) < chances).astype(np.uint8) + ord("0")
        return {seed: own.tobytes().decode() for seed, own in enumerate(bits)}

    told_apart = [over_seeds_and_images(outcomes(seeds), outcomes(other_seeds)).excludes_zero for _ in range(1000)]
    assert 0.002 < np.mean(told_apart) < 0.065


def test_the_pareto_front():
    points = [Point("", x, y) for x, y in [(5, 40), (5, 44), (8, 43), (3, 10), (24, 48), (30, 48)]]
    assert [(point.x, point.y) for point in pareto_front(points)] == [(3, 10), (5, 44), (24, 48)]


def test_no_labels_overlap_with_table_1_s_31_rows(tmp_path, monkeypatch):
    plan = make_plan("cifar10", "table1", assignments=["seeds=0", "eval.attacks=aa"], results=tmp_path)
    fabricate(plan, lambda spec, name: table1()[spec.row.name][column_key(name)])
    placed, label_points = [], figures.label_points
    monkeypatch.setattr(figures, "label_points", lambda *arguments: placed.append(label_points(*arguments)))
    update_figures(Ranking.of(read([tmp_path])[0]), tmp_path)
    assert len(placed) == 3
    for boxes in placed:
        assert len(boxes) >= 13
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
