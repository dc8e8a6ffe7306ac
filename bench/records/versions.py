"""The versions of the software behind a record. A checkout can differ from its version number, so code is hashed."""

import platform
from importlib.metadata import version
from pathlib import Path

import bench
from bench.core.hashing import code_digest
from bench.records.specs import Stage

# Validation picks the best checkpoint, so its attack belongs to training too.
_VALIDATION = ("bench/evaluation/validation.py", "bench/evaluation/attacks/pgd.py", "bench/evaluation/target.py")
_SYSTEM = ("bench/core/seeding.py", "bench/core/distributed.py")
_SHARED = ("bench/data/dataset.py", "bench/data/mapped.py", "bench/models/*.py", "bench/core/precision.py")
SOURCES: dict[Stage, tuple[str, ...]] = {
    "train": (*_SHARED, "methods/core/*.py", "bench/training/**/*.py", *_SYSTEM, *_VALIDATION),
    "score": (*_SHARED, "methods/core/threat.py", "bench/evaluation/*.py", "bench/evaluation/attacks/*.py"),
}


def harness_digest(stage: Stage, root: Path = Path(bench.__file__).parent.parent) -> str:
    """Return a hash of the code under `root` that does a stage's work."""
    files = []
    for pattern in SOURCES[stage]:
        found = sorted(file for file in root.glob(pattern) if not file.name.startswith("."))
        assert found, f"nothing matches {pattern}, so the digest would miss its edits"
        files += found
    return code_digest(*files)


# Taken on import, so that it describes the code that this process runs.
HARNESS = {stage: harness_digest(stage) for stage in SOURCES}


def versions(stage: Stage, *packages: str) -> dict[str, str]:
    """Return the versions of Python, of the harness's code for `stage`, and of `packages`."""
    own = {"python": platform.python_version(), "harness": HARNESS[stage]}
    return own | {name: version(name) for name in packages}
