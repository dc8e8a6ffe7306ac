"""Made-up records with known outcomes."""

from bench.records.history import Epoch
from bench.records.scores import Score
from bench.records.specs import Slice, Training


def fabricate(plan, percent=lambda spec, name: 50, probes=lambda spec: (40, 50), device=lambda spec: "H100"):
    """`percent` gives each score, or None to leave it out. The first images are the robust ones."""
    for spec in plan.specs:
        run, seconds = plan.folder(spec), 10.0 if spec.row.base is None else 16.0
        spec.write(run.spec_file, durable=False)
        run.request(plan.measurements)
        history = [
            Epoch(epoch=epoch, loss=1, lr=0.1, train_seconds=epoch, clean=90, fgsm=robust + 5, robust=robust)
            for epoch, robust in enumerate(probes(spec), 1)
        ]
        Training(
            code=plan.code(spec), versions={}, precision="bf16", train_seconds=seconds, cost=seconds / 2,
            slices=[Slice(device=device(spec), threads=None, sharing=1, train_seconds=seconds)],
            validation_seconds=0, warmup_seconds=0, lost_seconds=0, history=history,
            best_epoch=max(history, key=lambda epoch: epoch.robust).epoch,
        ).write(run.training_file, durable=False)  # fmt: skip
        for measurement in plan.measurements:
            if (value := percent(spec, measurement.name)) is not None:
                robust = ("1" * round(value * measurement.size / 100)).ljust(measurement.size, "0")
                score = Score(measurement=measurement, correct="1" * measurement.size, robust=robust)
                score.write(run.score_file(measurement), durable=False)
    return plan.experiment_dir
