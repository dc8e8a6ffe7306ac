"""The robustbench package, which cannot be imported as published: it asks for `autoattack`, which is not on PyPI."""

import importlib
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from torch import nn

from bench.core.config import LIBRARY_NORMS, Norm
from bench.core.errors import BadInput, error_summary, unknown_name_error
from bench.core.failures import raise_if_device_failure

DATASETS = ("cifar10", "cifar100")


def import_robustbench() -> ModuleType:
    """Import and return robustbench, with pyautoattack in place of `autoattack`."""
    for name in ("", ".state"):
        sys.modules.setdefault(f"autoattack{name}", importlib.import_module(f"pyautoattack{name}"))
    try:
        with warnings.catch_warnings(action="ignore"):  # about pkg_resources, which the extra pins setuptools for
            return importlib.import_module("robustbench")
    except ImportError as error:
        raise BadInput(f"RobustBench is not installed ({error_summary(error)}): pip install '.[robustbench]'") from None


def load_zoo_model(name: str, dataset: str, norm: Norm, cache: Path) -> nn.Module:
    """Return a model of RobustBench's zoo for a norm. Its weights are downloaded into `cache` if need be."""
    if dataset not in DATASETS:
        raise BadInput(f"RobustBench models are scored on {' or '.join(DATASETS)}, not on {dataset}: change --dataset")
    robustbench = import_robustbench()
    enums = robustbench.model_zoo.enums
    zoos = robustbench.model_zoo.model_dicts[enums.BenchmarkDataset(dataset)]
    names = {each: zoos.get(enums.ThreatModel(spelt), {}) for each, spelt in LIBRARY_NORMS.items()}
    if name not in names[norm]:
        if others := [each for each in names if name in names[each]]:
            raise BadInput(f"RobustBench has {name} for another norm: give --norm {others[0]}")
        raise unknown_name_error("RobustBench model", name, names[norm])
    try:
        with redirect_stdout(sys.stderr):
            return robustbench.load_model(name, model_dir=cache, dataset=dataset, threat_model=LIBRARY_NORMS[norm])
    except Exception as error:
        raise_if_device_failure(error)
        file = cache / dataset / LIBRARY_NORMS[norm] / f"{name}.pt"
        fix = "It may be Google Drive's quota page: delete it, and fetch it again" if file.exists() else "Put it there"
        raise BadInput(f"the weights {file} could not be loaded ({error_summary(error)}). {fix}.") from None
