"""A model to score or analyse, with the data and the eps that go with it."""

from argparse import Namespace
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torch import nn

from bench.core.cli import say
from bench.core.config import Checkpoint, Data, Threat
from bench.core.device import default_device
from bench.core.errors import BadInput
from bench.core.parsing import validate
from bench.core.references import without_folder
from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset
from bench.data.sources import DataSource
from bench.evaluation.external.listed import checked_foreign
from bench.evaluation.external.sanity_checks import findings
from bench.evaluation.model_checks import ModelProperties, inspect_model
from bench.evaluation.scorer import WITNESSES
from bench.models.checkpoints.loader import GREY_NOTE, Foreign
from bench.models.checkpoints.reference import ZOO_ARCHITECTURE, ZOO_PREFIX, CheckpointFile
from bench.models.checkpoints.robustbench import load_zoo_model
from bench.models.weights import trained_model
from bench.models.zoo import adapted, check_model, needs_colour
from bench.records.run_folder import RunFolder
from bench.records.specs import DataInfo

DESCRIBING_FLAGS = ("model", "mean", "std", "weights")


@dataclass(frozen=True)
class LoadedModel:
    title: str
    architecture: str
    model: nn.Module
    source: DataSource
    dataset: Dataset
    threat: Threat
    run: RunFolder | None = None
    checkpoint: Checkpoint = "best"
    foreign: Foreign | None = None
    # What belongs beside its scores. `examined` completes all three.
    traits: ModelProperties = ModelProperties()  # noqa: RUF009 (it is frozen)
    notes: tuple[str, ...] = ()
    alarms: tuple[str, ...] = ()

    @property
    def eps(self) -> float:
        return self.threat.eps


def load_named_model(reference: str, flags: Namespace) -> LoadedModel:
    """Return the model that `reference` names: a run's folder, a file of weights, or robustbench:NAME.

    `flags` are those of `add_subject_flags`. A run knows its own model, and ignores the flags that describe one.
    """
    path = Path(reference).expanduser()
    if path.is_dir():
        return _from_run(RunFolder(path.absolute()), flags.which or "best", flags)
    run = RunFolder(path.absolute().parent)
    for checkpoint in ("best", "last"):
        if run.spec_file.exists() and path.absolute() == run.weights_file(checkpoint):
            return _from_run(run, flags.which or checkpoint, flags)

    source = DataSource.find(flags.dataset or "cifar10", flags.data, _resize(flags))
    threat = _threat(flags, source)
    if reference.startswith(ZOO_PREFIX):
        return _from_zoo(reference.removeprefix(ZOO_PREFIX), source, flags.model_dir, threat)
    return foreign_subject(validate(CheckpointFile, {"file": path} | describing(flags), "--"), source, threat)


def describing(flags: Namespace) -> dict[str, str]:
    """Return those of the given flags that describe a file of weights."""
    return {key: value for key in DESCRIBING_FLAGS if (value := getattr(flags, key))}


def foreign_subject(described: CheckpointFile, source: DataSource, threat: Threat) -> LoadedModel:
    """Return a file of weights as a subject."""
    foreign = checked_foreign(described, _facts(source))
    architecture = without_folder(described.model)
    return LoadedModel(
        described.file.stem, architecture, foreign.model, source, _fetched(source), threat, foreign=foreign
    )


def examined(subject: LoadedModel, scored: int = 0) -> LoadedModel:
    """Return the subject with the notes and alarms that belong beside its scores on `scored` test images.

    The alarms are also said at once, so that nobody waits for attacks on the wrong model.
    """
    traits = inspect_model(subject.model, subject.dataset.test[:WITNESSES].floats(default_device())[0])
    notes, alarms = findings(subject.foreign, subject.source.name, subject.dataset, subject.threat, traits, scored)
    for alarm in (*alarms, *traits.alarms):
        say(f"warning: {subject.title}: {alarm}.")
    return replace(subject, traits=traits, notes=(*notes, *subject.notes), alarms=tuple(alarms))


def load_named_models(references: list[str], flags: Namespace) -> list[LoadedModel]:
    """Return models to compare, each loaded and examined. They must share their data and eps."""
    subjects = [load_named_model(reference, flags) for reference in references]
    if flags.which and not any(subject.run for subject in subjects):
        raise BadInput("--checkpoint chooses among a run's weights, and none of these is a run: leave it out")
    for subject in subjects:
        if subject.dataset.facts != subjects[0].dataset.facts:
            raise BadInput(f"{subject.title} and {subjects[0].title} are on different data: give --dataset")
        if subject.threat != subjects[0].threat:
            raise BadInput(
                f"{subject.title} and {subjects[0].title} have different eps or norms: give --eps and --norm"
            )
    return [examined(subject) for subject in subjects]


def _from_zoo(name: str, source: DataSource, cache: Path, threat: Threat) -> LoadedModel:
    facts = _facts(source)
    model = load_zoo_model(name, source.name, threat.norm, cache)
    check_model(model, ZOO_ARCHITECTURE, facts.shape, facts.classes)
    return LoadedModel(name, ZOO_ARCHITECTURE, model, source, _fetched(source), threat)


def _from_run(run: RunFolder, checkpoint: Checkpoint, flags: Namespace) -> LoadedModel:
    spec = run.spec
    model = trained_model(run, checkpoint)
    resize = _resize(flags) or spec.shared.data.resize
    if flags.dataset:
        source = DataSource.find(flags.dataset, flags.data, resize)
    else:
        source = DataSource.recorded(spec.shared.data.name, flags.data, resize)
    dataset = _fetched(source)
    if not flags.dataset and dataset.facts.fingerprint != spec.data.fingerprint:
        raise BadInput(f"{source.path} is not the data that {spec.label} was trained on: give --data or --dataset")
    notes = (GREY_NOTE,) if needs_colour(model, dataset.facts.shape) else ()
    model = adapted(model, dataset.facts.shape)
    check_model(model, spec.label, dataset.facts.shape, dataset.classes)
    title = spec.row.title
    if checkpoint == "last":
        title += " (last)"
    threat = _threat(flags, source, spec.shared.threat)
    return LoadedModel(title, spec.shared.model.name, model, source, dataset, threat, run, checkpoint, notes=notes)


def _resize(flags: Namespace) -> int | None:
    return validate(Data, {"resize": flags.resize}, "--").resize


def _threat(flags: Namespace, source: DataSource, own: Threat | None = None) -> Threat:
    """Return the threat that the flags give. The rest is a run's `own`, or else the usual one for the data."""
    norm = flags.norm or (own or Threat()).norm
    radii = CATALOG[source.name].eps if source.name in CATALOG else {"linf": Threat().eps}
    usual = radii.get(norm)
    eps = flags.eps or (own.eps if own and own.norm == norm else usual)
    if eps is None:
        raise BadInput(f"{source.name} has no usual radius for --norm {norm}: give --eps")
    return validate(Threat, {"norm": norm, "eps": eps}, "--")


def _facts(source: DataSource) -> DataInfo:
    """Return the data's sizes without downloading it, so that a bad checkpoint is refused first."""
    return _fetched(source).facts if source.is_present else source.expected_facts()


@cache
def _fetched(source: DataSource) -> Dataset:
    source.fetch()
    return source.load()
