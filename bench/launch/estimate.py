"""Estimating a launch's hours and disk space from counted passes, at speeds that are measured or else assumed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.core.hashing import short_hash
from bench.data.dataset import training_size
from bench.evaluation import validation
from bench.launch.counting import count_batch, count_rows, size_in_bytes, state_bytes
from bench.launch.tasks import Task
from bench.models.execution import forward_flops
from bench.planning.planner import Plan
from bench.records.columns import rough_cost
from bench.records.specs import Spec
from bench.records.storage import Record, Unreadable

STEP_KEYS = {"batch_size", "optimizer", "weight_averaging", "precision", "compile", "threads"}
# Assumed, not measured: what a data-centre GPU sustains on small convolutions, in FLOP/s.
BF16_RATE = 60e12
TF32_RATE = 40e12
FP32_RATE = 15e12
TRAINING_RATES = {"auto": BF16_RATE, "bf16": BF16_RATE, "tf32": TF32_RATE, "fp32": FP32_RATE}
SEARCH_RATES = {"fast": BF16_RATE, "tf32": TF32_RATE, "fp32": FP32_RATE}
ROBUST_SHARE = 0.5
GPU_HOURS = "GPU-hours"


@dataclass(frozen=True)
class Counts:
    """What one run's training takes. Passes are forward-equivalents, summed over images."""

    batches: int
    passes: float
    exact_passes: float  # those of them that run in fp32 whatever the precision
    validation_passes: float


def _rough_update_passes(spec: Spec) -> int:
    """Return the usual cost of an update for one image: 3 passes to train on it, and 2 for each attack step."""
    return 3 + 2 * spec.row.steps


def rough_training_passes(task: Task, spec: Spec) -> float:
    """Return the passes of a task's training by the rule of thumb, which runs none of the method's code."""
    if "train" not in task.stages:
        return 0
    epochs = task.stop_after or spec.recipe.train.epochs
    return epochs * training_size(spec.data, spec.recipe) * _rough_update_passes(spec)


def scoring_passes(task: Task) -> float:
    """Return the passes of a task's scoring, if half the images stay robust under each attack."""
    return 0 if task.stop_after else sum(rough_cost(m.name) * m.size * ROBUST_SHARE for m in task.measurements)


def count_run(plan: Plan, spec: Spec) -> Counts:
    """Return the counts for the whole of a run's training."""
    recipe = spec.recipe
    samples = training_size(spec.data, recipe)
    method = plan.method(spec)
    epochs = plan.passes(spec)
    rule_of_thumb = (method.replays * _rough_update_passes(spec), 0, 0)
    passes, exact_passes, _ = count_batch(plan, spec) or rule_of_thumb
    every = recipe.select.passes_between(method.replays, method.ends_with_partial_pass)
    validations = 1 + math.ceil((epochs - 1) / every)
    if recipe.select.network_competes and recipe.train.weight_averaging:
        validations *= 2
    validated_images = (recipe.select.size or spec.data.test_images) * validations
    return Counts(
        batches=round(epochs * math.ceil(samples / recipe.train.batch_size)),
        passes=epochs * samples * passes,
        exact_passes=epochs * samples * exact_passes,
        validation_passes=validation.PASSES * validated_images,
    )


class Speeds(Record):
    device: str
    seconds: dict[str, float]  # by `step_key` and `pass_key`


def step_key(plan: Plan, spec: Spec) -> str:
    """Return the key of the time that a row takes to train on one batch."""
    row = spec.row
    train = spec.recipe.train.model_dump(include=STEP_KEYS)
    execution = plan.protocol.settings.execution.model_dump(exclude={"search_layout"})
    # A weight or a step size changes no work, so one time serves all trials of a tuning.
    settings = {key: value for key, value in row.settings.items() if not isinstance(value, float)}
    return short_hash([_network_identity(plan), row.method, row.objective, settings, plan.code(spec), train, execution])


def pass_key(plan: Plan) -> str:
    """Return the key of the time that an attack takes for one pass of one image."""
    settings = plan.protocol.settings
    return short_hash([_network_identity(plan), settings.eval.search, settings.execution.search_layout])


def doctor_folder(plan: Plan) -> Path:
    """Return the folder of the doctor's files, which all experiments in a results folder share."""
    return plan.experiment_dir.parent / "doctor"


def stored_speeds(plan: Plan, kind: str) -> Speeds | None:
    """Return what was last measured on a device of this kind, "cpu" or "cuda"."""
    with suppress(Unreadable):  # the next measurement replaces it
        return Speeds.read(_speeds_file(plan, kind))
    return None


def store_speeds(plan: Plan, kind: str, speeds: Speeds) -> None:
    """Add to the earlier speeds of the same device, or replace those of another."""
    earlier = stored_speeds(plan, kind)
    kept = earlier.seconds if earlier and earlier.device == speeds.device else {}
    Speeds(device=speeds.device, seconds=kept | speeds.seconds).write(_speeds_file(plan, kind))


def _speeds_file(plan: Plan, kind: str) -> Path:
    return doctor_folder(plan) / f"speeds-{kind}.json"


def _network_identity(plan: Plan) -> object:
    spec = plan.specs[0]
    return [spec.shared.model.name, spec.model_code, spec.data.shape, spec.data.classes]


@dataclass(frozen=True)
class Estimate:
    training_hours: float
    scoring_hours: float
    disk_bytes: int
    unit: str
    basis: str

    @property
    def text(self) -> str:
        training, scoring = map(_format_hours, (self.training_hours, self.scoring_hours))
        return (
            f"Estimate: {training} {self.unit} of training, {scoring} of scoring, and "
            f"at most {self.disk_bytes / 1e9:.2f} GB of disk. Basis: {self.basis}, half the images robust under each "
            "attack, and no start-up time."
        )


def _format_hours(hours: float) -> str:
    return "under 0.1" if 0 < hours < 0.1 else f"{hours:,.1f}"


def estimate_text(plan: Plan, tasks: Sequence[Task], at_once: int, kind: str) -> str:
    """Return a line on what the plan's `tasks` will take on a device of this kind, "cpu" or "cuda"."""
    speeds = stored_speeds(plan, kind)
    # The assumed speeds are a GPU's.
    if kind == "cpu" and not all(_are_timed(plan, _untrained(plan, tasks), speeds)):
        disk = disk_bytes(plan, tasks, at_once)
        return f"Estimate: at most {disk / 1e9:.2f} GB of disk. For the hours on a CPU, run bench.doctor first."
    return estimate(plan, tasks, at_once, speeds).text


def estimate(plan: Plan, tasks: Sequence[Task], at_once: int, speeds: Speeds | None = None) -> Estimate:
    """Return the hours and disk space of the plan's `tasks`, if `at_once` of them train at one time."""
    flops = forward_flops(plan.network(), plan.specs[0].data.shape)
    untrained = _untrained(plan, tasks)
    rows = {spec.row.name: spec for spec in untrained}
    counts = count_rows(count_run, plan, untrained)

    measured = speeds.seconds if speeds else {}
    pass_seconds = measured.get(pass_key(plan), flops / SEARCH_RATES[plan.protocol.settings.eval.search])
    seconds = {}
    for name, run in counts.items():
        step = measured.get(step_key(plan, rows[name]))
        loop = step * run.batches if step else _assumed_seconds(rows[name], run, flops)
        pause = plan.pause_epoch(rows[name])
        share = pause / rows[name].recipe.train.epochs if pause else 1
        seconds[name] = share * (loop + run.validation_passes * pass_seconds)

    timed = _are_timed(plan, untrained, speeds)
    on_cpu = speeds is not None and speeds.device.startswith("CPU")
    return Estimate(
        training_hours=sum(seconds[spec.row.name] for spec in untrained) / 3600,
        scoring_hours=sum(map(scoring_passes, tasks)) * pass_seconds / 3600,
        disk_bytes=disk_bytes(plan, tasks, at_once),
        unit="hours" if on_cpu and any(timed) else GPU_HOURS,
        basis=_basis(speeds, timed, flops),
    )


def disk_bytes(plan: Plan, tasks: Sequence[Task], at_once: int) -> int:
    """Return the most disk space that the plan's `tasks` take, if `at_once` of them train at one time."""
    untrained = _untrained(plan, tasks)
    weights = size_in_bytes(plan.network().state_dict())
    states = count_rows(state_bytes, plan, untrained)
    # A resume state holds the weights, their momentum and the best weights, and exists twice while it is replaced.
    resuming = sorted((2 * (3 * weights + states[spec.row.name]) for spec in untrained), reverse=True)
    return 2 * weights * len(untrained) + sum(resuming[:at_once])


def _untrained(plan: Plan, tasks: Sequence[Task]) -> list[Spec]:
    specs = {plan.folder(spec).path: spec for spec in plan.specs}
    return [specs[task.run] for task in tasks if "train" in task.stages]


def _are_timed(plan: Plan, specs: Sequence[Spec], speeds: Speeds | None) -> list[bool]:
    """Return whether each row of `specs` has a measured speed, and last whether attacks have."""
    rows = {spec.row.name: spec for spec in specs}
    keys = [*(step_key(plan, spec) for spec in rows.values()), pass_key(plan)]
    return [speeds is not None and key in speeds.seconds for key in keys]


def _assumed_seconds(spec: Spec, run: Counts, flops: int) -> float:
    rate = TRAINING_RATES[spec.recipe.train.precision]
    return flops * ((run.passes - run.exact_passes) / rate + run.exact_passes / FP32_RATE)


def _basis(speeds: Speeds | None, timed: list[bool], flops: int) -> str:
    assumed = (
        f"counted passes of {flops / 1e9:.3g} GFLOP an image at an assumed {BF16_RATE / 1e12:.0f} TFLOP/s in bf16, "
        f"{TF32_RATE / 1e12:.0f} in TF32 and {FP32_RATE / 1e12:.0f} in fp32 (bench.doctor measures them)"
    )
    if not (speeds and any(timed)):
        return assumed
    measured = f"speeds that bench.doctor measured on {speeds.device}"
    if all(timed):
        return measured
    return f"{sum(timed)} {measured}, for the other {timed.count(False)} {assumed}"
