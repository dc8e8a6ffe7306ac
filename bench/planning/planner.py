"""From what the user asked for to run specs. Everything is checked here, before any work, and nothing is written."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from bench.core.config import Model, Recipe, recorded_name
from bench.core.errors import BadInput
from bench.core.references import is_file_reference, without_folder
from bench.data.dataset import training_size
from bench.data.layouts import LAYOUTS
from bench.data.sources import DataSource
from bench.models.checkpoints.pretrained import Pretrained
from bench.models.checkpoints.reference import CheckpointRef
from bench.models.weights import load_partial
from bench.models.zoo import build_model, check_model
from bench.planning.budget import specs_with_lengths
from bench.planning.experiment_dir import find_experiment_dir
from bench.planning.grid import choose_rows, registered_rows
from bench.planning.inputs import (
    WeightsSource,
    check_batches,
    check_corruptions,
    find_file,
    find_leak,
    numbering_warning,
)
from bench.planning.measurements import plan_measurements
from bench.planning.protocol import LoadedProtocol, load_protocol
from bench.planning.rows import check_row_settings, marked_as_published, refuse_tuning_seed, resolve_row
from bench.plugins.code_hash import code_hash, hashed_modules
from bench.plugins.importer import UserFunction, modules_of, opened_on_import, refuse_clashes
from bench.plugins.opened_files import files_opened
from bench.plugins.registry import Registry, load_methods, read_plugins
from bench.plugins.sources import ModelSource, UserCode
from bench.records.run_folder import RunFolder, run_paths
from bench.records.scores import Measurement
from bench.records.specs import DataInfo, Spec, table_id
from bench.training.method_settings import build_method
from methods import Method


@dataclass(frozen=True)
class Plan:
    """A checked launch: a spec for each row and seed, what to measure of each, and the experiment's folder."""

    protocol: LoadedProtocol
    source: DataSource
    experiment_dir: Path
    specs: list[Spec]
    measurements: list[Measurement]
    plugins: list[UserCode]
    attack_files: dict[str, UserFunction]
    registry: Registry
    model_source: ModelSource | None  # of a user's model
    weights_source: WeightsSource | None  # of `model.weights`
    stop_after: int | None  # the epochs after which training pauses
    # What is wrong with the data. It is looked for only if a run is still to begin.
    leak: str | None
    data_warning: str | None

    @property
    def downloads(self) -> list[DataSource | Pretrained]:
        """What must be fetched before a launch. The plan is then made again, since runs are named by its content."""
        sources = [self.source, self.weights_source.pretrained if self.weights_source else None]
        return [source for source in sources if source and not source.is_present]

    def network(self) -> nn.Module:
        """Return a new instance of the protocol's network, on the CPU."""
        info = self.specs[0].data
        model = build_model(
            _model_settings(self.protocol.settings.model, self.weights_source), info.shape, info.classes
        )
        if self.weights_source and self.weights_source.fitted:
            load_partial(model, self.weights_source.fitted.weights)
        return model

    def method(self, spec: Spec) -> Method:
        """Return a new instance of a run's method."""
        return build_method(self.registry[spec.row.key], spec.row)

    def pause_epoch(self, spec: Spec) -> int | None:
        """Return the epoch after which a run pauses, or None if it trains to its end."""
        if self.stop_after is None:
            return None
        method = self.method(spec)
        passes = math.ceil(self.stop_after / method.replays)
        return passes * method.replays if passes < self.passes(spec) else None

    def passes(self, spec: Spec) -> float:
        """Return how many passes over the data a run makes."""
        method = self.method(spec)
        return spec.recipe.train.passes(method.replays, method.ends_with_partial_pass)

    def scoring_of(self, spec: Spec) -> tuple[CheckpointRef | None, list[Measurement]]:
        """Return a run's external checkpoint, if it has one, and what to measure of it."""
        return None, self.measurements

    def code(self, spec: Spec) -> str:
        """Return the hash of the code that would train a run now."""
        return code_hash(self.registry[spec.row.key].method)

    def method_source(self, spec: Spec) -> UserCode:
        """Return the code behind `code`, with all that it takes to register the method but installed libraries."""
        method = self.registry[spec.row.key].method
        own = method.__module__
        packages = "methods", own.partition(".")[0]
        hashed = {name: module for name, module in hashed_modules(method).items() if name.partition(".")[0] in packages}
        plugin = next((code for code in self.plugins if own in modules_of(code)), None)
        if plugin is None:
            return UserCode(main=own, modules=hashed)
        packaged = {name: module for name, module in hashed.items() if name not in modules_of(plugin)}
        return UserCode(main=plugin.main, modules=plugin.modules | packaged)

    @property
    def rows(self) -> list[Spec]:
        """One run of each row."""
        return [spec for spec in self.specs if spec.seed == self.specs[0].seed]

    def folder(self, spec: Spec) -> RunFolder:
        return RunFolder(self._existing.get(spec.id) or RunFolder.of(spec, self.experiment_dir).path)

    @cached_property
    def _existing(self) -> dict[str, Path]:
        return run_paths(self.experiment_dir)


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
    stop_after: int | None = None,
    trains: bool = True,
) -> Plan:
    """Return the plan for a grid under a protocol, or raise BadInput.

    Data that is still to be downloaded is planned from the catalogue: plan again once it is there.

    Args:
        protocol: The name of a packaged protocol, or a TOML file.
        grid: The text of `--grid`.
        assignments: The text of each `--set`, as KEY=VALUE.
        sweeps: The text of each `--sweep`, as KEY=A,B,C.
        plugins: Files that register further methods.
        data: The folder in which data sets are looked for.
        results: The folder that holds all experiments.
        cache: Whether a folder of image files may be given a cache of its decoded pixels.
        stop_after: The number of epochs after which training pauses. It changes no run's schedule or identity.
        trains: False for a plan that only scores external checkpoints, and so needs no training images.
    """
    loaded = load_protocol(protocol, assignments)
    settings = loaded.settings
    seeds = list(dict.fromkeys(loaded.settings.seeds))
    plugin_code = read_plugins(plugins)
    registry = load_methods(plugin_code)
    known = registered_rows(registry)
    check_row_settings(loaded, known)
    requested = choose_rows(grid, sweeps, known, len(seeds), settings.threat.norm)
    rows = {row.name: row for row in (resolve_row(row, loaded) for row in requested)}
    refuse_tuning_seed(rows.values(), seeds)
    if any(path.exists() and not path.is_dir() for path in (results, *results.parents)):
        raise BadInput(f"{results} is not a folder: choose another --results")

    source = DataSource.find(settings.data.name, data, settings.data.resize).read_as(settings.data)
    if settings.data.extra:
        source = replace(source, extra=find_file("data.extra", settings.data.extra, data))
    dataset = source.load(cache=cache) if source.is_present else None
    info = dataset.info if dataset else source.expected_info()
    extra = dataset.extra_info if dataset else None
    settings = settings.for_data(info.train_images)
    loaded = replace(loaded, settings=settings)
    if trains:
        if not info.train_images:
            raise BadInput(f"{source.path} has no training images, so it can only be scored on. {LAYOUTS}")
        training_size(info, settings)  # raises if no image is left to train on
    images = settings.scored_images(info.test_images)
    measurements, attack_files = plan_measurements(settings.eval, settings.threat, images, info.classes)
    if dataset:
        check_corruptions(dataset, measurements)
    weights_source = WeightsSource.of(settings.model, info, data, results)
    weights = weights_source.record if weights_source else None
    model = _checked_model(_model_settings(settings.model, weights_source), info)
    model_code = [model.code] if model else []
    refuse_clashes([*plugin_code, *model_code, *(attack.code for attack in attack_files.values())])

    shared = as_recorded(settings.recipe, source.name, info)
    code = model.hash if model else None
    specs = [
        Spec(
            protocol=loaded.name,
            row=row,
            seed=seed,
            shared=shared,
            data=info,
            starting_weights=weights,
            extra=extra,
            model_code=code,
            model_files=model.code.hash if model else None,
        )
        for seed in seeds
        for row in rows.values()
    ]
    specs = marked_as_published(specs, shared, known)
    for spec in specs[: len(rows)]:
        check_batches(spec, registry[spec.row.key].method)
    folder = find_experiment_dir(results.absolute(), loaded, table_id(shared, info, code, weights, extra))
    leak = data_warning = None
    launched = {key for key, path in run_paths(folder).items() if RunFolder(path).spec_file.exists()}
    if trains and dataset and any(spec.id not in launched for spec in specs):
        leak = find_leak(dataset, source, settings.recipe)
        data_warning = None if source.is_public else numbering_warning(dataset)
    plan = Plan(
        loaded,
        source,
        folder,
        specs,
        measurements,
        plugin_code,
        attack_files,
        registry,
        model,
        weights_source,
        stop_after,
        leak,
        data_warning,
    )
    has_budget = trains and any(spec.recipe.train.budget for spec in plan.rows)
    return replace(plan, specs=specs_with_lengths(plan)) if has_budget else plan


def download_missing(plans: Iterable[Plan]) -> bool:
    """Download the data and weights that the plans lack. Return whether there were any: if so, plan again."""
    missing = [source for plan in plans for source in plan.downloads]
    for source in missing:
        source.fetch()
    return bool(missing)


def with_data(make: Callable[[], Plan]) -> Plan:
    """Return `make()`, with its data and weights downloaded."""
    plan = make()
    return make() if download_missing([plan]) else plan


def as_recorded(recipe: Recipe, data_name: str, info: DataInfo) -> Recipe:
    """Return the recipe as a record holds it: without paths, and without settings that have no effect on this data."""
    recipe = recipe.for_data(info.train_images)
    available = info.train_images - recipe.select.not_trained_on
    data = recipe.data.model_copy(update={"name": data_name, "extra": recorded_name(recipe.data.extra)})
    if (recipe.data.train_size or math.inf) >= available:
        data = data.model_copy(update={"train_size": None})
    names = {"name": without_folder(recipe.model.name), "weights": recorded_name(recipe.model.weights)}
    model = recipe.model.model_copy(update=names)
    if data.resize:
        recipe = recipe.with_train({"crop_padding": 0})
    return recipe.model_copy(update={"data": data, "model": model})


def _model_settings(settings: Model, weights: WeightsSource | None) -> Model:
    return weights.record.applied_to(settings) if weights else settings


def _checked_model(settings: Model, info: DataInfo) -> ModelSource | None:
    """Refuse a model that does not fit the data. For a user's, return its code and the files that it loads."""

    def check() -> None:
        check_model(build_model(settings, info.shape, info.classes), settings.name, info.shape, info.classes)

    if not is_file_reference(settings.name):
        check()
        return None
    code = UserFunction.read(settings.name).code
    with files_opened() as files:
        check()
    return ModelSource.of(code, files | opened_on_import(code))
