"""The JSON records in a run's folder; docs/records.md describes them. None holds a user, a host or a path."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from bench.core.config import OFFICIAL, TRAIN_PREFIX, Model, Norm, Recipe
from bench.core.formatting import pluralize
from bench.core.hashing import short_hash
from bench.core.migrate import FORMAT, RECIPE_BASELINE, UNRECORDED, changes_from, method_baseline, released_variant
from bench.records.history import Epoch, validations_since_overfitting
from bench.records.storage import Record, RecordPart
from bench.records.tuning import Tuned

Stage = Literal["train", "score"]
# The keys that name a file. A run's ID uses the file's content, not its name.
FILE_KEYS = {"data": {"name", "extra"}, "model": {"weights"}}


class DataInfo(RecordPart):
    fingerprint: str
    shape: tuple[int, int, int]
    classes: int
    train_images: int
    test_images: int
    subsets: Literal["first", "seeded"]  # N images are the first N as published, or of one fixed shuffle


class ExtraImages(RecordPart):
    """The images of `data.extra`."""

    fingerprint: str
    images: int


class StartingWeights(RecordPart):
    """The weights of `model.weights`, with the standardisation that came with them unless the recipe has its own."""

    content: str
    mean: list[float] = []
    std: list[float] = []

    @property
    def hash(self) -> str:
        return short_hash(self.model_dump())

    def applied_to(self, settings: Model) -> Model:
        """Return a model's settings with this standardisation, if there is one."""
        return settings.model_copy(update={"mean": tuple(self.mean), "std": tuple(self.std)}) if self.mean else settings


class Row(RecordPart):
    name: str
    title: str
    method: str
    variant: str | None = None  # None for the authors' own version
    objective: str
    base: str | None = None  # the row without QUB
    order: tuple[int, int]  # of the method, then of the objective
    source: str = ""
    steps: int = 0
    caveat: str | None = None  # a warning about its settings
    settings: dict[str, Any] = {}  # all of the method's
    changes: dict[str, Any] = {}  # those that are not at their default, and train.* keys that differ from the recipe
    resolved: dict[str, Any] = {}  # the changes that are the method's defaults for this data, norm and eps
    own: dict[str, Any] = {}  # the changes that come from the command line, and so are in the name
    built_in: bool = False  # a later packaged method, not a user's of the same name
    is_extension: bool = False  # a QUB row that no paper has published
    note: str | None = None  # the protocol's footnote on it
    tuned: Tuned | None = None  # the search that chose its settings
    budget_epochs: int | None = None  # the length that train.budget gave it

    @property
    def key(self) -> str:
        """The key of its method in the registry."""
        return f"{self.method}@variant={self.variant}" if self.variant else self.method

    def identity(self, norm: Norm) -> object:
        """The row's part of a run's ID. It does not depend on the row's name."""
        method = f"built-in:{self.method}" if self.built_in else self.method
        is_baseline = self.variant == released_variant(self.method, self.settings, norm)
        variant = {} if is_baseline else {"variant": self.variant or OFFICIAL}
        baseline = method_baseline(self.method, self.built_in)
        if baseline is None:  # a plug-in's defaults are part of its code, which has a hash of its own
            return [method, self.objective, self.changes | variant]
        recipe = {key: value for key, value in self.changes.items() if key.startswith(TRAIN_PREFIX)}
        return [method, self.objective, changes_from(baseline, self.settings) | recipe | variant]

    def overfitting_epoch(self, history: Sequence[Epoch]) -> int | None:
        """Return the epoch at which a run overfit catastrophically, if it did. That needs an attack in training."""
        overfit = validations_since_overfitting(history) if self.steps else []
        return overfit[0].epoch if overfit else None


class SameResults(RecordPart):
    """An edit of a run's method, after which the run was kept since miniatures of it agreed bit for bit."""

    old_code: str
    new_code: str
    epochs: int  # of the miniatures, as passes over the data
    batches: int
    versions: dict[str, str]


class Spec(Record):
    """The definition of a run, written at launch. Once training has begun, what bears on its weights is fixed."""

    protocol: str
    row: Row
    seed: int
    shared: Recipe
    data: DataInfo
    model_code: str | None = None  # one hash of all that a user's model is built from
    model_files: str | None = None  # a hash of its Python files alone
    published_in: str | None = None  # the protocol of a publication that has this row under this recipe
    external: str | None = None  # for a checkpoint that was trained elsewhere, a hash of its file
    starting_weights: StartingWeights | None = None
    extra: ExtraImages | None = None
    first_format: int = FORMAT  # that of the release which launched it
    same_results: list[SameResults] = []  # oldest first

    @property
    def model(self) -> Model:
        """The settings that its network is built from."""
        return self.starting_weights.applied_to(self.shared.model) if self.starting_weights else self.shared.model

    @property
    def recipe(self) -> Recipe:
        changes = self.row.changes
        train = {key.removeprefix(TRAIN_PREFIX): changes[key] for key in changes if key.startswith(TRAIN_PREFIX)}
        length = {"epochs": self.row.budget_epochs} if self.row.budget_epochs else {}
        return self.shared.with_train(length | train)

    @property
    def table_id(self) -> str:
        """A hash that is equal for runs that may share a leaderboard."""
        return table_id(self.shared, self.data, self.model_code, self.starting_weights, self.extra)

    @property
    def row_identity(self) -> object:
        return self.external or self.row.identity(self.shared.threat.norm)

    @property
    def id(self) -> str:
        return short_hash([self.table_id, self.row_identity, self.seed])

    @property
    def label(self) -> str:
        return f"{self.row.name} seed {self.seed}"


def table_id(
    recipe: Recipe,
    data: DataInfo,
    model_code: str | None,
    weights: StartingWeights | None = None,
    extra: ExtraImages | None = None,
) -> str:
    """Return a hash of all that runs must have in common to share a leaderboard."""
    sections = recipe.model_dump(mode="json", exclude=FILE_KEYS)
    settings = {section: changes_from(RECIPE_BASELINE[section], values) for section, values in sections.items()}
    if weights:
        settings["model"]["weights"] = weights.hash
    if extra:
        settings["data"]["extra"] = extra.fingerprint
    if model_code:
        settings["model"]["name"] = recipe.model.name.rpartition(":")[2]
    changed = {section: values for section, values in settings.items() if values}
    return short_hash([changed, data.fingerprint, model_code], 8)


class Slice(RecordPart):
    """A stretch of training in one process."""

    device: str
    threads: int | None  # on a CPU
    sharing: int  # workers on the same device
    train_seconds: float
    harness: str = UNRECORDED
    ways: list[str] = []  # performance options that are not the default, such as CUDA graphs
    outside_load: bool = False  # whether other programs took a noticeable share of the device
    peak_bytes: int | None = None  # the most that torch had allocated on a GPU during the training steps

    @property
    def conditions(self) -> str:
        """The conditions that its time depends on, in words."""
        parts = [self.device]
        if self.threads:
            parts.append(pluralize(self.threads, "thread"))
        if self.sharing > 1:
            parts.append(f"{self.sharing} runs at once")
        if self.outside_load:
            parts.append("under outside load")
        return ", ".join(parts + self.ways)


class Training(Record):
    """The result of training. It is written last, so its presence means that both checkpoints are complete."""

    code: str
    versions: dict[str, str]
    precision: str
    slices: list[Slice]
    train_seconds: float
    validation_seconds: float
    warmup_seconds: float  # compilation and kernel selection
    lost_seconds: float  # training that was not saved before an interruption
    cost: float  # forward-equivalents per image and epoch
    best_epoch: int
    history: list[Epoch] = Field(min_length=1)
    exact_cost: float = 0  # the part of the cost that ran in strict fp32, unlike the rest
    stopped_early: bool = False  # by select.stop_collapsed

    @property
    def harnesses(self) -> set[str]:
        """The versions of the training code that were used."""
        return {part.harness for part in self.slices}

    @property
    def peak_bytes(self) -> int | None:
        """The peak of GPU memory, if it was recorded for all of the training."""
        peaks = [part.peak_bytes for part in self.slices if part.peak_bytes]
        return max(peaks, default=None) if len(peaks) == len(self.slices) else None


class Timing(Record):
    """Training times of an experiment's rows, all extrapolated from a few steps on one device."""

    device: str
    precision: str
    threads: int | None
    versions: dict[str, str]
    train_seconds: dict[str, float]  # by row
    code: dict[str, str]  # of each row's method
    identities: dict[str, str] = {}  # a hash of each row's settings, which its name may not show


def slug(name: str) -> str:
    """Return a name in a form that can be part of a file name on any system."""
    return re.sub(r"[^A-Za-z0-9.+@=_-]+", "_", name)[:80]
