"""All knowledge of earlier releases: their record formats, their names and the hashes of their code.

An old record is turned into today's as it is read, and no stored file is rewritten for that. Format 1 is that of the
release 1a09571, and format 2 that of fbd673c. tests/released/ has a results folder of each.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FORMAT = 3
RELEASED = Path(__file__).parent / "released"
UNRECORDED = "unrecorded"  # in place of a version of the harness that a record does not name

# The values that IDs leave out, and that an old record means by a key that it lacks. They were format 2's defaults,
# and never change. A new key gets the value that keeps the old behaviour, whatever its default is.
_BASELINE = json.loads((RELEASED / "baseline.json").read_bytes())
RECIPE_BASELINE: dict[str, dict[str, Any]] = _BASELINE["recipe"]
METHOD_BASELINES: dict[str, dict[str, Any]] = _BASELINE["methods"]

# Packaged methods that format 1 did not have. A user's plug-in may have the same name, and stored runs under it.
LATER_BUILT_INS = {
    "atas", "fgsm", "fgsm-law", "fgsm-pco", "fgsm-rs-cs", "liet", "mart", "multigrad", "n-aaer", "pgd-at-awp",
    "rs-aaer", "sora", "tdat", "trades-awp", "zerograd",
}  # fmt: skip

# Packaged methods that were edited with no change of results: the file's hash today, and the released text that is
# hashed in its place. A hash alone would not do, since users' subclasses are hashed together with the text.
SAME_RESULTS_AS = {
    "f5e65993b8": RELEASED / "elle_a-1a09571.txt",
    "126c005549": RELEASED / "n_fgsm-1a09571.txt",
    "6d0f075af9": RELEASED / "pgd_at-1a09571.txt",
    "fe33c2d214": RELEASED / "trades-1a09571.txt",
}

Json = dict[str, Any]


def changes_from(baseline: Mapping[str, Any], values: Mapping[str, Any]) -> Json:
    """Return the values that differ from the baseline, or that it lacks."""
    return {key: value for key, value in values.items() if key not in baseline or value != baseline[key]}


def method_baseline(method: str, built_in: bool) -> Json | None:
    """Return the baseline of a packaged method's settings, or None for a user's method."""
    is_users = method in LATER_BUILT_INS and not built_in
    return None if is_users else METHOD_BASELINES.get(method)


def upgrade_record(kind: str, record: Json) -> None:
    """Bring a record's JSON to today's format, in place. `kind` is the name of its class."""
    if upgrade := _UPGRADES.get(kind):
        upgrade(record)


def _upgrade_spec(spec: Json) -> None:
    shared = spec["shared"]
    for section, baseline in RECIPE_BASELINE.items():
        shared[section] = baseline | shared[section]
    row = spec["row"]
    row["settings"] = (method_baseline(row["method"], row.get("built_in", False)) or {}) | row["settings"]
    if spec.pop("as_published", False):
        spec["published_in"] = "cifar10"
    spec.setdefault("model_files", spec["model_code"])  # format 1 hashed and copied the main file alone


def _upgrade_training(training: Json) -> None:
    for part in training["slices"]:
        part.setdefault("harness", training["versions"].get("harness", UNRECORDED))


def _upgrade_outcome(outcome: Json) -> None:
    outcome.setdefault("harnesses", [outcome.get("versions", {}).get("harness", UNRECORDED)])


_UPGRADES: dict[str, Callable[[Json], None]] = {
    "Spec": _upgrade_spec,
    "Training": _upgrade_training,
    "Outcome": _upgrade_outcome,
    "Score": _upgrade_outcome,
}


def upgrade_resume_state(state: Json) -> None:
    """Bring the contents of a resume.pt to today's format, in place."""
    state["trainer"].setdefault("exact_passes", 0)
    for part in state["ledger"]["slices"]:
        part["harness"] = part.get("harness") or UNRECORDED


def is_users_svhn(name: str, folders: list[Path]) -> bool:
    """Return whether `data.name=svhn` means the user's own class folders, as it did before SVHN was packaged."""
    return name == "svhn" and any(next(folder.glob("train/*/*"), None) for folder in folders)


def old_external_identity(model: Any) -> str:
    """Return the identity that `--add-to` gave a torch module in formats 1 and 2: a hash of its tensors alone.

    Networks that differ only in their code share it, so it does not show which of them a row was scored with.
    """
    content = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        content.update(tensor.detach().cpu().double().numpy().tobytes())
    return content.hexdigest()[:16]
