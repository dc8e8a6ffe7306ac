"""Finding the runs that a paper asks for. A run is found by what it is, never by its name or its latest launch."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from bench.core.config import Norm
from bench.core.errors import BadInput, unknown
from bench.core.formatting import as_typed
from bench.core.hashing import digest
from bench.core.parsing import flattened
from bench.core.references import distinct_names, is_file_reference
from bench.plan.adoption import as_stored
from bench.planning.grid import LEAVE_OUT, choose_rows, is_group, is_row_key, registered_rows, swept_setting
from bench.planning.measurements import plan_measurements
from bench.planning.planner import make_plan
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, anchored, is_packaged, load_protocol, locate
from bench.planning.rows import check_row_settings, resolve_row
from bench.planning.sweep import check_sweeps
from bench.plugins.code_hash import code_hash, file_of
from bench.plugins.importer import UserFunction
from bench.plugins.registry import load_methods, read_plugins
from bench.plugins.sources import UserCode
from bench.records.columns import CLEAN, DIAGNOSTICS, MIN_AUTOATTACK_CLASSES, canonical_attack
from bench.records.run_folder import leaderboard_name
from bench.records.specs import Row, Spec
from bench.reporting.leaderboard.board import Board, BoardRow
from bench.reporting.leaderboard.collect import Run, Runs
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.finder import Finder
from bench.reporting.paper.queries import DERIVED, Launch, Query, QueryResult

EXTERNAL = "external:"


class ResultIndex:
    """The records in some results folders, which answer the questions of one paper."""

    def __init__(self, outline: PaperConfig, results: Sequence[Path], data: Path) -> None:
        self.outline = outline
        self.plugin_files = [outline.folder / Path(file).expanduser() for file in outline.common.plugins]
        self.plugins = read_plugins(self.plugin_files)
        self._registry = load_methods(self.plugins)
        self._known = registered_rows(self._registry)
        self._results = results
        self._data = data
        self._finder = Finder(results)
        self.answer = cache(self._answer)

    def rows(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the author's names of rows, with a pattern such as n-fgsm* replaced by all that it matches."""
        rows: list[str] = []
        for name in names:
            head, at, changes = name.partition("@")
            if name.startswith(LEAVE_OUT):
                unwanted = self.rows([name.removeprefix(LEAVE_OUT)])
                rows = [row for row in rows if not {row, row.partition("@")[0]} & set(unwanted)]
            elif name not in self.outline.rows and is_group(head, self._known):
                choices = [choice for norm in self._norms for choice in choose_rows(head, [], self._known, 1, norm)]
                rows += [choice.name + at + changes for choice in choices]
            else:
                rows.append(name)
        return tuple(dict.fromkeys(rows))

    @cached_property
    def _norms(self) -> list[Norm]:
        """The norms of the paper's experiments."""
        protocols = [
            load_protocol(locate(each.protocol, self.outline.folder), self._assignments(flattened(each.set)))
            for each in self.outline.experiments.values()
        ]
        return list(dict.fromkeys(protocol.settings.threat.norm for protocol in protocols))

    def method_files(self, answers: Sequence[QueryResult]) -> set[Path]:
        """Return the files that define the methods of the answers' rows."""
        methods = {entry.row.method for answer in answers for entry in answer.present.values()}
        return {file_of(self._registry[name].method) for name in methods & self._registry.keys()}

    def _answer(self, question: Query) -> QueryResult:
        experiment = self.outline.experiments[question.experiment]
        assignments = self._assignments(flattened(experiment.set))
        swept = None
        if question.swept and not is_row_key(question.swept[0]):
            key, value = question.swept
            check_sweeps({key: [value]})
            swept = key, str(anchored({key: value}, self.outline.folder)[key])
        seeds = experiment.seeds or self.outline.common.seeds
        chosen = [*(["=".join(swept)] if swept else []), *([f"seeds={as_typed(seeds)}"] if seeds else [])]
        file = locate(experiment.protocol, self.outline.folder)
        protocol = load_protocol(file, [*assignments, *chosen])
        check_row_settings(protocol, self._known)
        seeds = tuple(dict.fromkeys(protocol.settings.seeds))

        scores = {typed: self._score(typed) for typed in (CLEAN, *question.columns) if typed not in DERIVED}
        attacks = [canonical_attack(name, MIN_AUTOATTACK_CLASSES) for name in protocol.settings.eval.attacks]
        references = distinct_names(filter(is_file_reference, [*attacks, *scores.values()]))
        columns = {typed: references.get(name, name) for typed, name in scores.items()}
        names = {name: self._grid_name(name, question, protocol) for name in question.rows}
        rows = {name: self._resolved(text, protocol) for name, text in names.items() if text}
        where: dict[str, Any] = {"plugins": self.plugin_files, "data": self._data, "results": self._results[0]}
        plan = partial(make_plan, file, "no-at", assignments=[*assignments, *chosen, "eval.attacks=none"], **where)
        table = self._finder.table(question, protocol, plan)
        board = _board(table, protocol, rows, [*attacks, *scores.values()], columns) if table else None
        entries = {name: _entry(board, rows[name]) if name in rows else None for name in names}

        launches = []
        for name, row in rows.items():
            entry = entries[name]
            results = entry.results if entry else []
            is_scored = all(column in result.scores for result in results for column in columns.values())
            if isinstance(row, str):
                _check_external(row, entry is not None and is_scored, table)
                continue
            codes = {training.code for training in entry.trainings} if entry else set()
            homes = {result.spec.seed: result.folder.table.parent for result in results}
            launches.append(
                Launch(
                    protocol=file.stem if is_packaged(file) else str(file),
                    # A row's name has its own settings.
                    assignments=tuple(each for each in assignments if not each.startswith(ROW_PREFIX)),
                    swept=swept,
                    seeds=seeds,
                    row=row.name,
                    scores=frozenset(scores.values()) - {CLEAN},
                    is_done=is_scored and entry is not None and len(entry.trainings) == len(seeds),
                    is_outdated=not codes <= {code_hash(self._registry[row.method].method)},
                    homes=tuple(map(homes.get, seeds)),
                )
            )
        titles = {name: self._title(name, rows.get(name), entries[name]) for name in names}
        settings = {name: row.settings for name, row in rows.items() if isinstance(row, Row)}
        files = _own_files(protocol, [protocol.settings.model.name, *references])
        return QueryResult(question, protocol, board, entries, titles, settings, columns, launches, files)

    def _assignments(self, values: dict[str, object]) -> tuple[str, ...]:
        return tuple(f"{key}={as_typed(value)}" for key, value in anchored(values, self.outline.folder).items())

    def _score(self, typed: str) -> str:
        """Return a column as `eval.attacks` or `eval.diagnostics` takes it."""
        if is_file_reference(typed):
            return str(self.outline.folder / Path(typed).expanduser())
        if typed in DIAGNOSTICS:
            return typed
        try:
            return canonical_attack(typed, MIN_AUTOATTACK_CLASSES)
        except BadInput as error:
            raise BadInput(f"{error} (a column may also be {', '.join(DERIVED)})") from None

    def _grid_name(self, name: str, question: Query, protocol: LoadedProtocol) -> str | None:
        """Return a row as `--grid` takes it, with the value of a swept key that is its own."""
        text = self.outline.grid_name(name, question.experiment)
        if text is None or text.startswith(EXTERNAL) or not question.swept:
            return text
        key, value = question.swept
        setting = swept_setting(key, choose_rows(text, [], self._known, 1, protocol.settings.threat.norm)[0])
        return f"{text}@{setting}={value}" if setting else text

    def _resolved(self, text: str, protocol: LoadedProtocol) -> Row | str:
        """Return the row that a launch would train, or for an external checkpoint, its name."""
        if text.startswith(EXTERNAL):
            return text
        head = text.partition("@")[0].partition("+")[0]
        if head not in self._registry and not is_group(head, self._known):
            error = unknown("row", head, [*self.outline.rows, *self._known])
            raise BadInput(f"{error} (a plug-in's file goes in the list `plugins`)")
        choices = choose_rows(text, [], self._known, 1, protocol.settings.threat.norm)
        if len(choices) > 1:
            raise BadInput(f"{text} is {len(choices)} rows, so it cannot have one name: give each its own")
        return resolve_row(choices[0], protocol)

    def _title(self, name: str, row: Row | str | None, entry: BoardRow | None) -> str:
        if title := self.outline.title(name):
            return title
        if isinstance(row, Row):
            # Without the settings that it is tuned to, or swept over, which differ from one experiment to the next.
            typed = (self.outline.grid_name(name, None) or name).partition("@")[2].replace("@", ", ")
            title = row.title.rpartition(" (")[0] if row.own else row.title
            return f"{title} ({typed})" if typed else title
        return entry.row.title if entry else name


def _board(
    table: Runs, protocol: LoadedProtocol, rows: dict[str, Row | str], scores: list[str], shown: dict[str, str]
) -> Board | None:
    """Return the board of these rows. It has the protocol's columns besides those `shown`, for their alarms."""
    settings = protocol.settings
    facts = table.runs[0].spec.data
    wanted = {
        "attacks": [name for name in scores if name not in DIAGNOSTICS],
        "diagnostics": [name for name in scores if name in DIAGNOSTICS],
    }
    images = facts.test_images if settings.eval.split == "test" else settings.select.held_out
    planned, files = plan_measurements(settings.eval.model_copy(update=wanted), settings.threat, images, facts.classes)
    measurements = as_stored(planned, files, table.runs[0].folder.table)
    runs = {run.spec.id: run for row in rows.values() for run in _runs_of(row, table, settings.seeds)}
    if not runs:
        return None
    view = leaderboard_name(measurements[0], table.runs[0].spec)
    return table.board(view, list(runs.values()), {each.name: each for each in measurements}, shown.values())


def _runs_of(row: Row | str, table: Runs, seeds: Sequence[int]) -> list[Run]:
    if isinstance(row, str):
        named = [run for run in table.runs if run.spec.external and run.spec.row.name == row]
        return sorted(named, key=lambda run: run.launched)[-1:]
    return [run for run in table.runs if run.spec.seed in seeds and _is_of(run.spec, row)]


def _is_of(spec: Spec, row: Row | str) -> bool:
    if isinstance(row, str):
        return spec.row.name == row
    return digest(spec.row_identity) == digest(row.identity)


def _entry(board: Board | None, row: Row | str) -> BoardRow | None:
    entries = board.entries if board else []
    return next((entry for entry in entries if _is_of(entry.results[0].spec, row)), None)


def _check_external(name: str, is_scored: bool, table: Runs | None) -> None:
    if not is_scored:
        known = sorted({run.spec.row.name for run in table.runs if run.spec.external}) if table else []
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
