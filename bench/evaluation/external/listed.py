"""Checking a foreign checkpoint at launch, and loading the very same one in a worker."""

from functools import partial

import torch
from torch import nn

from bench.core.references import is_file_reference, split_reference, without_folder
from bench.data.dataset import Dataset
from bench.evaluation.external.sanity_checks import findings
from bench.evaluation.model_checks import inspect_model
from bench.evaluation.stage import Guest
from bench.models.checkpoints.loader import Foreign, load_foreign
from bench.models.checkpoints.reference import ZOO_ARCHITECTURE, CheckpointFile, CheckpointRef, ZooModel, content_hash
from bench.models.checkpoints.robustbench import load_zoo_model
from bench.models.zoo import check_model
from bench.plugins.importer import UserFunction, opened_on_import, register_source
from bench.plugins.opened_files import files_opened
from bench.records.run_folder import RunFolder
from bench.records.specs import DataInfo, Spec


def checked_foreign(described: CheckpointFile, facts: DataInfo) -> Foreign:
    """Return a file of weights as a model that is known to fit the data."""
    foreign = load_foreign(described, facts.shape, facts.classes)
    check_model(foreign.model, without_folder(described.model), facts.shape, facts.classes)
    return foreign


def enter(origin: CheckpointFile | ZooModel, spec: Spec) -> tuple[CheckpointRef, list[str]]:
    """Return the checkpoint as an entrant to the table of `spec`, and the alarms that loading it has raised."""
    code = None
    with files_opened() as files:
        model, foreign = _load(origin, spec)
    if isinstance(origin, CheckpointFile):
        files.add(origin.file)
        if is_file_reference(origin.model):
            code = UserFunction.read(origin.model).code
            files |= opened_on_import(code)
    images = torch.rand(2, *spec.data.shape, generator=torch.Generator().manual_seed(0))
    entrant = CheckpointRef(
        origin=origin,
        code=code,
        contents={file: content_hash(file) for file in sorted(files)},
        has_gradient=not inspect_model(model, images).without_gradient,
    )
    return entrant, foreign.alarms if foreign else []


def as_guest(entrant: CheckpointRef, run: RunFolder, dataset: Dataset) -> Guest:
    """Return the entrant as the scoring stage takes it. Its model is built from the code that was read at launch."""
    entrant.check_unchanged()
    origin = entrant.origin
    if isinstance(origin, CheckpointFile) and entrant.code:
        register_source(run.model_file, entrant.code)
        origin = origin.model_copy(update={"model": f"{run.model_file}:{split_reference(origin.model)[1]}"})
    model, foreign = _load(origin, run.spec)
    return Guest(model, partial(findings, foreign, run.spec.shared.data.name, dataset, run.spec.shared.threat))


def _load(origin: CheckpointFile | ZooModel, spec: Spec) -> tuple[nn.Module, Foreign | None]:
    if isinstance(origin, CheckpointFile):
        foreign = checked_foreign(origin, spec.data)
        return foreign.model, foreign
    model = load_zoo_model(origin.name, spec.shared.data.name, spec.shared.threat.norm, origin.cache)
    check_model(model, ZOO_ARCHITECTURE, spec.data.shape, spec.data.classes)
    return model, None
