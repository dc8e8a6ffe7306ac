"""Scoring a model on the digits, with AutoAttack cut short."""

from bench.core.worker_context import WorkerContext
from bench.data.readers import read_digits
from bench.evaluation.attacks.autoattack import Budget
from bench.evaluation.scorer import Scorer
from bench.evaluation.shards import final_score
from bench.records.run_folder import RunFolder
from bench.records.scores import Measurement
from tests.support import CPU

CUT = Budget(iterations=10, targets=2, queries=30)


def scorer_for(model, folder, stop=lambda: False, images=None, budget=CUT):
    worker = WorkerContext(CPU, 1, stop_requested=stop)
    return Scorer(model, images or read_digits().test, RunFolder(folder), worker, budget=budget)


def score(scorer, name, size=60, eps=0.1, shard=400, **settings):
    measurement = Measurement(name=name, eps=eps, size=size, shard=shard, pgd_step=0.25, **settings)
    return final_score(scorer, measurement, scorer.all_shards(measurement))
