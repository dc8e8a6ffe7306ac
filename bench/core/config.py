"""The keys of a protocol; docs/protocols.md explains each.

Defaults are free to change, since a run's ID is hashed against a frozen baseline. Add a new key of the recipe to
released/baseline.json, with the value that keeps the old behaviour.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator, model_validator

from bench.core.errors import BadInput
from bench.core.formatting import format_eps
from bench.core.limits import MAX_EPOCHS, MAX_IMAGES
from bench.core.parsing import Eps, Listed, Settings

OWN_PREFIX = "./"  # marks the name of a user's own file in a record
PRETRAINED = "pretrained"
NOT_DOWNLOADED = "not downloaded"  # in place of a hash, in a plan that is made again after the download

Share = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Images = Annotated[int, Field(ge=1, le=MAX_IMAGES)]
FileName = Annotated[str, Field(min_length=1)]
Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Split = Literal["test", "val", "tune"]
Checkpoint = Literal["best", "last"]
Search = Literal["fp32", "tf32", "fast"]
Layout = Literal["auto", "channels-last", "contiguous"]
Norm = Literal["linf", "l2"]

NORMS: dict[Norm, str] = {"linf": "L-infinity", "l2": "L2"}
LIBRARY_NORMS: dict[Norm, str] = {"linf": "Linf", "l2": "L2"}  # as AutoAttack and RobustBench spell them
LAYOUTS: tuple[Layout, ...] = ("channels-last", "contiguous")
PAPER_EPOCHS = 100
MAX_DEFAULT_HELD_OUT = 1000
OFFICIAL = "official"  # the `variant` that is the authors' own version
# The fewest images of a batch that each of a run's processes gets. BatchNorm needs two.
MIN_BATCH_PER_RANK = 2
TRAIN_PREFIX = "train."
# How a run is computed, not what it computes.
EXECUTION_KEYS = {"train": {"precision", "compile", "threads"}}
MOMENTUM_CYCLES = ("one-cycle", "cyclic", "piecewise")
# (key, other key, values): train.KEY has an effect only if the other key has one of these values.
DEPENDENT_KEYS = (
    ("momentum", "optimizer", ("sgd",)),
    ("nesterov", "optimizer", ("sgd",)),
    ("peak_momentum", "optimizer", ("sgd",)),
    ("peak_momentum", "schedule", MOMENTUM_CYCLES),
    ("milestones", "schedule", ("step",)),
    ("peak", "schedule", ("one-cycle", "cyclic", "triangular")),
    ("warmup", "schedule", ("cosine",)),
    ("knots", "schedule", ("piecewise",)),
    ("factors", "schedule", ("piecewise",)),
)


def variant_title(variant: str) -> str:
    """Return what tables call a version of a method that is not its authors' own."""
    return "You & Lee's version" if variant == "table1" else f"{variant} version"


class Data(Settings):
    name: str = "cifar10"
    train_size: Images | None = None
    resize: Annotated[int, Field(ge=8, le=1024)] | None = None
    extra: FileName | None = None
    extra_share: Share = 0.0
    classes: Listed[str] | None = None
    drop_copies: bool = False

    @model_validator(mode="after")
    def _extra_with_share(self) -> Self:
        if bool(self.extra) != bool(self.extra_share):
            raise ValueError("give both extra and extra_share, or neither")
        return self

    def extra_in(self, batch_size: int) -> int:
        """Return how many images of a full batch are extra ones."""
        return round(self.extra_share * batch_size)


class Model(Settings):
    name: str = "resnet18"
    dropout: Share = 0.0
    mean: Listed[float] = ()
    std: Listed[PositiveFloat] = ()
    weights: FileName | None = None

    @model_validator(mode="after")
    def _mean_with_std(self) -> Self:
        if bool(self.mean) != bool(self.std):
            raise ValueError("give both mean and std, or neither")
        return self


def recorded_name(file: str | None) -> str | None:
    """Return what a record holds of `data.extra` or `model.weights`, which is never a path."""
    return file if file in (None, PRETRAINED) else OWN_PREFIX + Path(file or "").name


class Threat(Settings):
    norm: Norm = "linf"
    eps: Eps = 8 / 255

    @field_validator("norm", mode="before")
    @classmethod
    def _in_any_case(cls, norm: Any) -> Any:
        return str(norm).lower()

    @field_validator("eps")
    @classmethod
    def _within_the_pixel_range(cls, eps: float, info: ValidationInfo) -> float:
        if info.data.get("norm") == "linf" and eps >= 1:
            raise ValueError(f'{eps:g} spans the whole pixel range [0, 1]: did you mean "{eps:g}/255"?')
        return eps

    @property
    def shown(self) -> str:
        """The threat in words, as in "L-infinity eps 8/255"."""
        return f"{NORMS[self.norm]} eps {format_eps(self.eps)}"


class Train(Settings):
    epochs: Epochs = 100
    budget: Annotated[int, Field(ge=1, le=MAX_EPOCHS)] | None = None  # forward-equivalents for each image
    batch_size: Images = 128
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: PositiveFloat = 0.1
    momentum: Share = 0.9
    peak_momentum: Share | None = None
    nesterov: bool = False
    weight_decay: NonNegativeFloat = 5e-4
    clip_norm: PositiveFloat | None = None
    schedule: Literal["step", "one-cycle", "cyclic", "triangular", "cosine", "piecewise"] = "step"
    schedule_every: Literal["update", "epoch"] = "update"
    milestones: Listed[Share] = (0.7, 0.85)
    peak: Annotated[float, Field(gt=0, lt=1)] = 0.3
    warmup: Share = 0.0
    knots: Listed[Fraction] = ()
    factors: Listed[Fraction] = ()
    crop_padding: Annotated[int, Field(ge=0, le=128)] = 4
    flip: bool = True
    cutout: Annotated[int, Field(ge=0, le=4096)] = 0
    label_smoothing: Share = 0.0
    attack_smoothing: Share = 0.0
    weight_averaging: Share = 0.0
    average_from: Literal["start", "first-update"] = "start"
    qub_counts_from: Annotated[int, Field(ge=0, le=1)] = 0
    precision: Literal["auto", "fp32", "tf32", "bf16"] = "auto"
    compile: bool = False
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    processes: Annotated[int, Field(ge=1, le=1024)] = 1

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0: raise train.momentum, or turn train.nesterov off")
        return self

    @model_validator(mode="after")
    def _piecewise_has_knots(self) -> Self:
        if self.schedule != "piecewise":
            return self
        if self.knots[:1] + self.knots[-1:] != (0, 1) or self.knots != tuple(sorted(self.knots)):
            raise ValueError("a piecewise schedule needs train.knots that rise from 0 to 1, as in 0,0.4,1")
        if len(self.factors) != len(self.knots) or not min(self.factors) < max(self.factors) == 1:
            raise ValueError("give train.factors a value for each knot, with 1 at the peak and less elsewhere")
        return self

    @property
    def cycles_momentum(self) -> bool:
        return self.peak_momentum is not None and self.optimizer == "sgd" and self.schedule in MOMENTUM_CYCLES

    def passes(self, replays: int, partial: bool) -> float:
        """Return the passes over the data of a method that replays its batches. Only a `partial` last one is exact."""
        return self.epochs / replays if partial else max(1, self.epochs // replays)

    def refuse_unused_keys(self, typed: Collection[str]) -> None:
        """Refuse any of the `typed` keys that has no effect under these settings.

        Otherwise one run would be trained under two names, and noise would look like the key's effect.
        """
        for key, other, values in DEPENDENT_KEYS:
            if f"train.{key}" in typed and getattr(self, other) not in values:
                raise BadInput(f"train.{key} has no effect with train.{other}={getattr(self, other)}: leave it out")
        if "train.epochs" in typed and self.budget:
            raise BadInput("train.epochs has no effect with train.budget: leave it out, or set train.budget=none")
        if "train.average_from" in typed and not self.weight_averaging:
            raise BadInput("train.average_from has no effect without train.weight_averaging: leave it out")


def default_held_out(train_images: int) -> int:
    """Return how many training images are held out if no size is given: 1,000, or a tenth of small data."""
    return max(1, min(MAX_DEFAULT_HELD_OUT, train_images // 10))


class Select(Settings):
    split: Literal["test", "val"] = "val"
    size: Images | None = None  # by default all test images, or what `Recipe.for_data` holds out
    every: Epochs = 5
    rule: Literal["best", "paper", "last"] = "best"
    network_competes: bool = False
    ties: Literal["earlier", "clean"] = "earlier"
    stop_collapsed: Epochs | None = None
    stop_hopeless: Annotated[float, Field(gt=0, lt=1)] | None = None
    tune_size: Annotated[int, Field(ge=0, le=MAX_IMAGES)] = 0

    def passes_between(self, replays: int, ends_with_partial_pass: bool) -> int:
        """Return `every` in passes over the data. A method that counts its replays as epochs does so here too."""
        return max(1, self.every // replays) if ends_with_partial_pass else self.every

    @property
    def held_out(self) -> int:
        """How many training images validate."""
        return (self.size or 0) if self.split == "val" else 0

    def validation_size(self, test_images: int) -> int:
        """Return how many images validate, be they held out or test images."""
        return self.held_out or min(self.size or test_images, test_images)

    @property
    def not_trained_on(self) -> int:
        """How many training images validate, or judge a tuning's trials."""
        return self.held_out + self.tune_size


class Eval(Settings):
    attacks: Listed[str] = ("pgd10", "pgd20", "pgd50-10", "aa")
    size: Images | None = None
    aa_size: Images | None = None
    shard: Images = 500
    pgd_step: Eps | None = None
    eps: Eps | None = None
    checkpoint: Checkpoint = "best"
    split: Split = "test"
    search: Search = "fp32"
    diagnostics: Listed[str] = ()
    diagnostic_size: Images = 100


class Execution(Settings):
    """Performance options. They are not part of a run's identity, and are recorded beside its time."""

    graphs: bool = False
    layout: Layout = "auto"
    search_layout: Layout = "auto"
    deterministic: bool = False
    closed_forms: bool = True


DEFAULT_EXECUTION = Execution()


class Recipe(Settings):
    """Everything that determines a run's weights, except its row and its seed."""

    data: Data = Data()
    model: Model = Model()
    threat: Threat = Threat()
    train: Train = Train()
    select: Select = Select()

    def for_data(self, train_images: int) -> Self:
        """Return the recipe with the default `select.size` filled in."""
        if self.select.split != "val" or self.select.size:
            return self
        size = default_held_out(train_images)
        return self.model_copy(update={"select": self.select.model_copy(update={"size": size})})

    def with_train(self, changes: dict[str, Any]) -> "Recipe":
        return self.model_copy(update={"train": Train.model_validate(self.train.model_dump() | changes)})

    def refuse_unused_keys(self, typed: Collection[str]) -> None:
        """Refuse any of the `typed` keys that has no effect, as `Train.refuse_unused_keys` does."""
        self.train.refuse_unused_keys(typed)
        for key in ("select.network_competes", "select.ties"):
            if key in typed and self.select.rule == "last":
                raise BadInput(f"{key} has no effect with select.rule=last: leave it out")
        if "select.network_competes" in typed and self.select.network_competes and not self.train.weight_averaging:
            raise BadInput("select.network_competes has no effect without train.weight_averaging: leave it out")

    @property
    def final_epoch_competes(self) -> bool:
        """Whether the final epoch can be the best one although no validation is scheduled for it.

        The paper never selects its final epoch. Any other schedule would lose too much by that.
        """
        return not (self.select.rule == "paper" and self.train.epochs == PAPER_EPOCHS)


class Note(Settings):
    """A footnote on every row of some methods."""

    methods: Listed[str]
    text: str


class Protocol(Recipe):
    description: str = ""
    seeds: Annotated[Listed[Seed], Field(min_length=1)] = (0,)
    tuned: bool = True
    eval: Eval = Eval()
    execution: Execution = Execution()

    @field_validator("seeds", mode="before")
    @classmethod
    def _no_range(cls, seeds: Any) -> Any:
        if re.search(r"\d\s*(-|\.\.|:)\s*\d", str(seeds)):
            raise ValueError("a range is not understood: list each seed, as in 0,1,2")
        return seeds

    @model_validator(mode="after")
    def _val_is_held_out(self) -> Self:
        if self.eval.split == "val" and self.select.split != "val":
            raise ValueError("eval.split=val needs held-out images: also set select.split=val")
        if self.eval.split == "tune" and not self.select.tune_size:
            raise ValueError("eval.split=tune needs images of its own: also set select.tune_size")
        return self

    def scored_images(self, test_images: int) -> int:
        """Return how many images `eval.split` has."""
        return {"test": test_images, "val": self.select.held_out, "tune": self.select.tune_size}[self.eval.split]

    @property
    def recipe(self) -> Recipe:
        return Recipe(**{section: getattr(self, section) for section in Recipe.model_fields})
