"""Scoring a measurement shard by shard. Each is saved when it ends, so several workers can share the work."""

import shutil
from collections.abc import Sequence

from bench.evaluation.attacks.audit import audited_score
from bench.evaluation.attacks.masking import margin_score
from bench.evaluation.measure import merge_shards
from bench.evaluation.scorer import Scorer
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, MARGIN, Measurement, Outcome, Score


def resumable_measurement(folder: RunFolder, measurement: Measurement) -> Measurement:
    """Return an equivalent measurement that has saved shards to continue from, or else `measurement` itself."""
    answers = [answer for answer in measurement.satisfied_by if answer.name == measurement.name]
    return next((answer for answer in answers if folder.shard_file(answer, 0).parent.exists()), measurement)


def score_shard(scorer: Scorer, measurement: Measurement, index: int) -> Outcome:
    """Measure a shard, save its outcome and return it."""
    outcome = scorer.shard(measurement, index)
    scorer.before_saving()
    outcome.write(scorer.folder.shard_file(measurement, index))
    return outcome


def final_score(scorer: Scorer, measurement: Measurement, shards: Sequence[Outcome]) -> Score:
    """Return the score of a measurement whose shards are done. Two columns go on from their saved searches."""
    if measurement.name == MARGIN:
        return margin_score(scorer, measurement)
    if measurement.name == AUDITED:
        return audited_score(scorer, measurement)
    return merge_shards(measurement, shards)


def merge_if_complete(scorer: Scorer, measurement: Measurement) -> None:
    """If all of the measurement's shards are saved, replace them with its score."""
    files = [scorer.folder.shard_file(measurement, index) for index in range(len(measurement.shards))]
    if not all(file.exists() for file in files):
        return
    # Another worker may be joining them too, and may remove them meanwhile.
    outcomes = [outcome for file in files if (outcome := Outcome.read(file))]
    if len(outcomes) < len(files):
        return
    score = final_score(scorer, measurement, outcomes)
    scorer.before_saving()
    scorer.folder.save_score(score)
    shutil.rmtree(files[0].parent, ignore_errors=True)
