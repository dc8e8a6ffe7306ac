"""Loading the model that a command names, with the data and the threat model to evaluate it on."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from bench.core.config import Checkpoint, Data, Norm, Threat
from bench.core.errors import BadInput
from bench.core.parsing import validate
from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset
from bench.data.sources import DataSource
from bench.evaluation.external.sanity_checks import checked
from bench.models.checkpoints import hub
from bench.models.checkpoints.loader import LoadedModel, load_checkpoint
from bench.models.checkpoints.published import read_published
from bench.models.checkpoints.reference import ZOO_PREFIX, CheckpointFile, Origin, RunCheckpoint, ZooModel
from bench.records.run_folder import RunFolder
from bench.records.specs import Spec


class ModelOptions(BaseModel):
    """The values of the flags that `add_model_flags` adds."""

    which: Checkpoint | None
    model: str | None
    weights: str | None
    mean: str | None
    std: str | None
    outputs: str | None
    input_size: int | None
    dataset: str | None
    resize: int | None
    data: Path
    norm: Norm | None
    eps: str | float | None
    model_dir: Path

    @property
    def file_keys(self) -> dict[str, str | int]:
        """Those that were given to describe a file of weights."""
        return self.model_dump(include=set(CheckpointFile.model_fields), exclude_none=True)

    def with_defaults_of(self, spec: Spec) -> "ModelOptions":
        """Return the options with the data and threat model of `spec` wherever none was given."""
        data, threat = spec.shared.data, spec.shared.threat
        defaults = {"dataset": data.name, "resize": data.resize, "norm": threat.norm, "eps": threat.eps}
        return self.model_copy(update={key: getattr(self, key) or value for key, value in defaults.items()})


@dataclass(frozen=True)
class EvalSetup:
    """The data and the threat model that a model is evaluated on."""

    source: DataSource
    dataset: Dataset
    threat: Threat


def load_named_model(name: str, options: ModelOptions, board_data: Data | None = None) -> tuple[LoadedModel, EvalSetup]:
    """Load a run's folder, a file of weights, a hub's model or robustbench:NAME.

    A folder of images is resized and cropped as a hub's model publishes, unless a leaderboard's `board_data` is given.
    """
    origin = _origin(name, options)
    spec = origin.run.spec if isinstance(origin, RunCheckpoint) else None
    resize = validate(Data, {"resize": options.resize}, "--").resize or (spec.shared.data.resize if spec else None)
    if spec and not options.dataset:
        source = DataSource.recorded(spec.shared.data.name, options.data, resize).read_as(spec.shared.data)
        if _fetch(source).info.fingerprint != spec.data.fingerprint:
            raise BadInput(f"{source.path} is not the data that {spec.label} was trained on: give --data or --dataset")
    else:
        source = DataSource.find(options.dataset or "cifar10", options.data, resize)
    if board_data:
        source = source.read_as(board_data)
    threat = _threat(options, source, spec.shared.threat if spec else None)
    if isinstance(origin, CheckpointFile) and not (board_data or resize or origin.input_size):
        source = _as_published(source, origin)
    # A bad checkpoint is refused before its data is downloaded.
    present = _fetch(source) if source.is_present else None
    data_info, names = (present.info, present.class_names) if present else (source.expected_info(), None)
    loaded = load_checkpoint(origin, data_info, source.name, threat.norm, names)
    if source.preparation:
        _, height, width = data_info.shape
        note = f"Images are resized and cropped to {width}x{height} as the model's published settings say."
        loaded = replace(loaded, notes=[note, *loaded.notes])
    return loaded, EvalSetup(source, _fetch(source), threat)


def _as_published(source: DataSource, origin: CheckpointFile) -> DataSource:
    """Return the user's image files with the model's own resize and crop, if it publishes them."""
    if source.name in CATALOG or not source.has_image_files:
        return source
    return replace(source, preparation=read_published(origin).preparation)


def load_named_models(names: list[str], options: ModelOptions) -> tuple[list[LoadedModel], EvalSetup]:
    """Load and check models to compare. They must share their data and threat model."""
    models, setups = zip(*(load_named_model(name, options) for name in names), strict=True)
    if options.which and not any(isinstance(loaded.origin, RunCheckpoint) for loaded in models):
        raise BadInput("--checkpoint chooses among a run's weights, and none of these is a run: leave it out")
    first = setups[0]
    for loaded, setup in zip(models, setups, strict=True):
        both = f"{loaded.origin.title} and {models[0].origin.title}"
        if setup.dataset.info != first.dataset.info:
            raise BadInput(f"{both} are on different data: give --dataset, and for a folder --resize")
        if setup.threat != first.threat:
            raise BadInput(f"{both} have different eps or norms: give --eps and --norm")
    return [checked(loaded, first.dataset, first.source.name, first.threat) for loaded in models], first


def _origin(name: str, options: ModelOptions) -> Origin:
    path = Path(name).expanduser()
    if path.is_dir() and (RunFolder(path).spec_file.exists() or not hub.weights_in(path)):
        return RunCheckpoint(run=RunFolder(path.absolute()), checkpoint=options.which or "best")
    run = RunFolder(path.absolute().parent)
    for checkpoint in ("best", "last"):
        if run.spec_file.exists() and path.absolute() == run.weights_file(checkpoint):
            return RunCheckpoint(run=run, checkpoint=options.which or checkpoint)
    if name.startswith(ZOO_PREFIX):
        return ZooModel(name=name.removeprefix(ZOO_PREFIX), cache=options.model_dir)
    if hub.is_hub_name(name, Path()):
        return hub.checkpoint_at(hub.download(name), options.file_keys, "--", name)
    return hub.checkpoint_at(path, options.file_keys, "--")


def _threat(options: ModelOptions, source: DataSource, own: Threat | None) -> Threat:
    """Return the threat model that the options give. The rest is a run's `own`, or else usual for the data."""
    norm = options.norm or (own or Threat()).norm
    radii = CATALOG[source.name].eps if source.name in CATALOG else {"linf": Threat().eps}
    eps = options.eps or (own.eps if own and own.norm == norm else radii.get(norm))
    if eps is None:
        raise BadInput(f"{source.name} has no usual radius for --norm {norm}: give --eps")
    return validate(Threat, {"norm": norm, "eps": eps}, "--")


@cache
def _fetch(source: DataSource) -> Dataset:
    source.fetch()
    return source.load()
