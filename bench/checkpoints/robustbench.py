"""The robustbench package, which cannot be imported as published: it asks for `autoattack`, which is not on PyPI."""

import importlib
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from torch import nn

from bench.common.errors import BadInput, summary, unknown

PREFIX = "robustbench:"
DATASETS = ("cifar10", "cifar100")
THREAT = "Linf"


def import_robustbench() -> ModuleType:
    """Import and return robustbench, with pyautoattack standing in for `autoattack`."""
    for name in ("", ".state"):
        sys.modules.setdefault(f"autoattack{name}", importlib.import_module(f"pyautoattack{name}"))
    try:
        with warnings.catch_warnings(action="ignore"):  # about pkg_resources, which the extra pins setuptools for
            return importlib.import_module("robustbench")
    except ImportError as error:
        raise BadInput(f"RobustBench is not installed ({summary(error)}): pip install '.[robustbench]'") from None


def load_zoo_model(name: str, dataset: str, cache: Path) -> nn.Module:
    """Return a model of RobustBench's L-infinity zoo. Its weights are downloaded into `cache` if they are not there."""
    if dataset not in DATASETS:
        raise BadInput(f"RobustBench models are scored on {' or '.join(DATASETS)}, not on {dataset}: change --dataset")
    robustbench = import_robustbench()
    enums = robustbench.model_zoo.enums
    zoo = robustbench.model_zoo.model_dicts[enums.BenchmarkDataset(dataset)][enums.ThreatModel(THREAT)]
    if name not in zoo:
        raise unknown("RobustBench model", name, zoo)
    try:
        with redirect_stdout(sys.stderr):
            return robustbench.load_model(name, model_dir=cache, dataset=dataset, threat_model=THREAT)
    except Exception as error:
        file = cache / dataset / THREAT / f"{name}.pt"
        fix = "It may be Google Drive's quota page: delete it, and fetch it again" if file.exists() else "Put it there"
        raise BadInput(f"the weights {file} could not be loaded ({summary(error)}). {fix}.") from None
