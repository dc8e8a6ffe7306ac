"""The records of measurements and their results. None holds a user, a host or a path."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bench.core.config import Checkpoint, Norm, Search, Split, Threat
from bench.core.hashing import short_hash
from bench.records.specs import slug
from bench.records.storage import Record, RecordPart

MARGIN = "margin"
AUDITED = "aa-audited"
# A model fails the masking test if Square beats the margin search on more than this share of the tested images.
MAX_SQUARE_WINS = 0.2


class Measurement(RecordPart):
    """All that determines one score of a run."""

    name: str  # sa, an attack or a diagnostic
    eps: float
    size: int
    shard: int
    checkpoint: Checkpoint = "best"
    split: Split = "test"
    pgd_step: float | None = None  # in units of eps
    search: Search = "fp32"
    code: str | None = None  # a hash of the user's attack file
    norm: Norm = "linf"
    corrupted: bool = False  # its images are corrupted test images, and it is no attack

    @property
    def threat(self) -> Threat:
        return Threat(norm=self.norm, eps=self.eps)

    @property
    def key(self) -> str:
        return f"{slug(self.name)}-{short_hash(self.model_dump(exclude_defaults=True), 8)}"

    @property
    def in_fp32(self) -> "Measurement":
        """The same, with attacks that search in strict fp32."""
        return self.model_copy(update={"search": "fp32"})

    @property
    def satisfied_by(self) -> list["Measurement"]:
        """The measurements whose scores can be used for this one: itself first, then stricter ones (fp32, full AA)."""
        searches = [self, self.in_fp32] if self.search == "tf32" else [self]
        if self.name != AUDITED:
            return searches
        return searches + [measurement.model_copy(update={"name": "aa"}) for measurement in searches]

    @property
    def shards(self) -> list[range]:
        return [range(start, min(start + self.shard, self.size)) for start in range(0, self.size, self.shard)]


class Outcome(Record):
    """What a measurement found, on one shard or on all. The strings have a 0 or a 1 for each image."""

    correct: str = Field(pattern="^[01]+$")
    robust: str = Field(pattern="^[01]+$")
    values: list[float | None] = []  # a diagnostic's
    margins: list[float] = []  # the lowest true logit minus largest wrong one that the attack reached
    predicted: list[int] = []  # how many clean images went to each class
    labelled: list[int] = []  # how many of them belong to each class
    alarms: list[str] = []  # warnings that the score may overstate robustness
    seconds: float = 0
    devices: list[str] = []
    harnesses: list[str] = []  # the versions of the scoring code that were used
    passes: int | None = None  # forward-equivalents, summed over images
    searched: list[Search] = []  # the precisions in which attacks did search
    notes: list[str] = []  # remarks that are not warnings
    after_fgsm: Annotated[str, Field(pattern="^[01]*$")] = (
        ""  # the images that are robust to FGSM, to compare the attack with
    )
    averaged: bool = False  # the model is random, so attacks averaged its gradients

    @property
    def accuracy(self) -> float:
        return 100 * self.robust.count("1") / len(self.robust)

    @property
    def mean_value(self) -> float | None:
        known = [value for value in self.values if value is not None]
        return sum(known) / len(known) if known else None


class MaskingTest(RecordPart):
    """What a short run of Square did with some of the images that were robust to the margin search."""

    robust: int  # to the search
    tested: int
    square_wins: int  # images on which it reached a lower margin than the search
    broken: int

    @property
    def has_failed(self) -> bool:
        return self.broken > 0 or self.square_wins > MAX_SQUARE_WINS * self.tested


class Audit(RecordPart):
    """What AutoAttack did with a sample of the images that were robust to a cheaper attack."""

    first_attack: Literal["margin", "apgd"] = "margin"  # the cheaper attack, which ran on all images
    survivors: int  # its robust examples
    closest: int = 0  # those of lowest margin, which got AutoAttack beside the sample
    sampled: int
    bound: int  # with 95% confidence, full AutoAttack breaks at most this many more images
    escalated: str | None = None  # why full AutoAttack ran after all

    @property
    def first_attack_in_words(self) -> str:
        return "the margin search" if self.first_attack == MARGIN else "APGD-CE and APGD-T"


class Score(Outcome):
    measurement: Measurement
    versions: dict[str, str] = {}
    audit: Audit | None = None
    masking_test: MaskingTest | None = None

    @property
    def is_masked(self) -> bool:
        """Whether the model failed the masking test."""
        return bool(self.masking_test and self.masking_test.has_failed)

    @property
    def is_full_aa(self) -> bool:
        """Whether all four attacks of AutoAttack ran on every image that they could break."""
        return self.measurement.name == "aa" or bool(self.audit and self.audit.escalated)

    @property
    def audit_bound(self) -> float:
        """In points, how much lower AA can be than an audited score, with 95% confidence."""
        return 100 * min(self.audit.bound, self.robust.count("1")) / len(self.robust) if self.audit else 0

    @property
    def searches(self) -> set[Search]:
        """The precisions in which attacks did search, which can be higher than the one that was asked for."""
        return set(self.searched or [self.measurement.search])

    @model_validator(mode="after")
    def _one_outcome_per_image(self) -> Self:
        if not len(self.correct) == len(self.robust) == self.measurement.size:
            raise ValueError("the outcomes do not match the number of images")
        return self


class Request(Record):
    """The scores that the latest launch asked of a run, for one leaderboard."""

    time: float
    measurements: list[Measurement] = Field(min_length=1)
