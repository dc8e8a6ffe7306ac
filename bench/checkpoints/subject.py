"""A model to score or analyse, with the data and the eps that go with it."""

from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from torch import nn

from bench.checkpoints.robustbench import PREFIX, load_zoo_model
from bench.common.errors import BadInput
from bench.common.validation import validate
from bench.data.dataset import Dataset
from bench.data.sources import Source
from bench.models.weights import load_weights, trained_model
from bench.models.zoo import build_model, check_model
from bench.schema.settings import Checkpoint, Model, Threat
from bench.store.runs import RunFolder
from bench.usercode.references import without_folder

USUAL_EPS = {"mnist": 0.3, "digits": 0.2}


@dataclass(frozen=True)
class Subject:
    title: str
    architecture: str
    model: nn.Module
    source: Source
    dataset: Dataset
    eps: float
    run: RunFolder | None = None
    checkpoint: Checkpoint = "best"


def load_subject(reference: str, flags: Namespace) -> Subject:
    """Return the model that `reference` names: a run's folder, a file of weights, or robustbench:NAME.

    `flags` are those of `add_subject_flags`. A run knows its own model, and ignores the flags that describe one.
    """
    eps = validate(Threat, {"eps": flags.eps}, "--").eps if flags.eps else None
    path = Path(reference).expanduser()
    if path.is_dir():
        return _from_run(RunFolder(path.absolute()), flags.which or "best", flags, eps)
    run = RunFolder(path.absolute().parent)
    for checkpoint in ("best", "last"):
        if run.spec_file.exists() and path.absolute() == run.weights_file(checkpoint):
            return _from_run(run, flags.which or checkpoint, flags, eps)

    source = Source.find(flags.dataset or "cifar10", flags.data)
    facts = _fetched(source).facts if source.is_present else source.expected_facts()
    if reference.startswith(PREFIX):
        title = reference.removeprefix(PREFIX)
        architecture = "RobustBench"
        model = load_zoo_model(title, source.name, flags.model_dir)
    else:
        given = {"name": flags.model or "resnet18", "mean": flags.mean or (), "std": flags.std or ()}
        settings = validate(Model, given, "--")
        title = path.stem
        architecture = without_folder(settings.name)
        model = build_model(settings, facts.shape, facts.classes)
        load_weights(model, path)
    check_model(model, architecture, facts.shape, facts.classes)
    eps = eps or USUAL_EPS.get(source.name, Threat().eps)
    return Subject(title, architecture, model, source, _fetched(source), eps)


def load_subjects(references: list[str], flags: Namespace) -> list[Subject]:
    """Return models to compare, each read by `load_subject`. They must share their data and eps."""
    subjects = [load_subject(reference, flags) for reference in references]
    if flags.which and not any(subject.run for subject in subjects):
        raise BadInput("--checkpoint chooses among a run's weights, and none of these is a run: leave it out")
    for subject in subjects:
        if subject.dataset.facts != subjects[0].dataset.facts:
            raise BadInput(f"{subject.title} and {subjects[0].title} are on different data: give --dataset")
        if subject.eps != subjects[0].eps:
            raise BadInput(f"{subject.title} and {subjects[0].title} have different eps: give --eps")
    return subjects


def _from_run(run: RunFolder, checkpoint: Checkpoint, flags: Namespace, eps: float | None) -> Subject:
    spec = run.spec
    model = trained_model(run, checkpoint)
    if flags.dataset:
        source = Source.find(flags.dataset, flags.data)
    else:
        source = Source.recorded(spec.shared.data.name, flags.data)
    dataset = _fetched(source)
    if not flags.dataset and dataset.facts.fingerprint != spec.data.fingerprint:
        raise BadInput(f"{source.path} is not the data that {spec.label} was trained on: give --data or --dataset")
    check_model(model, spec.label, dataset.facts.shape, dataset.classes)
    title = spec.row.title
    if checkpoint == "last":
        title += " (last)"
    eps = eps or spec.shared.threat.eps
    return Subject(title, spec.shared.model.name, model, source, dataset, eps, run, checkpoint)


@cache
def _fetched(source: Source) -> Dataset:
    source.fetch()
    return source.load()
