"""A CSV file that gives the labels of image files."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bench.core.errors import BadInput, error_summary
from bench.data.layouts import LAYOUTS, SPLITS

if TYPE_CHECKING:
    import pandas as pd

EXTENSIONS = (".csv", ".tsv")
LABEL_COLUMNS = ("label", "labels", "class", "classid", "classname", "category", "target", "y")
SPLIT_COLUMNS = ("split", "set", "subset")
# The titles of columns that divide the rows in another way, such as fastai's is_valid.
OTHER_SPLIT_TITLES = re.compile("(is)?(train(ing)?|test|val(id(ation)?)?)|k?fold")
UNNAMED = ""  # the split of rows that neither a column nor the table's name assigns

Labelled = list[tuple[Path, str]]  # files with the names of their classes


class NoFileNames(BadInput):
    """A table does not name the images beside it."""


def read_label_file(table: Path, images: Sequence[Path], split: str) -> dict[str, Labelled]:
    """Return the `images` that a table lists, by split. Its rows belong to `split` unless a column says otherwise."""
    cells = _read_cells(table)
    files = _files_by_name(table.parent, images, split)
    is_file = cells.map(lambda cell: _as_name(cell) in files)
    if not is_file.any(axis=None):
        raise NoFileNames(f"{table} is a table in which no column names the image files in its folder. {LAYOUTS}")
    file_column = _file_column(cells.where(is_file), table)
    has_header = not is_file[file_column].iloc[0]
    titles = {column: re.sub("[^a-z]", "", title.lower()) for column, title in cells.iloc[0].items() if has_header}
    if has_header and Path(cells[file_column].iloc[0]).suffix:
        has_header, titles = False, {}  # it is the name of a missing file
    others = [column for column in cells if column != file_column]
    split_column = next((column for column in others if titles.get(column) in SPLIT_COLUMNS), None)
    others = [column for column in others if column != split_column]
    label_columns = [column for column in others if titles.get(column) in LABEL_COLUMNS] or others
    if len(label_columns) != 1:
        raise BadInput(f"{table} has no single column of labels: give it a first row in which just one is called label")
    if split == UNNAMED and split_column is None:
        _refuse_other_split(table, cells[[column for column in others if column not in label_columns]], titles)

    splits: dict[str, Labelled] = defaultdict(list)
    labels: dict[Path, str] = {}
    rows = cells.iloc[int(has_header) :]
    for number, row in zip(rows.index, rows.to_dict("records"), strict=True):
        where = f"{table}, row {number + 1}"
        name = row[file_column]
        label = re.sub(r"^(\d+)\.0*$", r"\1", row[label_columns[0]])
        found = files.get(_as_name(name), [])
        if len(found) != 1:
            raise BadInput(
                f"{where}: {len(found) or 'no'} image files are called {name!r}: "
                "give each image's path from the table, under at most one row of titles"
            )
        if not label:
            raise BadInput(f"{where}: {name} has no label: give it one, or remove the row")
        if labels.setdefault(found[0], label) != label:
            raise BadInput(f"{where}: {name} has the labels {labels[found[0]]!r} and {label!r}: give each image one")
        its_split = split if split_column is None else row[split_column].lower()
        if its_split not in SPLITS and split_column is not None:
            raise BadInput(f"{where}: the split is {its_split!r}: give one of {', '.join(SPLITS)}")
        splits[its_split].append((found[0], label))
    spellings: dict[str, str] = {}
    for label in labels.values():
        # Single letters may well be classes in both cases.
        if len(label) > 1 and (other := spellings.setdefault(label.casefold(), label)) != label:
            raise BadInput(f"{table} has the labels {other!r} and {label!r}: spell each class in one way")
    return {name: list(dict.fromkeys(listing)) for name, listing in splits.items()}


def _refuse_other_split(table: Path, cells: "pd.DataFrame", titles: dict[Hashable, str]) -> None:
    """Raise BadInput if one of these columns seems to set training images apart, which must not be scored."""
    for column, values in cells.items():
        names_training = values.nunique() <= len(SPLITS) and values.str.lower().str.startswith("train").any()
        if names_training or OTHER_SPLIT_TITLES.fullmatch(titles.get(column, "")):
            raise BadInput(
                f"{table} seems to divide its images by the column {values.iloc[0]!r}: call it split, with the values "
                "train, val and test, or remove it to score them all"
            )


def _file_column(names: "pd.DataFrame", table: Path) -> int:
    """Return the column that names the most files. Row numbers may match files too, so bare numbers come last."""
    words = names.replace(r"^\d+$", None, regex=True)
    counts = (words if words.notna().any(axis=None) else names).nunique()
    first, *others = counts.index[counts == counts.max()]
    stems = names.map(lambda name: Path(_as_name(name)).stem, na_action="ignore")
    if not all(stems[other].equals(stems[first]) for other in others):
        raise BadInput(f"{table} has several columns that could name the image files: remove all but one")
    return int(first)


def _read_cells(table: Path) -> "pd.DataFrame":
    """Return the cells as text, without empty rows and columns."""
    import pandas as pd  # slow to import, and seldom needed

    try:
        cells = pd.read_csv(
            table, sep=None, engine="python", header=None, dtype=str, na_filter=False, encoding="utf-8-sig"
        )
    except (ValueError, csv.Error) as error:
        raise BadInput(
            f"{table} cannot be read ({error_summary(error)}): save it as CSV in UTF-8, with nothing but one row "
            "of titles and a row for each image"
        ) from None
    cells = cells.fillna("").map(str.strip).map(_composed)
    return cells.loc[cells.ne("").any(axis=1), cells.ne("").any(axis=0)]


def _composed(text: str) -> str:
    """Return the text with each accented letter as one character. macOS stores them as two."""
    return unicodedata.normalize("NFC", text)


def _as_name(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _files_by_name(folder: Path, images: Sequence[Path], split: str) -> dict[str, list[Path]]:
    """Return the images by all that a table in `folder` may call them: any end of the path, with or without extension.

    Where several have one name, those in the split's own folder are meant.
    """
    files: dict[str, list[Path]] = defaultdict(list)
    for image in images:
        parts = image.relative_to(folder).parts
        endings = {image.as_posix(), *("/".join(parts[start:]) for start in range(len(parts)))}
        for name in map(_composed, endings):
            files[name].append(image)
            files[name.removesuffix(image.suffix)].append(image)
    own = folder / (split or "test")
    return {name: [file for file in found if file.is_relative_to(own)] or found for name, found in files.items()}
