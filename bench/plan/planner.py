"""From what the user asked for to run specs. Everything is checked here, before any work, and nothing is written."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from bench.common.console import say
from bench.common.errors import BadInput
from bench.common.hashing import code_digest
from bench.common.notation import count
from bench.common.usercode import names_file, split_reference, without_folder
from bench.data.dataset import training_size
from bench.data.sources import Source
from bench.models.zoo import build_model, check_model
from bench.plan.grid import Choice, choose_rows, registered_rows
from bench.plan.measurements import plan_measurements
from bench.plan.protocol import LoadedProtocol, load_protocol
from bench.plan.rows import check_row_settings, resolve_row
from bench.plugins.build import build_method
from bench.plugins.identity import code_hash
from bench.plugins.registry import Registry, load_methods
from bench.schema.alarms import short_reach
from bench.schema.published import table1
from bench.schema.records import DataFacts, Measurement, Row, Spec, slug, table_id
from bench.schema.settings import Recipe
from bench.schema.storage import Unreadable
from bench.store.runs import RunFolder, run_paths
from methods import Method

PAPER_PROTOCOL = "cifar10"
# How a run is computed, not what it computes.
EXECUTION_KEYS = {"train": {"precision", "compile", "threads"}}


@dataclass(frozen=True)
class Plan:
    protocol: LoadedProtocol
    source: Source
    table: Path
    specs: list[Spec]
    measurements: list[Measurement]
    plugins: list[Path]
    attack_files: dict[str, str]
    registry: Registry

    @property
    def model_file(self) -> Path | None:
        name = self.protocol.settings.model.name
        return split_reference(name)[0] if names_file(name) else None

    def network(self) -> nn.Module:
        """Return a new instance of the protocol's network, on the CPU."""
        facts = self.specs[0].data
        return build_model(self.protocol.settings.model, facts.shape, facts.classes)

    def method(self, spec: Spec) -> Method:
        """Return a new instance of a run's method."""
        return build_method(self.registry[spec.row.method], spec.row)

    def code(self, spec: Spec) -> str:
        """Return the hash of the code that would train a run now."""
        return code_hash(self.registry[spec.row.method].method)

    @property
    def rows(self) -> list[Spec]:
        """One run of each row."""
        return [spec for spec in self.specs if spec.seed == self.specs[0].seed]

    def folder(self, spec: Spec) -> RunFolder:
        return RunFolder(self._existing.get(spec.id) or RunFolder.of(spec, self.table).path)

    @cached_property
    def _existing(self) -> dict[str, Path]:
        return run_paths(self.table)


def make_plan(
    protocol: str | Path,
    grid: str,
    *,
    assignments: Sequence[str] = (),
    sweeps: Sequence[str] = (),
    plugins: Sequence[Path] = (),
    data: Path = Path("data"),
    results: Path = Path("results"),
    cache: bool = True,
) -> Plan:
    """Data that is still to be downloaded is planned from the catalogue: plan again once it is there."""
    loaded = load_protocol(protocol, assignments)
    settings, seeds = loaded.settings, list(dict.fromkeys(loaded.settings.seeds))
    registry = load_methods(plugins)
    known = registered_rows(registry)
    check_row_settings(loaded, known)
    choices = choose_rows(grid, sweeps, known, len(seeds))
    rows = {row.name: row for row in (resolve_row(choice, loaded) for choice in choices)}
    if any(path.exists() and not path.is_dir() for path in (results, *results.parents)):
        raise BadInput(f"{results} is not a folder: choose another --results")

    source = Source.find(settings.data.name, data)
    facts = source.load(cache=cache).facts if source.is_present else source.expected_facts()
    training_size(facts, settings)
    images = facts.test_images if settings.eval.split == "test" else settings.select.held_out
    measurements, attack_files = plan_measurements(settings.eval, settings.threat.eps, images, facts.classes)
    model = settings.model.name
    check_model(build_model(settings.model, facts.shape, facts.classes), model, facts.shape, facts.classes)

    shared = _as_recorded(settings.recipe, source, facts)
    code = code_digest(split_reference(model)[0]) if names_file(model) else None
    published = _published_rows(shared, known)
    specs = [
        Spec(
            protocol=loaded.name,
            row=row,
            seed=seed,
            shared=shared,
            data=facts,
            model_code=code,
            as_published=row.name in published and row.changes == published[row.name].changes,
        )
        for seed in seeds
        for row in rows.values()
    ]
    table = _table_folder(results.absolute(), loaded, table_id(shared, facts, code))
    plugin_files = [path.absolute() for path in plugins]
    return Plan(loaded, source, table, specs, measurements, plugin_files, attack_files, registry)


def with_data(make: Callable[[], Plan], plan: Plan | None = None) -> Plan:
    """A plan whose data is there: if it has to be downloaded first, the plan is made again."""
    plan = plan or make()
    if plan.source.is_present:
        return plan
    plan.source.fetch()
    return make()


def warn_of_caveats(plan: Plan) -> None:
    """Reasons to think again, which stop nothing."""
    found = list(_row_caveats(plan))
    settings, facts = plan.protocol.settings, plan.specs[0].data
    updates = settings.train.epochs * math.ceil(training_size(facts, settings) / settings.train.batch_size)
    if (left := settings.train.weight_averaging**updates) > 0.01:
        found.append(
            f"After {updates:,} updates the initial weights still make up {left:.0%} of the average. "
            "Lower train.weight_averaging for so short a schedule."
        )
    found += [
        f"{alarm}. Raise eval.pgd_step, or take more steps." for m in plan.measurements if (alarm := short_reach(m))
    ]
    for caveat in dict.fromkeys([*found, *_done_elsewhere(plan)]):
        say(f"warning: {caveat}")


def _row_caveats(plan: Plan) -> Iterator[str]:
    caveats = {spec.row.name: spec.row.caveat for spec in plan.specs if spec.row.caveat}
    for caveat in dict.fromkeys(caveats.values()):
        first, *others = (name for name in caveats if caveats[name] == caveat)
        yield f"{first} and {count(len(others), 'more row')}: {caveat}" if others else f"{first}: {caveat}"


def _done_elsewhere(plan: Plan) -> Iterator[str]:
    """A protocol file under a new name gets a new folder, even if it only adds a row to an old one."""
    wanted = {spec.id for spec in plan.specs if not plan.folder(spec).training_file.exists()}
    for table in sorted(plan.table.parent.glob("*/")):
        found = [RunFolder(path) for key, path in run_paths(table).items() if key in wanted]
        if same := [run for run in found if run.training_file.exists()]:
            yield (
                f"{table} already has {count(len(same), 'run')} that this would train again. To use that folder, "
                f"name your protocol file {same[0].spec.protocol}.toml."
            )


def _as_recorded(recipe: Recipe, source: Source, facts: DataFacts) -> Recipe:
    """Without paths, and without a subset that is the whole."""
    whole = (recipe.data.train_size or math.inf) >= facts.train_images - recipe.select.held_out
    data = recipe.data.model_copy(update={"name": source.name} | ({"train_size": None} if whole else {}))
    model = recipe.model.model_copy(update={"name": without_folder(recipe.model.name)})
    return recipe.model_copy(update={"data": data, "model": model})


def _published_rows(recipe: Recipe, known: dict[str, Choice]) -> dict[str, Row]:
    """Table 1's rows, if this is its recipe."""
    paper = load_protocol(PAPER_PROTOCOL)
    if recipe.model_dump(exclude=EXECUTION_KEYS) != paper.settings.recipe.model_dump(exclude=EXECUTION_KEYS):
        return {}
    return {name: resolve_row(known[name], paper) for name in table1() if name in known}


def _table_folder(results: Path, protocol: LoadedProtocol, identity: str) -> Path:
    """NAME, unless --set changed the recipe or NAME holds runs under other settings: then NAME-HASH."""
    plain = results / slug(protocol.name)
    hashed = results / f"{plain.name}-{identity}"
    holder = _identity_in(plain)
    is_free = holder is None and not protocol.changed and not hashed.exists()
    return plain if is_free or holder == identity else hashed


def _identity_in(table: Path) -> str | None:
    for file in table.glob("runs/*/spec.json"):
        with suppress(Unreadable):
            return RunFolder(file.parent).spec.table_id
    return None
