"""What `--same-results` does before a launch: it finds the runs of edited methods, and keeps those that it can."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from bench.core import slurm_queue
from bench.core.cli import print_stderr
from bench.core.errors import BadInput
from bench.core.files import atomic_write
from bench.core.formatting import pluralize
from bench.launch.prepare import code_of, is_busy
from bench.planning.planner import Plan
from bench.records.locks import Lock
from bench.records.method_code import MethodCode
from bench.records.run_folder import RunFolder, find_runs
from bench.records.specs import SameResults, Spec
from bench.records.storage import Unreadable
from bench.tools.same_results.comparison import Agreement, Comparison, with_settings
from bench.training.train_state import saved_state

BUSY = "it is queued or running with the old code, so wait for it or stop it"
NO_COPY = "it has no copy of its code. To store one, put the old code back and launch once, and then edit again"
OTHER_ID = (
    "the edit gives it other settings, and so makes it another run. A new setting needs the old value as its class's "
    "default, and a packaged method's needs that in bench/core/released/baseline.json too"
)


class EditedRun(NamedTuple):
    folder: RunFolder
    planned: Spec
    code: str  # the hash that it was trained with


def keep_unchanged_runs(plans: Sequence[Plan], *, redo: bool, dry_run: bool = False) -> None:
    """Hand each run of an edited method over to the new code, if their miniatures agree.

    If any other run is left, this raises BadInput, unless `redo` is there to train it again.
    """
    kept: dict[tuple[str, int], int] = defaultdict(int)
    refused: dict[str, list[str]] = defaultdict(list)
    for plan in plans:
        for run, verdict in _verdicts(plan):
            if isinstance(verdict, SameResults) and (dry_run or _hand_over(plan, run, verdict)):
                kept[run.planned.row.name, verdict.epochs] += 1
            else:
                refused[verdict if isinstance(verdict, str) else BUSY].append(run.planned.label)
    for (row, epochs), runs in kept.items():
        print_stderr(
            f"{row}: the old and the new code agree bit for bit through {pluralize(epochs, 'epoch')} of a miniature, "
            f"so {pluralize(runs, 'run')} {'would be' if dry_run else 'will be'} kept."
        )
    if not (kept or refused):
        print_stderr("No run of this grid was trained with other code, so --same-results has nothing to compare.")
    if not refused:
        return
    causes = "".join(f"\n  {', '.join(labels)}: {cause}." for cause, labels in refused.items())
    if not redo:
        raise BadInput(f"these runs cannot be kept:{causes}\nNothing was started. Add --redo to train them again.")
    print_stderr(f"These runs are trained again:{causes}")


def _verdicts(plan: Plan) -> Iterator[tuple[EditedRun, SameResults | str]]:
    """Yield each run that has other code than today's, with the record to keep it by, or with why there is none."""
    versions: dict[tuple[str, str], list[EditedRun]] = defaultdict(list)
    copies: dict[tuple[str, str], MethodCode] = {}
    for run in _edited_runs(plan):
        key = run.planned.row.key, run.code
        if run.folder.spec.id != run.planned.id:
            yield run, OTHER_ID
        elif is_busy(run.folder):
            yield run, BUSY
        elif copy := MethodCode.stored(run.folder.method_file, run.code):
            copies[key] = copy
            versions[key].append(run)
        else:
            yield run, NO_COPY
    comparison = Comparison(plan)
    for key, runs in versions.items():
        rows = {run.planned.row.name: (run.folder.spec, run.planned) for run in runs}  # one seed stands for all
        verdicts = dict(zip(rows, comparison.compare(copies[key], list(rows.values())), strict=True))
        for run in runs:
            yield run, _for_run(verdicts[run.planned.row.name], run.folder)


def _edited_runs(plan: Plan) -> Iterator[EditedRun]:
    """Yield the runs with other code that the plan has, or that it would start afresh under their names."""
    by_id = {spec.id: spec for spec in plan.specs}
    new = {spec.label: spec for spec in plan.specs if not plan.folder(spec).spec_file.exists()}
    for folder in find_runs(plan.experiment_dir):
        with suppress(Unreadable):  # the launch deals with damage
            planned = by_id.get(folder.spec.id) or new.get(folder.spec.label)
            if planned and (code := code_of(folder)) and code != plan.code(planned):
                yield EditedRun(folder, planned, code)


def _for_run(verdict: Agreement | str, run: RunFolder) -> SameResults | str:
    if isinstance(verdict, str):
        return verdict
    if verdict.other_state and not run.training_file.exists():
        names = ", ".join(f"self.{name}" for name in verdict.other_state)
        return f"it is half trained, and the new code could not go on from its state, which differs in {names}"
    return verdict.record


def _hand_over(plan: Plan, run: EditedRun, record: SameResults) -> bool:
    """Record the comparison, and give the run the new code's hash. Return False if it has been taken up meanwhile.

    Up to the change of the hash it is still the old code's run, so a kill at any point leaves it sound.
    """
    folder = RunFolder(run.folder.path)  # without the cached spec
    with Lock.wait_for(plan.experiment_dir / "claims", "launch"):
        slurm_queue.clear_cache()
        if is_busy(folder) or code_of(folder) != run.code:
            return False
        earlier = [each for each in folder.spec.same_results if each != record]
        spec = folder.spec.model_copy(update={"same_results": [*earlier, record]})
        spec.write(folder.spec_file)
        _set_code(folder, record.new_code)
        with_settings(spec, run.planned).write(folder.spec_file)
        MethodCode.of(record.new_code, plan.method_source(run.planned)).write(folder.method_file)
    return True


def _set_code(run: RunFolder, code: str) -> None:
    if training := run.training():
        training.model_copy(update={"code": code}).write(run.training_file)
        return
    if saved := saved_state(run):
        saved["ledger"]["code"] = code
        with atomic_write(run.resume_file) as file:
            torch.save(saved, file)
    if progress := run.progress():
        progress.model_copy(update={"code": code}).write(run.progress_file)
