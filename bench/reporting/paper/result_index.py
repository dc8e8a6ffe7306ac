"""Finding the runs that a paper asks for. Runs are matched by settings, never by name or by latest launch."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from bench.core.config import Norm, variant_title
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_for_set_flag
from bench.core.hashing import short_hash
from bench.core.parsing import flatten_dict
from bench.core.references import distinct_names, is_file_reference
from bench.planning.grid import LEAVE_OUT, choose_rows, is_group, is_row_key, registered_rows, swept_setting
from bench.planning.measurements import plan_measurements
from bench.planning.planner import make_plan
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, find_protocol, is_packaged, load_protocol, resolve_paths
from bench.planning.rows import check_row_settings, refuse_tuning_seed, resolve_row
from bench.planning.sweep import check_sweeps
from bench.plugins.code_hash import code_hash, file_of
from bench.plugins.importer import UserFunction
from bench.plugins.registry import load_methods, read_plugins
from bench.plugins.sources import UserCode
from bench.records.columns import CLEAN, DIAGNOSTICS, MIN_AUTOATTACK_CLASSES, canonical_attack
from bench.records.run_folder import leaderboard_name
from bench.records.specs import Row, Spec
from bench.reporting.leaderboard.board import Board, BoardRow
from bench.reporting.leaderboard.collect import ExperimentRuns, Run
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.finder import ExperimentFinder
from bench.reporting.paper.queries import DERIVED, LAST, Launch, Query, QueryResult

EXTERNAL = "external:"


class ResultIndex:
    """Looks up one paper's queries in some results folders."""

    def __init__(self, config: PaperConfig, results: Sequence[Path], data: Path) -> None:
        self.config = config
        self.plugin_files = [config.folder / Path(file).expanduser() for file in config.common.plugins]
        self.plugins = read_plugins(self.plugin_files)
        self._registry = load_methods(self.plugins)
        self._known = registered_rows(self._registry)
        self._results = results
        self._data = data
        self.finder = ExperimentFinder(results)
        self.lookup = cache(self._lookup)

    def rows(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the author's names of rows, with a pattern such as n-fgsm* replaced by all that it matches."""
        rows: list[str] = []
        for name in names:
            head, at, changes = name.partition("@")
            if name.startswith(LEAVE_OUT):
                unwanted = self.rows([name.removeprefix(LEAVE_OUT)])
                rows = [row for row in rows if not {row, row.partition("@")[0]} & set(unwanted)]
            elif name not in self.config.rows and is_group(head, self._known):
                choices = [choice for norm in self._norms for choice in choose_rows(head, [], self._known, 1, norm)]
                rows += [choice.name + at + changes for choice in choices]
            else:
                rows.append(name)
        return tuple(dict.fromkeys(rows))

    @cached_property
    def _norms(self) -> list[Norm]:
        """The norms of the paper's experiments."""
        protocols = [
            load_protocol(find_protocol(each.protocol, self.config.folder), self._assignments(flatten_dict(each.set)))
            for each in self.config.experiments.values()
        ]
        return list(dict.fromkeys(protocol.settings.threat.norm for protocol in protocols))

    def method_files(self, query_results: Sequence[QueryResult]) -> set[Path]:
        """Return the files that define the methods of the results' rows."""
        methods = {board_row.config.key for result in query_results for board_row in result.present.values()}
        return {file_of(self._registry[name].method) for name in methods & self._registry.keys()}

    def _lookup(self, query: Query) -> QueryResult:
        experiment = self.config.experiments[query.experiment]
        checkpoint = {"eval.checkpoint": "last"} if query.last else {}
        assignments = self._assignments(flatten_dict(experiment.set) | checkpoint)
        swept = None
        if query.swept and not is_row_key(query.swept[0]):
            key, value = query.swept
            check_sweeps({key: [value]})
            swept = key, str(resolve_paths({key: value}, self.config.folder)[key])
        seeds = experiment.seeds or self.config.common.seeds
        chosen = [*(["=".join(swept)] if swept else []), *([f"seeds={format_for_set_flag(seeds)}"] if seeds else [])]
        file = find_protocol(experiment.protocol, self.config.folder)
        protocol = load_protocol(file, [*assignments, *chosen])
        check_row_settings(protocol, self._known)
        seeds = tuple(dict.fromkeys(protocol.settings.seeds))

        scores = {typed: self._score(typed) for typed in (CLEAN, *query.columns) if typed not in DERIVED}
        attacks = [canonical_attack(name, MIN_AUTOATTACK_CLASSES) for name in protocol.settings.eval.attacks]
        references = distinct_names(filter(is_file_reference, [*attacks, *scores.values()]))
        columns = {typed: references.get(name, name) for typed, name in scores.items()}
        names = {name: self._grid_name(name, query, protocol) for name in query.rows}
        rows = {name: self._resolved(text, protocol) for name, text in names.items() if text}
        paths: dict[str, Any] = {"plugins": self.plugin_files, "data": self._data, "results": self._results[0]}
        plan = partial(make_plan, file, "no-at", assignments=[*assignments, *chosen, "eval.attacks=none"], **paths)
        found = self.finder.find(query, protocol, plan)
        board = _board(found, protocol, rows, [*attacks, *scores.values()], columns.values()) if found else None
        board_rows = {name: _board_row(board, rows[name]) if name in rows else None for name in names}

        launches = []
        for name, row in rows.items():
            board_row = board_rows[name]
            results = board_row.results if board_row else []
            is_scored = all(column in run.scores for run in results for column in columns.values())
            if isinstance(row, str):
                _check_external(row, board_row is not None and is_scored, found)
                continue
            codes = {training.code for training in board_row.trainings} if board_row else set()
            results_dirs = {run.spec.seed: run.folder.experiment_dir.parent for run in results}
            launches.append(
                Launch(
                    protocol=file.stem if is_packaged(file) else str(file),
                    # A row's name has its own settings.
                    assignments=tuple(each for each in assignments if not each.startswith(ROW_PREFIX)),
                    swept=swept,
                    seeds=seeds,
                    row=row.name,
                    scores=frozenset(scores.values()) - {CLEAN},
                    is_done=is_scored and board_row is not None and len(board_row.trainings) == len(seeds),
                    is_outdated=not codes <= {code_hash(self._registry[row.key].method)},
                    results_dirs=tuple(map(results_dirs.get, seeds)),
                )
            )
        own_rows = {name: row for name, row in rows.items() if isinstance(row, Row)}
        refuse_tuning_seed(own_rows.values(), seeds)
        labels = {name: variant_title(row.variant) for name, row in own_rows.items() if row.variant}
        return QueryResult(
            config=self.config,
            query=query,
            protocol=protocol,
            board=board,
            board_rows=board_rows,
            titles={name: self._title(name, rows.get(name), board_rows[name], labels.get(name, "")) for name in names},
            bare_titles={name: self._title(name, rows.get(name), board_rows[name], "") for name in names},
            rows=own_rows,
            columns=columns,
            launches=launches,
            files=_own_files(protocol, [protocol.settings.model.name, *references]),
        )

    def _assignments(self, values: dict[str, object]) -> tuple[str, ...]:
        return tuple(
            f"{key}={format_for_set_flag(value)}" for key, value in resolve_paths(values, self.config.folder).items()
        )

    def _score(self, typed: str) -> str:
        """Return a column as `eval.attacks` or `eval.diagnostics` takes it."""
        if is_file_reference(typed):
            return str(self.config.folder / Path(typed).expanduser())
        if typed in DIAGNOSTICS:
            return typed
        try:
            return canonical_attack(typed, MIN_AUTOATTACK_CLASSES)
        except BadInput as error:
            raise BadInput(f"{error} (a column may also be {', '.join(DERIVED)}, or end in {LAST})") from None

    def _grid_name(self, name: str, query: Query, protocol: LoadedProtocol) -> str | None:
        """Return a row as `--grid` takes it, with the value of a swept key that is its own."""
        text = self.config.grid_name(name, query.experiment)
        if text and text.startswith(EXTERNAL):
            return None if query.last else text  # it is one checkpoint, which has no last one beside it
        if text is None or not query.swept:
            return text
        key, value = query.swept
        setting = swept_setting(key, choose_rows(text, [], self._known, 1, protocol.settings.threat.norm)[0])
        return f"{text}@{setting}={value}" if setting else text

    def _resolved(self, text: str, protocol: LoadedProtocol) -> Row | str:
        """Return the row that a launch would train, or for an external checkpoint, its name."""
        if text.startswith(EXTERNAL):
            return text
        head = text.partition("@")[0].partition("+")[0]
        if head not in self._registry and not is_group(head, self._known):
            error = unknown_name_error("row", head, [*self.config.rows, *self._known])
            raise BadInput(f"{error} (a plug-in's file goes in the list `plugins`)")
        choices = choose_rows(text, [], self._known, 1, protocol.settings.threat.norm)
        if len(choices) > 1:
            raise BadInput(f"{text} is {len(choices)} rows, so it cannot have one name: give each its own")
        return resolve_row(choices[0], protocol)

    def _title(self, name: str, row: Row | str | None, board_row: BoardRow | None, label: str) -> str:
        """Return a row's title. `label` names its variant, and stands even after a title of the author's own."""
        if title := self.config.title(name):
            return title if label in title else f"{title} ({label})"
        if isinstance(row, Row):
            # Without the settings that it is tuned to, or swept over, which differ from one experiment to the next.
            _, *typed = (self.config.grid_name(name, None) or name).split("@")
            details = ", ".join(part for part in (label, *typed) if part and part != f"variant={row.variant}")
            title = row.title.rpartition(" (")[0] if row.own or row.variant else row.title
            return f"{title} ({details})" if details else title
        return board_row.title if board_row else name


def _board(
    found: ExperimentRuns, protocol: LoadedProtocol, rows: dict[str, Row | str], scores: list[str], shown: Iterable[str]
) -> Board | None:
    """Return the board of these rows. It has all of `scores`, since warnings compare those `shown` with the others."""
    settings = protocol.settings
    data = found.runs[0].spec.data
    wanted = {
        "attacks": [name for name in scores if name not in DIAGNOSTICS],
        "diagnostics": [name for name in scores if name in DIAGNOSTICS],
    }
    images = settings.for_data(data.train_images).scored_images(data.test_images)
    measurements, _ = plan_measurements(settings.eval.model_copy(update=wanted), settings.threat, images, data.classes)
    runs = {run.spec.id: run for row in rows.values() for run in _runs_of(row, found, settings.seeds)}
    if not runs:
        return None
    view = leaderboard_name(measurements[0], found.runs[0].spec)
    return found.board(view, list(runs.values()), {each.name: each for each in measurements}, shown)


def _runs_of(row: Row | str, found: ExperimentRuns, seeds: Sequence[int]) -> list[Run]:
    if isinstance(row, str):
        named = [run for run in found.runs if run.spec.external and run.spec.row.name == row]
        return sorted(named, key=lambda run: run.launched)[-1:]
    return [run for run in found.runs if run.spec.seed in seeds and _is_of(run.spec, row)]


def _is_of(spec: Spec, row: Row | str) -> bool:
    if isinstance(row, str):
        return spec.row.name == row
    if (spec.row.method, spec.row.objective) != (row.method, row.objective):  # which saves most of the hashing
        return False
    return short_hash(spec.row_identity) == short_hash(row.identity(spec.shared.threat.norm))


def _board_row(board: Board | None, row: Row | str) -> BoardRow | None:
    board_rows = board.rows if board else []
    return next((board_row for board_row in board_rows if _is_of(board_row.spec, row)), None)


def _check_external(name: str, is_scored: bool, found: ExperimentRuns | None) -> None:
    if not is_scored:
        known = sorted({run.spec.row.name for run in found.runs if run.spec.external}) if found else []
        raise BadInput(
            f"{name} is not scored in all its columns (the external rows are: {', '.join(known) or 'none'}): add it "
            f'with python -m bench.evaluate LIST.toml or --add-to, or leave it out there with tuned.EXPERIMENT = "none"'
        )


def _own_files(protocol: LoadedProtocol, references: Sequence[str]) -> list[Path]:
    code = [UserFunction.read(reference).code for reference in references if is_file_reference(reference)]
    return [file for file in protocol.files if not is_packaged(file)] + files_of(code)


def files_of(code: Sequence[UserCode]) -> list[Path]:
    """Return all the files that some code of the user's consists of."""
    return [module.file.resolve() for each in code for module in each.modules.values() if module.file.is_file()]
