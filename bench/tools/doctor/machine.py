"""The checks that need no training: torch's build, the data and the disk."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import torch

from bench.core.device import OTHER_BUILD, build_name, card_problem, device_name, driver_problem, open_device
from bench.core.errors import BadInput
from bench.core.formatting import show_bytes
from bench.core.precision import emulation_warning
from bench.planning.planner import Plan
from bench.tools.doctor.report import Finding


def check_build(plan: Plan, device: torch.device) -> Finding:
    """Check that torch can compute on the device, and that it leaves no GPU idle."""
    subject = build_name()
    if problem := card_problem() or driver_problem():
        return Finding(check="build", subject=subject, outcome="failed", detail=problem, cure=OTHER_BUILD)
    try:
        open_device(device.type)
    except BadInput as error:
        return Finding(check="build", subject=subject, outcome="failed", detail=str(error))
    precisions = {spec.recipe.train.precision for spec in plan.rows}
    wants_bf16 = "bf16" in precisions or plan.protocol.settings.eval.search == "fast"
    if wants_bf16 and (warning := emulation_warning("this grid", device)):
        return Finding(check="build", subject=subject, outcome="warning", detail=warning.removeprefix("warning: "))
    return Finding(check="build", subject=subject, outcome="ok", detail=f"runs on {device_name(device)}")


def check_data(plan: Plan) -> Finding:
    """Check that the data is there. Planning has read all of it already."""
    name = plan.source.name
    if not plan.source.is_present:
        cure = "Point --data at the folder that has it, or download it with bench.run --fetch."
        return Finding(check="data", subject=name, outcome="failed", detail="it is not under --data", cure=cure)
    facts = plan.specs[0].data
    detail = f"{facts.train_images:,} training and {facts.test_images:,} test images, fingerprint {facts.fingerprint}"
    return Finding(check="data", subject=name, outcome="ok", detail=detail)


def check_writable(results: Path) -> Finding:
    """Check that files can be made under `results`."""
    found = partial(Finding, check="disk", subject="--results")
    try:
        results.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=results).close()
    except OSError as error:
        return found(outcome="failed", detail=f"it cannot be written ({error.strerror})", cure="Choose another.")
    return found(outcome="ok", detail="it can be written")


def check_space(results: Path, needed: int) -> Finding:
    """Check that there is room for `needed` bytes under `results`."""
    found = partial(Finding, check="disk", subject="--results")
    free = shutil.disk_usage(results).free
    detail = f"the grid needs up to {show_bytes(needed)}, and {show_bytes(free)} is free, quotas aside"
    if needed > free:
        return found(outcome="failed", detail=detail, cure="Free some space, choose another, or run fewer at once.")
    return found(outcome="ok", detail=detail)
