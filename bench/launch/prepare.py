"""Finding the work that a plan still needs, and creating its run folders."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.launch.status import has_live_job
from bench.launch.tasks import Context, Task
from bench.planning.planner import Plan
from bench.records.damage import (
    damaged_files,
    damaged_model_files,
    move_damaged_files,
    needs_training_again,
)
from bench.records.locks import held_locks
from bench.records.method_code import MethodCode
from bench.records.run_folder import RunFolder, find_runs
from bench.records.scores import Measurement
from bench.records.specs import Row, Spec
from bench.records.storage import Unreadable
from bench.records.versions import HARNESS
from bench.training.train_state import saved_code


def context_of(plan: Plan, save_every: float) -> Context:
    """Return what all of the plan's tasks share. `save_every` is the seconds between saves of a run's state."""
    return Context(
        data_name=plan.source.name,
        data_path=plan.source.path,
        extra_path=plan.source.extra,
        weights_path=plan.weights_source.file if plan.weights_source else None,
        plugins=plan.plugins,
        attack_files=plan.attack_files,
        model=plan.model_source,
        save_every=save_every,
        execution=plan.protocol.settings.execution,
    )


def missing_work(plan: Plan, *, redo: bool) -> list[Task]:
    """Return the tasks that `prepare` would return, without writing anything."""
    tasks = (_task(plan, spec, damaged_files(plan.folder(spec)), redo) for spec in plan.specs)
    return list(filter(None, tasks))


def _task(plan: Plan, spec: Spec, damaged: list[Path], redo: bool) -> Task | None:
    """Return what one run lacks, if anything. Its `damaged` files count as missing."""
    run = plan.folder(spec)
    checkpoint, wanted = plan.scoring_of(spec)
    unscored = [m for m in wanted if run.score_file(m) in damaged or run.unscored([m])]
    code = plan.code(spec)
    afresh = not run.training_file.exists() or needs_training_again(run, damaged)
    afresh = afresh or _must_retrain_to_score(run, spec, unscored, redo)
    if checkpoint or not (afresh or (redo and _is_outdated(run, code))):
        task = Task(run=run.path, stages=["score"], measurements=unscored, code=code or None, checkpoint=checkpoint)
        return task if unscored else None
    pause = plan.pause_epoch(spec)
    if pause and not damaged and not _is_outdated(run, code) and run.paused_after() >= pause:
        return None
    return Task(
        run=run.path,
        stages=["train", "score"],
        measurements=plan.measurements,
        code=code,
        processes=spec.recipe.train.processes,
        stop_after=pause,
    )


def _must_retrain_to_score(run: RunFolder, spec: Spec, unscored: list[Measurement], redo: bool) -> bool:
    """Return whether a trained run's weights are gone, though a score needs them. Without `redo` that is refused."""
    deleted = [file for m in unscored if not (file := run.weights_file(m.checkpoint)).exists()]
    if spec.external or not (deleted and run.training_file.exists()):
        return False
    if redo:
        return True
    raise BadInput(
        f"{spec.label} cannot be scored any further, since {deleted[0]} has been deleted. Restore that file, ask only "
        "for scores that the run has, or add --redo to train it again."
    )


def prepare(plan: Plan, *, redo: bool) -> list[Task]:
    """Write each run's spec and request, clear failures so that they are retried, and return the work."""
    slurm_queue.clear_cache()
    runs = [(plan.folder(spec), spec) for spec in plan.specs]
    for run, spec in runs:
        move_damaged_files(run)
        if not spec.external:
            _supersede_scores_without_training(run)
        if _must_retrain_to_score(run, spec, run.unscored(plan.scoring_of(spec)[1]), redo):
            print_stderr(f"{spec.label} starts afresh, since its weights are gone. The old run is in superseded/.")
            run.supersede()
    supersede_replaced_rows(plan.experiment_dir, plan.specs)
    _handle_changed_code([(run, spec) for run, spec in runs if _is_outdated(run, plan.code(spec))], redo)
    _mention_other_harness([run for run, _ in runs], plan.measurements)
    for run, spec in runs:
        # The method's defaults may have been edited.
        is_new = not run.spec_file.exists() or (_is_unstarted(run) and run.spec != spec)
        if plan.model_source and not spec.external and (is_new or damaged_model_files(run)):
            plan.model_source.code.save(run.model_file)
        if is_new:
            spec.write(run.spec_file)
        else:
            _rename(run, spec.row)
        _copy_method_code(plan, spec)
        run.request(plan.scoring_of(spec)[1])
        # A job that has several runs does not come back to one that failed.
        if run.failure_file.exists() or not has_live_job(run):
            run.submitted_file.unlink(missing_ok=True)
        run.failure_file.unlink(missing_ok=True)
    return list(filter(None, (_task(plan, spec, damaged=[], redo=False) for spec in plan.specs)))


def supersede_replaced_rows(experiment_dir: Path, specs: Sequence[Spec]) -> None:
    """Move each external row to superseded/ whose name one of `specs` gives to another model."""
    names = {spec.row.name for spec in specs if spec.external}
    ids = {spec.id for spec in specs}
    replaced = []
    for run in find_runs(experiment_dir) if names else ():
        with suppress(Unreadable):  # no table shows it
            if run.spec.row.name in names and run.spec.id not in ids:
                replaced.append(run)
    for run in replaced:
        if is_busy(run):
            raise BadInput(
                f"{run.spec.row.title} has changed, and is queued or running as it was: wait for it, or stop it first"
            )
    for run in replaced:
        print_stderr(
            f"{run.spec.row.title} is not the model that its row was scored with. The old scores are in superseded/."
        )
        run.supersede()


def _rename(run: RunFolder, row: Row) -> None:
    """Update the name of a run's row, as after its settings have moved from `--grid` into the protocol."""
    keys = "name", "title", "own", "base", "changes", "resolved", "tuned"
    renamed = row if run.spec.external else run.spec.row.model_copy(update={key: getattr(row, key) for key in keys})
    if renamed != run.spec.row:
        run.spec.model_copy(update={"row": renamed}).write(run.spec_file)


def _copy_method_code(plan: Plan, spec: Spec) -> None:
    """Store today's code of a run's method, unless the run has been trained with other code."""
    run = plan.folder(spec)
    code = plan.code(spec)
    if not (spec.external or MethodCode.stored(run.method_file, code) or _is_outdated(run, code)):
        MethodCode.of(code, plan.method_source(spec)).write(run.method_file, durable=False)


def _supersede_scores_without_training(run: RunFolder) -> None:
    """Scores without their train.json belong to weights that the next training will replace."""
    has_scores = any(any(run.path.glob(f"{folder}/**/*.json")) for folder in ("scores", "shards", "stages"))
    if has_scores and not run.training_file.exists():
        print_stderr(f"warning: {run.path} has scores but no train.json: it is moved to superseded/, and trained again")
        run.supersede()


def is_busy(run: RunFolder) -> bool:
    return bool(held_locks(run.locks)) or has_live_job(run)


def _is_unstarted(run: RunFolder) -> bool:
    return not (run.training_file.exists() or run.resume_file.exists() or is_busy(run))


def _is_outdated(run: RunFolder, todays_code: str) -> bool:
    return code_of(run) not in (None, todays_code)


def code_of(run: RunFolder) -> str | None:
    """Return the hash of the method's code that the run was trained, begun or queued with, if any."""
    if training := run.training():
        return training.code
    if run.resume_file.exists():
        progress = run.progress()
        return progress.code if progress and progress.code else saved_code(run)
    return run.submitted().code if has_live_job(run) else None


def _handle_changed_code(outdated: list[tuple[RunFolder, Spec]], redo: bool) -> None:
    kept = []
    for run, spec in outdated:
        busy = is_busy(run)
        if busy and redo:
            raise BadInput(f"{spec.label} is queued or running with the old code: stop it before --redo")
        if busy or (run.training_file.exists() and not redo):
            kept.append(spec.row.key)
        else:
            print_stderr(
                f"{spec.label} starts afresh, since its method's code has changed. The old run is in superseded/."
            )
            run.supersede()
    if kept:
        print_stderr(
            f"warning: the code of {', '.join(dict.fromkeys(kept))} has changed since {pluralize(len(kept), 'run')} "
            "began. The table shows the old results: add --redo to train again. If the edit changes no result, "
            "--same-results checks that and keeps them."
        )


def _mention_other_harness(runs: list[RunFolder], measurements: list[Measurement]) -> None:
    """Warn of runs that other code of the harness worked on. None is redone, since most upgrades change no result."""
    older = {
        "training": [run for run in runs if _trained_with(run) - {HARNESS["train"]}],
        "scoring": [run for run in runs if _scored_with(run, measurements) - {HARNESS["score"]}],
    }
    for work, affected in older.items():
        if affected:
            print_stderr(
                f"warning: the harness's code for {work} has changed since the {work} of "
                f"{pluralize(len(affected), 'run')} began. If that changes results, start anew in another --results."
            )


def _trained_with(run: RunFolder) -> set[str]:
    if training := run.training():
        return training.harnesses
    if run.resume_file.exists() and (progress := run.progress()):
        return {progress.harness}
    return set()


def _scored_with(run: RunFolder, measurements: list[Measurement]) -> set[str]:
    scores = filter(None, map(run.score, measurements))
    return {harness for score in scores for harness in score.harnesses}
