"""All knowledge of earlier releases: their record formats, their names and the hashes of their code.

An old record is turned into today's as it is read, and no stored file is rewritten for that. Format 1 is that of the
release 1a09571, and format 2 that of fbd673c. tests/released/ has a results folder of each.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bench.core.config import variant_title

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
}
# The same for methods that were rewritten in several files: the method's hash today, and its hash in the releases.
RELEASED_HASHES = {
    "a58b5b93b8": "2b94d1e407",  # fgsm-ckpt@variant=table1
    "2434bfa7fe": "91dbbcee77",  # fgsm-ga@variant=table1
    "8ae02c8baf": "b92defb499",  # fgsm-pgi@variant=table1
    "e301a01394": "282496a570",  # fgsm-rs
    "7993a6143f": "282496a570",  # fgsm-rs@variant=table1
    "edcb6b2e38": "6e1f82e758",  # fgsm-uap@variant=table1
    "3d57183861": "b0c6104c90",  # free-at@variant=table1
    "909090c3c1": "1be9f969c8",  # gat@variant=table1
    "c1dcf07d8c": "ed142f0be4",  # liet
    "863e6ef03f": "99cfc66b9f",  # n-aaer
    "64889fbfd8": "1c6fc82b31",  # nuat@variant=table1
    "5a5c7ae22f": "637c9cbe90",  # pgd-at
    "5744fc558f": "6dc5d8d9b4",  # pgd-at-awp
    "fe55c5d0ba": "637c9cbe90",  # pgd-at@variant=table1
    "3eb09951df": "c4ee3ee71e",  # rs-aaer
    "fa13466849": "c361f1a124",  # tdat
    "00227aec17": "35c9dc3d3c",  # trades
    "c6c27eb090": "4e4e6ef092",  # trades-awp
    "fe03c1d593": "35c9dc3d3c",  # trades@variant=table1
}

# Up to format 2, these names meant the versions behind Table 1 of the QUB paper.
TABLE1_VARIANTS = {
    "fgsm-ckpt", "fgsm-ga", "fgsm-pgi", "fgsm-rs", "fgsm-uap", "free-at", "gat", "nuat", "pgd-at", "trades",
}  # fmt: skip
# Up to format 2, these names meant the QUB paper's protocols, which now have the names on the right.
RENAMED_PROTOCOLS = {name: f"qub-{name}" for name in ("cifar10", "cifar100", "tiny-imagenet", "cifar10-wrn")}
# What packaged protocols set up to format 2, where that has changed since.
FORMER_SETTINGS: dict[str, dict[str, Any]] = {
    "cifar10": {"select.split": "test", "select.rule": "paper"},
    "fastat": {"train.precision": "fp32"},
    "imagenet100": {
        "data.classes": None,
        "model.mean": [0.485, 0.456, 0.406],
        "model.std": [0.229, 0.224, 0.225],
        "threat.eps": "4/255",
        "train.epochs": 50,
        "train.batch_size": 128,
        "train.milestones": [0.7, 0.85],
    },
}
# What `cifar10` set for single rows, and so passed on to every protocol that extended it.
FORMER_ROW_SETTINGS = {("free-at", "train.lr"): 0.04, ("fgsm-pgi", "weight"): 12.5, ("fgsm-uap", "weight"): 15}

Json = dict[str, Any]


def changes_from(baseline: Mapping[str, Any], values: Mapping[str, Any]) -> Json:
    """Return the values that differ from the baseline, or that it lacks."""
    return {key: value for key, value in values.items() if key not in baseline or value != baseline[key]}


def method_baseline(method: str, built_in: bool) -> Json | None:
    """Return the baseline of a packaged method's settings, or None for a user's method."""
    is_users = method in LATER_BUILT_INS and not built_in
    return None if is_users else METHOD_BASELINES.get(method)


def released_variant(method: str, settings: Mapping[str, Any], norm: str) -> str | None:
    """Return the variant that a method's bare name meant up to format 2, or None if it meant the authors' version."""
    was_official = norm == "l2" or (method == "fgsm-rs" and settings.get("attack_mode") == "train")
    return "table1" if method in TABLE1_VARIANTS and not was_official else None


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
    if "variant" not in row:
        row["variant"] = released_variant(row["method"], row["settings"], shared["threat"]["norm"])
        if row["variant"]:
            is_paper = spec["protocol"] in RENAMED_PROTOCOLS and shared["select"]["rule"] == "paper"
            _name_as_variant(row, in_title_only=is_paper)  # the paper's protocols choose the variant for their rows
            spec["published_in"] = None  # FastAT Benchmark's figures now stand beside the authors' versions
    if spec.pop("as_published", False):
        spec["published_in"] = "qub-cifar10"
    spec.setdefault("first_format", spec["format"])
    spec.setdefault("model_files", spec["model_code"])  # format 1 hashed and copied the main file alone


def _name_as_variant(row: Json, *, in_title_only: bool) -> None:
    label = variant_title(row["variant"])
    row["title"] = row["title"].replace(" (", f" ({label}, ", 1) if row["own"] else f"{row['title']} ({label})"
    if not in_title_only:
        row["own"] = {"variant": row["variant"]} | row["own"]
        row["name"] = _with_variant(row["name"])
        row["base"] = row["base"] and _with_variant(row["base"])


def _with_variant(name: str) -> str:
    head, separator, settings = name.partition("@")
    return f"{head}@variant=table1{separator}{settings}"


def _upgrade_timing(timing: Json) -> None:
    if "identities" not in timing:  # so its rows are matched by name
        for by_row in (timing["train_seconds"], timing["code"]):
            by_row |= {_with_variant(name): value for name, value in by_row.items()}


def _upgrade_training(training: Json) -> None:
    for part in training["slices"]:
        part.setdefault("harness", training["versions"].get("harness", UNRECORDED))


def _upgrade_outcome(outcome: Json) -> None:
    outcome.setdefault("harnesses", [outcome.get("versions", {}).get("harness", UNRECORDED)])
    if audit := outcome.get("audit"):
        audit.setdefault("first_attack", "apgd")


_UPGRADES: dict[str, Callable[[Json], None]] = {
    "Spec": _upgrade_spec,
    "Timing": _upgrade_timing,
    "Training": _upgrade_training,
    "Outcome": _upgrade_outcome,
    "Score": _upgrade_outcome,
}


def upgrade_resume_state(state: Json) -> None:
    """Bring the contents of a resume.pt to today's format, in place."""
    state["trainer"].setdefault("exact_passes", 0)
    state["trainer"].setdefault("method_flops", 0)
    for part in state["ledger"]["slices"]:
        part["harness"] = part.get("harness") or UNRECORDED


def former_names(protocol: str) -> list[str]:
    """Return what earlier releases called the packaged protocol that now has this name, if that was something else."""
    return [old for old, new in RENAMED_PROTOCOLS.items() if new == protocol]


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
