"""The speeds that `bench.doctor` has measured. Each is kept under a hash of all that it depends on."""

from contextlib import suppress
from pathlib import Path

from bench.core.hashing import digest
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.records.storage import Record, Unreadable

STEP_KEYS = {"batch_size", "optimizer", "weight_averaging", "precision", "compile", "threads"}


class Speeds(Record):
    device: str
    seconds: dict[str, float]  # by `step_key` and `pass_key`


def step_key(plan: Plan, spec: Spec) -> str:
    """Return the key of the time that a row takes to train on one batch."""
    row = spec.row
    train = spec.recipe.train.model_dump(include=STEP_KEYS)
    ways = plan.protocol.settings.execution.model_dump(exclude={"search_layout"})
    return digest([_network(plan), row.method, row.objective, row.settings, plan.code(spec), train, ways])


def pass_key(plan: Plan) -> str:
    """Return the key of the time that an attack takes for one pass of one image."""
    settings = plan.protocol.settings
    return digest([_network(plan), settings.eval.search, settings.execution.search_layout])


def doctor_folder(plan: Plan) -> Path:
    """Return the folder of the doctor's files, which all tables of a results folder share."""
    return plan.table.parent / "doctor"


def stored_speeds(plan: Plan, kind: str) -> Speeds | None:
    """Return what was last measured on a device of this kind, "cpu" or "cuda"."""
    with suppress(Unreadable):  # the next measurement replaces it
        return Speeds.read(_file(plan, kind))
    return None


def store_speeds(plan: Plan, kind: str, speeds: Speeds) -> None:
    """Add to the earlier speeds of the same device, or replace those of another."""
    earlier = stored_speeds(plan, kind)
    kept = earlier.seconds if earlier and earlier.device == speeds.device else {}
    Speeds(device=speeds.device, seconds=kept | speeds.seconds).write(_file(plan, kind))


def _file(plan: Plan, kind: str) -> Path:
    return doctor_folder(plan) / f"speeds-{kind}.json"


def _network(plan: Plan) -> object:
    spec = plan.specs[0]
    return [spec.shared.model.name, spec.model_code, spec.data.shape, spec.data.classes]
