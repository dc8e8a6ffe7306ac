"""Finding the work that a plan still needs, and laying out its run folders."""

import shutil

from bench.common.console import say
from bench.common.errors import BadInput
from bench.common.files import replacing
from bench.common.notation import count
from bench.jobs.tasks import Context, Task
from bench.plan.planner import Plan
from bench.schema.records import UNRECORDED, Measurement, Progress, Spec, Stage, Submitted, Training
from bench.schema.storage import Unreadable
from bench.store.claims import held_claims
from bench.store.damage import set_aside_damaged_scores
from bench.store.runs import RunFolder
from bench.store.state import has_live_job
from bench.system import queue
from bench.system.versions import HARNESS


def context_of(plan: Plan, save_every: float) -> Context:
    return Context(
        data_name=plan.source.name,
        data_path=plan.source.path,
        plugins=plan.plugins,
        attack_files=plan.attack_files,
        save_every=save_every,
        execution=plan.protocol.settings.execution,
    )


def missing_work(plan: Plan, *, redo: bool) -> list[Task]:
    """What `prepare` would return, with nothing written."""
    tasks = []
    for spec in plan.specs:
        run = plan.folder(spec)
        afresh = not run.training_file.exists() or (redo and _is_outdated(run, plan.code(spec)))
        stages: list[Stage] = ["train", "score"] if afresh else ["score"]
        if measurements := plan.measurements if afresh else run.unscored(plan.measurements):
            tasks.append(Task(run=run.path, stages=stages, measurements=measurements, code=plan.code(spec)))
    return tasks


def prepare(plan: Plan, *, redo: bool) -> list[Task]:
    """Write each run's spec and request, and clear the way for another try of those that failed."""
    queue.forget()
    runs = [(plan.folder(spec), spec) for spec in plan.specs]
    for run, _ in runs:
        _set_aside_damage(run, plan)
    _handle_changed_code([(run, spec) for run, spec in runs if _is_outdated(run, plan.code(spec))], redo)
    _mention_other_harness([run for run, _ in runs], plan.measurements)
    for run, spec in runs:
        if not run.spec_file.exists():
            if plan.model_file:
                with replacing(run.model_file) as copy, plan.model_file.open("rb") as original:
                    shutil.copyfileobj(original, copy)
            spec.write(run.spec_file)
        elif _is_unstarted(run) and run.spec != spec:
            spec.write(run.spec_file)  # the method's defaults may have been edited
        run.request(plan.measurements)
        # A job that has several runs does not come back to one that failed.
        if run.failure_file.exists() or not has_live_job(run):
            run.submitted_file.unlink(missing_ok=True)
        run.failure_file.unlink(missing_ok=True)
    return missing_work(plan, redo=False)


def _is_unstarted(run: RunFolder) -> bool:
    return not (run.training_file.exists() or run.resume_file.exists() or held_claims(run.claims) or has_live_job(run))


def _is_outdated(run: RunFolder, todays_code: str) -> bool:
    """Whether the run was trained, begun or queued with other code for its method."""
    begun = run.training() or (run.progress() if run.resume_file.exists() else None)
    code = begun.code if begun else run.submitted().code if has_live_job(run) else None
    return code not in (None, todays_code)


def _handle_changed_code(outdated: list[tuple[RunFolder, Spec]], redo: bool) -> None:
    kept = []
    for run, spec in outdated:
        busy = held_claims(run.claims) or has_live_job(run)
        if busy and redo:
            raise BadInput(f"{spec.label} is queued or running with the old code: stop it before --redo")
        if busy or (run.training_file.exists() and not redo):
            kept.append(spec.row.method)
        else:
            say(f"{spec.label} starts afresh, since its method's code has changed. The old run is in superseded/.")
            run.supersede()
    if kept:
        say(
            f"warning: the code of {', '.join(dict.fromkeys(kept))} has changed since {count(len(kept), 'run')} "
            "began. The table shows the old results: add --redo to train again."
        )


def _mention_other_harness(runs: list[RunFolder], measurements: list[Measurement]) -> None:
    """It is never a reason to work again unasked, since most upgrades change no result."""
    older = {
        "training": [run for run in runs if _trained_with(run) - {HARNESS["train"]}],
        "scoring": [run for run in runs if _scored_with(run, measurements) - {HARNESS["score"]}],
    }
    for work, affected in older.items():
        if affected:
            say(
                f"warning: the harness's code for {work} has changed since the {work} of "
                f"{count(len(affected), 'run')} began. If that changes results, start afresh with another --results."
            )


def _trained_with(run: RunFolder) -> set[str]:
    if training := run.training():
        return training.harnesses
    if run.resume_file.exists() and (progress := run.progress()):
        return {progress.harness or UNRECORDED}
    return set()


def _scored_with(run: RunFolder, measurements: list[Measurement]) -> set[str]:
    scores = filter(None, map(run.score, measurements))
    return {harness for score in scores for harness in score.scored_with}


def _set_aside_damage(run: RunFolder, plan: Plan) -> None:
    """A torn record, from a copy that was cut short for instance, is renamed so that its work is done again."""
    set_aside_damaged_scores(run)
    records = [
        (Spec, run.spec_file),
        (Training, run.training_file),
        (Progress, run.progress_file),
        (Submitted, run.submitted_file),
    ]
    for kind, file in records:
        try:
            kind.read(file)  # type: ignore[attr-defined]
        except Unreadable as error:
            say(f"warning: {error}: it is set aside and made again")
            if kind is Training:
                return run.supersede()  # its scores belong to weights that are about to be replaced
            file.replace(file.with_suffix(".damaged"))
