"""A run as RobustBench wants it: a model that takes images in [0, 1], its weights, and its leaderboard entry."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from bench.core.cli import print_stderr
from bench.core.config import PRETRAINED
from bench.core.errors import BadInput, error_summary
from bench.core.failures import raise_if_device_failure
from bench.core.files import atomic_write, write_text
from bench.core.formatting import format_eps
from bench.core.references import is_file_reference
from bench.evaluation.external.named_model import EvalSetup
from bench.models.checkpoints.loader import LoadedModel
from bench.models.checkpoints.reference import RunCheckpoint
from bench.models.weights import copy_weights, model_settings, new_model
from bench.models.zoo import Normalized, constructor
from bench.plugins.importer import UserFunction, opened_on_import
from bench.plugins.opened_files import files_opened
from bench.plugins.sources import UserCode, imports_file, relative_file
from bench.records.columns import CLEAN
from bench.records.run_folder import RunFolder
from bench.records.scores import Score
from bench.tools.export import traced

FILES = ("model.py", "weights.pt", "entry.json", traced.PROGRAM_FILE)
CHECKED_IMAGES = 5  # test images on which a trace is compared with its model
LOADER = '''

def load_model():
    """In eval mode. It takes images in [0, 1]."""
    from collections import OrderedDict
    from pathlib import Path

    import torch

    model = {call}
    weights = OrderedDict(torch.load(Path(__file__).with_name("weights.pt"), weights_only=True))
    weights._metadata = model.state_dict()._metadata  # the versions of its layers, which some ask for
    model.load_state_dict(weights)
{wrapping}    model.eval()
    return model
'''


def check_export(loaded: LoadedModel, folder: Path) -> None:
    """Raise BadInput unless the model is of a run that can be exported to `folder` without overwriting a file."""
    if not isinstance(loaded.origin, RunCheckpoint):
        raise BadInput("--export takes a run of this harness: give the run's folder")
    helpers = _helpers(loaded.origin.run)
    if Path("model.py") in helpers:
        raise BadInput("the model imports a file model.py, which is the name of the exported one: rename it")
    if taken := [name for name in (*map(Path, FILES), *helpers) if (folder / name).exists()]:
        raise BadInput(f"{folder / taken[0]} exists: export to a new folder")


def export(loaded: LoadedModel, setup: EvalSetup, scores: Mapping[str, Score], folder: Path) -> None:
    """Write the run's code, weights and RobustBench entry into `folder`. `check_export` must have passed."""
    assert isinstance(loaded.origin, RunCheckpoint)
    run = loaded.origin.run
    if program := _program(loaded, setup, run):
        write_text(folder / "model.py", traced.SOURCE)
        with atomic_write(folder / traced.PROGRAM_FILE) as file:
            file.write(program)
    else:
        write_text(folder / "model.py", _standalone_source(loaded, run))
        for name, text in _helpers(run).items():
            write_text(folder / name, text)
    with atomic_write(folder / "weights.pt") as file:
        torch.save(copy_weights(loaded.model), file)
    write_text(folder / "entry.json", json.dumps(_entry(loaded.origin, setup, scores), indent=2) + "\n")


def _program(loaded: LoadedModel, setup: EvalSetup, run: RunFolder) -> bytes | None:
    """Return the model as a trace if its code reads files, such as starting weights, that its readers will not have."""
    if run.spec.model_code is None:
        return None
    with files_opened() as files:
        new_model(run, starting_weights=False)
    files |= opened_on_import(UserFunction.read(model_settings(run).name).code)
    needed = sorted(file.name for file in files if file.parent != run.path)
    if not needed:
        return None
    images, _ = setup.dataset.test[:CHECKED_IMAGES].floats(torch.device("cpu"))
    try:
        return traced.traced_program(loaded.model, images)
    except Exception as error:  # tracing runs the model's own code on placeholder tensors
        raise_if_device_failure(error)
        print_stderr(
            f"warning: the exported code still reads {', '.join(needed)}, "
            f"as it cannot be traced ({error_summary(error)})."
        )
        return None


def _helpers(run: RunFolder) -> dict[Path, str]:
    """Return the text of each file that must stand beside the exported one."""
    if not imports_file(run.model_file).exists():
        return {}
    code = UserCode.read_saved(run.model_file)
    imported = {name for own, module in code.modules.items() for name in module.imports(own)}
    needed = {name: module for name, module in code.modules.items() if name in imported or "." in name}
    return {relative_file(name, module): module.text for name, module in needed.items()}


def _network_source(run: RunFolder, factory: Callable[..., Any]) -> str:
    if run.spec.model_code is None:
        return Path(inspect.getfile(factory)).read_text(encoding="utf-8")
    code = UserCode.read_saved(run.model_file)
    if "." in code.main:  # it imports relative to its package
        factory_name = run.spec.shared.model.name.rpartition(":")[2]
        return f"from {code.main} import {factory_name}\n"
    return code.modules[code.main].text


def _standalone_source(loaded: LoadedModel, run: RunFolder) -> str:
    """Return the text of model.py: the network's source, and a `load_model` that needs nothing of the harness."""
    settings = model_settings(run)
    facts = run.spec.data
    make = constructor(settings, facts.shape, facts.classes, starting_weights=False)
    factory_name = settings.name.rpartition(":")[2] if is_file_reference(settings.name) else make.func.__name__
    source = _network_source(run, make.func)
    arguments = [*map(repr, make.args), *(f"{key}={value!r}" for key, value in make.keywords.items())]
    call = f"{factory_name}({', '.join(arguments)})"
    if not isinstance(loaded.model, Normalized):
        return source + LOADER.format(call=call, wrapping="")
    imports = "\n\nfrom collections.abc import Sequence\n\nimport torch\nfrom torch import Tensor, nn\n\n\n"
    mean, std = (values.flatten().tolist() for values in (loaded.model.mean, loaded.model.std))
    wrapping = f"    model = Normalized(model, {mean}, {std})\n"
    return source + imports + inspect.getsource(Normalized) + LOADER.format(call=call, wrapping=wrapping)


def _entry(origin: RunCheckpoint, setup: EvalSetup, scores: Mapping[str, Score]) -> dict[str, object]:
    """Return the fields of robustbench.utils.ModelInfo. Those that only the authors know are left empty."""
    total = len(setup.dataset.test)
    reported = {CLEAN: scores[CLEAN]}
    if full := [score for score in scores.values() if score.is_full_aa]:
        reported["aa"] = full[-1]
    percent = {name: f"{score.accuracy:.2f}" for name, score in reported.items()}
    footnotes = [
        f"{name} on {score.measurement.size:,} of {total:,} test images"
        for name, score in reported.items()
        if score.measurement.size < total
    ]
    if "aa" in reported and reported["aa"].searches != {"fp32"}:
        footnotes.append("aa with reduced-precision search")
    spec = origin.run.spec
    start = spec.shared.model.weights
    if start:
        footnotes.append("fine-tuned from other weights")
    return {
        "link": "",
        "name": origin.title,
        "authors": "",
        "additional_data": bool(spec.extra) or start == PRETRAINED,
        "number_forward_passes": 1,
        "dataset": setup.source.name.removeprefix("./"),
        "venue": "",
        "architecture": origin.architecture,
        "eps": format_eps(setup.threat.eps),
        "clean_acc": percent[CLEAN],
        "reported": percent.get("aa"),
        "autoattack_acc": percent.get("aa"),
        "footnote": "; ".join(footnotes) or None,
    }
