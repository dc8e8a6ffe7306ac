"""Finding a protocol, following its `extends`, and applying `--set`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.core.config import PRETRAINED, Note, Protocol
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import split_list, without_quotes
from bench.core.parsing import flatten_dict, read_toml, unflatten_dict, validate
from bench.core.references import is_file_reference
from bench.data.catalog import CATALOG, published_list, short_name
from bench.planning.data_defaults import combine_layers, refuse_inherited_eps
from bench.planning.tuned import SEARCH_PREFIX, TUNING, Tuning

PACKAGED = Path(__file__).parent.parent / "protocols"
ROW_PREFIX = "methods."
NOTES = "notes"

# Settings by method or row: {"trades": {"beta": 3}, "free-at": {"train.lr": 0.04}}.
RowSettings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class RowConfig:
    """The per-row settings and notes in protocol files. Unlike those of `--set`, they do not change a row's name."""

    settings: RowSettings
    notes: list[Note]


@dataclass(frozen=True)
class LoadedProtocol:
    name: str
    settings: Protocol
    changed: bool  # whether --set altered the recipe
    from_files: RowConfig
    from_user_files: RowConfig = field(compare=False)  # the same, without the packaged files
    row_overrides: RowSettings  # from --set: these become part of a row's name
    layers: dict[Path, dict[str, Any]] = field(compare=False)  # the shared keys of each file, its own last
    typed: dict[str, Any] = field(compare=False)  # the shared keys of --set
    tunings: list[Tuning] = field(compare=False)  # of its own file first
    search: dict[str, Any] = field(compare=False)  # ranges for bench.tune, by the key that is searched
    typed_search: dict[str, Any] = field(compare=False)  # those of them that come from --set

    @property
    def files(self) -> list[Path]:
        """Its own file, then those that it extends."""
        return list(reversed(self.layers))

    @property
    def data_name(self) -> str:
        """The name by which methods choose their defaults. A folder of the user's goes by its last part."""
        return published_list(self.settings.data.classes) or short_name(self.settings.data.name)


def packaged_protocols() -> dict[str, Path]:
    """Return the file of each protocol that comes with fatbench, by name."""
    return {path.stem: path for path in sorted(PACKAGED.rglob("*.toml"))}


def load_protocol(name_or_file: str | Path, assignments: Sequence[str] = ()) -> LoadedProtocol:
    """Return a checked protocol, with the KEY=VALUE `assignments` of `--set` applied over its file."""
    path = find_protocol(str(name_or_file), Path())
    files = _read(path, [])
    assigned = dict(map(split_assignment, assignments))
    typed, row_overrides = _split_rows(assigned)
    own = [values for file, values in files.items() if not is_packaged(file)]
    layers = {file: _split_rows(_merged([values]))[0] for file, values in reversed(files.items())}
    try:
        original = validate(Protocol, unflatten_dict(combine_layers([*layers.values()])))
        from_files = _row_config(files.values())
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if (_merged(files.values()) | typed).get("model.weights") == PRETRAINED and "model.mean" not in _merged(own):
        # Pretrained weights come with their own standardisation, which replaces that of a packaged protocol.
        for layer in layers.values():
            layer.pop("model.mean", None)
            layer.pop("model.std", None)
    settings = validate(Protocol, unflatten_dict(combine_layers([*layers.values(), typed])))
    refuse_inherited_eps([*layers.values(), typed], settings)
    settings.refuse_unused_keys(typed)
    if settings.data.resize and "train.crop_padding" in typed and settings.train.crop_padding:
        raise BadInput("train.crop_padding has no effect with data.resize: leave it out")
    changed = settings.recipe != original.recipe
    return LoadedProtocol(
        name=path.stem,
        settings=settings,
        changed=changed,
        from_files=from_files,
        from_user_files=_row_config(own),
        row_overrides=row_overrides,
        layers=layers,
        typed=typed,
        tunings=_tunings(files, typed),
        search=_search_keys(_merged(files.values()) | assigned),
        typed_search=_search_keys(assigned),
    )


def split_assignment(assignment: str, unquote: Callable[[str], str] = without_quotes) -> tuple[str, str]:
    """Return the key and the value of KEY=VALUE."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals or not key:
        raise BadInput(f"{assignment!r} is not a setting: write KEY=VALUE, as in train.epochs=30")
    return key, unquote(value)


def is_packaged(file: Path) -> bool:
    """Return whether a protocol's file is one of fatbench's own."""
    return file.parent.resolve().is_relative_to(PACKAGED.resolve())


def find_protocol(name: str, folder: Path) -> Path:
    """Return the file of a packaged protocol, or that at a path which starts from `folder`."""
    packaged = packaged_protocols()
    if name in packaged:
        return packaged[name]
    path = folder / Path(name).expanduser()
    if path.is_file() or path.suffix or len(Path(name).parts) > 1:
        return path
    raise unknown_name_error("protocol", name, packaged)


def _read(path: Path, extended_by: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return the values of a file, and then those of each file that it extends."""
    if path.resolve() in extended_by:
        raise BadInput(f"{path} ends up extending itself: remove one `extends`")
    tables = read_toml(path)
    tuning = {TUNING: tables.pop(TUNING)} if TUNING in tables else {}  # its keys hold dots, so it is not flattened
    values = {"description": ""} | resolve_paths(flatten_dict(tables), path.parent) | tuning
    if "extends" not in values:
        return {path.resolve(): values}
    parent = find_protocol(str(values.pop("extends")), path.parent)
    return {path.resolve(): values} | _read(parent, [*extended_by, path.resolve()])


def _merged(files: Collection[dict[str, Any]]) -> dict[str, Any]:
    """Merge the files' values, except their notes and tunings. Earlier files win."""
    return {key: value for values in reversed([*files]) for key, value in values.items() if key not in (NOTES, TUNING)}


def _tunings(files: dict[Path, dict[str, Any]], typed: dict[str, Any]) -> list[Tuning]:
    """Return the files' tunings. `tuned = false` leaves out those that it comes after."""
    tunings = []
    later = typed
    for file, values in files.items():
        if TUNING in values and validate(Protocol, {"tuned": later.get("tuned", True)}).tuned:
            try:
                tunings.append(Tuning.of(values[TUNING], is_packaged(file), later))
            except BadInput as error:
                raise BadInput(f"{file}: {error}") from None
        later = values | later
    return tunings


def _search_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(SEARCH_PREFIX): value for key, value in values.items() if key.startswith(SEARCH_PREFIX)}


def _row_config(files: Collection[dict[str, Any]]) -> RowConfig:
    _, settings = _split_rows(_merged(files))
    notes = []
    for values in reversed([*files]):
        tables = values.get(NOTES, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise BadInput("write each note under [[notes]], with the keys methods and text")
        notes += [validate(Note, table, f"{NOTES}.") for table in tables]
    return RowConfig(settings, notes)


def resolve_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a protocol file's values with their relative paths resolved against `folder`, where the file is."""

    def anchor(name: Any, is_path: bool) -> Any:
        return str(folder / Path(name).expanduser()) if is_path else name

    data = values.get("data.name")
    model = values.get("model.name")
    attacks = values.get("eval.attacks")
    if isinstance(data, str) and data not in CATALOG:
        values["data.name"] = anchor(data, (folder / data).exists())
    if isinstance(model, str):
        values["model.name"] = anchor(model, is_file_reference(model))
    for key in ("data.extra", "model.weights"):
        if isinstance(name := values.get(key), str):
            values[key] = anchor(name, (folder / name).is_file())
    if isinstance(attacks, str) and is_file_reference(attacks):
        attacks = split_list(attacks)
    if isinstance(attacks, list):
        values["eval.attacks"] = [anchor(attack, is_file_reference(str(attack))) for attack in attacks]
    return values


def _split_rows(values: dict[str, Any]) -> tuple[dict[str, Any], RowSettings]:
    shared = {key: value for key, value in values.items() if not key.startswith((ROW_PREFIX, SEARCH_PREFIX))}
    rows: RowSettings = {}
    for key in values:
        if key.startswith(ROW_PREFIX):
            row, _, setting = key.removeprefix(ROW_PREFIX).partition(".")
            if not setting:
                raise BadInput(f"{key} names no setting: write methods.ROW.SETTING, as in methods.trades.beta")
            rows.setdefault(row, {})[setting] = values[key]
    return shared, rows
