"""What a launch will take: by measured speeds where there are some, and otherwise by assumed ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.launch.counts import Counts, count_run, size_in_bytes
from bench.launch.speeds import Speeds, pass_key, step_key
from bench.launch.tasks import Task
from bench.models.execution import forward_flops
from bench.planning.planner import Plan
from bench.records.columns import rough_cost
from bench.records.specs import Spec

# Assumed, not measured: what a data-centre GPU sustains on small convolutions, in FLOP/s.
BF16_RATE = 60e12
TF32_RATE = 40e12
FP32_RATE = 15e12
TRAINING_RATES = {"auto": BF16_RATE, "bf16": BF16_RATE, "tf32": TF32_RATE, "fp32": FP32_RATE}
SEARCH_RATES = {"fast": BF16_RATE, "tf32": TF32_RATE, "fp32": FP32_RATE}
SURVIVING_SHARE = 0.5


@dataclass(frozen=True)
class Estimate:
    training_hours: float
    scoring_hours: float
    disk_bytes: int
    unit: str
    basis: str

    @property
    def text(self) -> str:
        return (
            f"Estimate: {self.training_hours:,.1f} {self.unit} of training, {self.scoring_hours:,.1f} of scoring, and "
            f"at most {self.disk_bytes / 1e9:.2f} GB of disk. Basis: {self.basis}, half the images surviving each "
            "attack, and no start-up time."
        )


def estimate(plan: Plan, tasks: Sequence[Task], at_once: int, speeds: Speeds | None = None) -> Estimate:
    """Return what `tasks` of the plan will take, if `at_once` of them train at one time."""
    network = plan.network()
    flops = forward_flops(network, plan.specs[0].data.shape)
    specs = {plan.folder(spec).path: spec for spec in plan.specs}
    untrained = [specs[task.run] for task in tasks if "train" in task.stages]
    rows = {spec.row.name: spec for spec in untrained}
    counts = {name: count_run(plan, spec) for name, spec in rows.items()}

    measured = speeds.seconds if speeds else {}
    keys = {name: step_key(plan, spec) for name, spec in rows.items()}
    pass_seconds = measured.get(pass_key(plan), flops / SEARCH_RATES[plan.protocol.settings.eval.search])
    seconds = {}
    for name, run in counts.items():
        step = measured.get(keys[name])
        loop = step * run.batches if step else _assumed_seconds(rows[name], run, flops)
        pause = plan.pause_epoch(rows[name])
        share = pause / rows[name].recipe.train.epochs if pause else 1
        seconds[name] = share * (loop + run.probe_passes * pass_seconds)
    measurements = [measurement for task in tasks if not task.stop_after for measurement in task.measurements]
    attack_passes = sum(rough_cost(m.name) * m.size * SURVIVING_SHARE for m in measurements)

    # A resume state holds the weights, their momentum and the best weights, and exists twice while it is replaced.
    weights = size_in_bytes(network.state_dict())
    resuming = sorted((2 * (3 * weights + counts[spec.row.name].state_bytes) for spec in untrained), reverse=True)
    timed = [key in measured for key in (*keys.values(), pass_key(plan))]
    on_cpu = speeds is not None and speeds.device.startswith("CPU")
    return Estimate(
        training_hours=sum(seconds[spec.row.name] for spec in untrained) / 3600,
        scoring_hours=attack_passes * pass_seconds / 3600,
        disk_bytes=2 * weights * len(untrained) + sum(resuming[:at_once]),
        unit="hours" if on_cpu and any(timed) else "GPU-hours",
        basis=_basis(speeds, timed, flops),
    )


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
