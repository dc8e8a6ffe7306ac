"""The file that names a paper's tables and figures; docs/paper.md explains each key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from bench.core.config import Seed
from bench.core.errors import BadInput, unknown_name_error
from bench.core.limits import MAX_TABLES
from bench.core.parsing import Listed, Settings, read_toml, validate

S = TypeVar("S", bound=Settings)
Names = Annotated[Listed[str], Field(min_length=1)]
CiteKey = Annotated[str, Field(pattern=r'^[^\s,{}%#\\~"]+$')]

# More lines than this cannot be told apart at a column's width.
MAX_LINES = 8
MAX_POINTS = 20
ABSENT = "none"


class Experiment(Settings):
    """A protocol with its settings, which is one group of a table's columns."""

    protocol: str
    title: str | None = None
    set: dict[str, Any] = {}
    seeds: Listed[Seed] = ()


class NamedRow(Settings):
    """The author's own name for a row."""

    title: str | None = None
    row: str | None = None
    tuned: dict[str, str] = {}
    cite: Listed[CiteKey] | None = None


class TableConfig(Settings):
    rows: Names
    columns: Listed[str] = ()
    experiments: Listed[str] = ()
    caption: str | None = None
    ticks: dict[str, str] = {}
    baseline: str | None = None
    differences: Listed[str] = ()
    correction: Literal["none", "bonferroni"] = "none"

    @model_validator(mode="after")
    def _has_numbers(self) -> Self:
        if bool(self.baseline) != bool(self.differences):
            raise ValueError("give both a baseline and the columns to take differences in, or neither")
        if not (self.columns or self.differences):
            raise ValueError('give its columns, as in columns = ["sa", "aa", "time"]')
        if self.correction != "none" and not self.differences:
            raise ValueError("a correction needs differences: add them with a baseline, or remove it")
        return self


class FigureConfig(Settings):
    kind: str
    rows: Names
    experiment: str | None = None
    caption: str | None = None
    highlight: str | None = None


class Curves(FigureConfig):
    value: str = "robust"
    against: Literal["epoch", "time", "cost"] = "epoch"


class Sweep(FigureConfig):
    key: str
    values: Annotated[Listed[str | bool | int | float], Field(min_length=2, max_length=MAX_TABLES)]
    column: str
    label: str | None = None


class Scatter(FigureConfig):
    """A score against time or against cost, as its `kind` says."""

    column: str


FIGURES: dict[str, type[FigureConfig]] = {
    "overfitting": FigureConfig,
    "curves": Curves,
    "sweep": Sweep,
    "time": Scatter,
    "cost": Scatter,
}


class Common(Settings):
    """The keys at the top of the file. Its sections are checked one by one, so that an error names its own."""

    plugins: Listed[str] = ()
    seeds: Listed[Seed] = ()
    highlight: str | None = None
    decimals: Annotated[int, Field(ge=0, le=4)] = 2
    cite: bool = False
    private: Listed[str] = ()
    harmless: Listed[str] = ()
    headings: dict[str, str] = {}
    appendices: dict[str, str] = {}
    experiments: dict[str, Any] = {}
    rows: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    figures: dict[str, Any] = {}


@dataclass(frozen=True)
class PaperConfig:
    file: Path
    common: Common
    experiments: dict[str, Experiment]
    rows: dict[str, NamedRow]
    tables: dict[str, TableConfig]
    figures: dict[str, FigureConfig]

    @property
    def folder(self) -> Path:
        """The folder that the file's paths are relative to."""
        return self.file.resolve().parent

    def experiments_of(self, table: TableConfig) -> list[str]:
        """Return the experiments of a table, which are all unless it names some."""
        return list(dict.fromkeys(table.experiments or self.experiments))

    def experiment_of(self, figure: FigureConfig) -> str:
        """Return the experiment of a figure, which is the first unless it names one."""
        return figure.experiment or next(iter(self.experiments))

    def grid_name(self, name: str, experiment: str | None, seen: tuple[str, ...] = ()) -> str | None:
        """Return a row as `--grid` takes it, or None if the experiment is to be without it.

        `name` may start with one of the author's own names, as in ours+qub-static@noise=0. With no
        experiment, the row is as it is before any tuning.
        """
        key, objective, changes = self._split(name, seen)
        if key in seen or key not in self.rows:
            return name
        named = self.rows[key]
        meaning = named.tuned.get(experiment or "", named.row or key)
        base = None if meaning == ABSENT else self.grid_name(meaning, experiment, (*seen, key))
        if base is None:
            return None
        head, _, own_changes = base.partition("@")
        if objective:
            head = f"{head.partition('+')[0]}+{objective}"
        return "@".join(filter(None, [head, own_changes, changes]))

    def title(self, name: str) -> str | None:
        """Return the author's title for a row, with what is added to their name for it, or None if they gave none."""
        key, objective, changes = self._split(name, ())
        title = self.rows[key].title if key in self.rows else None
        if title and objective:
            title += f" + {objective.replace('qub', 'QUB')}"
        # A variant is named in words, and also where the protocol chooses it.
        typed = [change for change in changes.split("@") if change and not change.startswith("variant=")]
        if title and typed:
            title += f" ({', '.join(typed)})"
        return title

    def cite_keys(self, name: str, seen: tuple[str, ...] = ()) -> tuple[str, ...] | None:
        """Return the author's keys to cite for a row or for one that it stands for, or None if they gave none."""
        key, _, _ = self._split(name, seen)
        if key in seen or key not in self.rows:
            return None
        named = self.rows[key]
        return self.cite_keys(named.row or key, (*seen, key)) if named.cite is None else named.cite

    def _split(self, name: str, seen: tuple[str, ...]) -> tuple[str, str, str]:
        """Return the longest start of `name` that may be the author's own, then the objective and the settings."""
        head, _, changes = name.partition("@")
        method, _, objective = head.partition("+")
        for parts in ((name, "", ""), (head, "", changes)):
            if parts[0] in self.rows and parts[0] not in seen:
                return parts
        return method, objective, changes


def read_config(file: Path) -> PaperConfig:
    """Return the checked contents of a paper's file."""
    values = read_toml(file)
    try:
        common = validate(Common, values)
        rows = {key: {"title": row} if isinstance(row, str) else row for key, row in common.rows.items()}
        config = PaperConfig(
            file,
            common,
            {key: _section(Experiment, each, f"experiments.{key}") for key, each in common.experiments.items()},
            {key: _section(NamedRow, each, f"rows.{key}") for key, each in rows.items()},
            {key: _section(TableConfig, each, f"tables.{key}") for key, each in common.tables.items()},
            {key: _figure(each, f"figures.{key}") for key, each in common.figures.items()},
        )
        _check_names(config)
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    return config


def _section(kind: type[S], values: object, name: str) -> S:
    if not isinstance(values, Mapping):
        raise BadInput(f"{name} must be a section: start it with a line such as [{name.partition('.')[0]}.NAME]")
    for key in values.keys() - kind.model_fields.keys():
        raise BadInput(f"[{name}] has an {unknown_name_error('key', key, kind.model_fields)}")
    for key, field in kind.model_fields.items():
        if field.is_required() and key not in values:
            raise BadInput(f"[{name}] has no {key}: add it")
    return validate(kind, values, f"{name}.")


def _figure(values: object, name: str) -> FigureConfig:
    kind = str(values.get("kind", "")) if isinstance(values, Mapping) else "curves"
    if kind not in FIGURES:
        raise BadInput(f"[{name}] has an {unknown_name_error('kind', kind, FIGURES)}")
    return _section(FIGURES[kind], values, name)


def _check_names(config: PaperConfig) -> None:
    if not config.experiments:
        raise BadInput('it has no experiment: add a section such as [experiments.main], with protocol = "cifar10"')
    if not (config.tables or config.figures):
        raise BadInput("it has no table and no figure: add a section such as [tables.main]")
    for names in (config.tables, config.figures, config.common.appendices):
        for name in names:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,60}", name) or [*map(str.lower, names)].count(name.lower()) > 1:
                raise BadInput(f"{name!r} cannot name a file and a label of its own: use letters, digits and hyphens")
    for name, path in config.common.appendices.items():
        if not path.endswith(".tex"):
            raise BadInput(f"appendices.{name} is {path!r}: give the path of a .tex file")
    used = [name for table in config.tables.values() for name in table.experiments]
    used += [config.experiment_of(figure) for figure in config.figures.values()]
    used += [name for row in config.rows.values() for name in row.tuned]
    for name in used:
        if name not in config.experiments:
            raise unknown_name_error("experiment", name, config.experiments)
