"""If torch renames a private or experimental name, only the feature that uses it is lost."""

import subprocess
import sys

from tests.support import environment, finished, tiny_plan

# Torch's own imports still work, as they would after a rename.
WITHOUT_PRIVATE_NAMES = """
import builtins

usual_import = builtins.__import__

def hiding_import(name, globals=None, locals=None, fromlist=(), level=0):
    is_ours = (globals or {}).get("__name__", "").startswith(("bench.", "methods."))
    package, *parts = *name.split("."), *(fromlist or ())
    if is_ours and package == "torch" and any(part.startswith("_") or part == "experimental" for part in parts):
        raise ImportError(f"{name} is hidden")
    return usual_import(name, globals, locals, fromlist, level)

builtins.__import__ = hiding_import

from tests.support import finished, tiny_plan, work_here

plan = tiny_plan("results", "fgsm-ga")
(run,) = finished(plan)
print(*(run.score(measurement).robust for measurement in plan.measurements))
print(*work_here(tiny_plan("compiled", "no-at", "train.compile=true")))
"""


def test_training_and_pgd_work_without_them_and_each_speed_up_says_why_it_is_off(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_PRIVATE_NAMES], env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    scores, compiling = result.stdout.splitlines()

    plan = tiny_plan(tmp_path / "usual", "fgsm-ga")
    (run,) = finished(plan)
    assert scores.split() == [run.score(measurement).robust for measurement in plan.measurements]
    assert "set train.compile=false" in compiling
    folding = next(line for line in result.stderr.splitlines() if "is hidden" in line)
    assert "without folding BatchNorm" in folding
