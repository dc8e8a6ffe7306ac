"""Scoring a measurement shard by shard. Each is saved when it ends, so several workers can share the work."""

import shutil

from bench.evaluation.attacks.audit import audited
from bench.evaluation.measure import joined
from bench.evaluation.scorer import Scorer
from bench.records.run_folder import RunFolder
from bench.records.scores import AUDITED, Measurement, Outcome


def as_begun(folder: RunFolder, measurement: Measurement) -> Measurement:
    """Return an equivalent measurement that has saved shards to continue from, or else `measurement` itself."""
    answers = [answer for answer in measurement.answered_by if answer.name == measurement.name]
    return next((answer for answer in answers if folder.shard_file(answer, 0).parent.exists()), measurement)


def take_shard(scorer: Scorer, measurement: Measurement, index: int) -> Outcome:
    """Measure a shard, save its outcome and return it."""
    outcome = scorer.shard(measurement, index)
    scorer.before_saving()
    outcome.write(scorer.folder.shard_file(measurement, index))
    return outcome


def join_if_whole(scorer: Scorer, measurement: Measurement) -> None:
    """If all of the measurement's shards are saved, replace them with its score."""
    files = [scorer.folder.shard_file(measurement, index) for index in range(len(measurement.shards))]
    if not all(file.exists() for file in files):
        return
    # Another worker may be joining them too, and may remove them meanwhile.
    outcomes = [outcome for file in files if (outcome := Outcome.read(file))]
    if len(outcomes) < len(files):
        return
    score = joined(measurement, outcomes)
    if measurement.name == AUDITED:
        score = audited(scorer, score)
    scorer.before_saving()
    scorer.folder.save_score(score)
    shutil.rmtree(files[0].parent, ignore_errors=True)
