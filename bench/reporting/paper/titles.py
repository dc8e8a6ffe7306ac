"""What a paper calls data sets, models, experiments and columns."""

from bench.core.config import OWN_PREFIX
from bench.core.errors import BadInput
from bench.core.references import without_folder
from bench.data.catalog import CATALOG
from bench.records.columns import CLEAN, column_title
from bench.reporting.leaderboard.board import WORST
from bench.reporting.paper.config import PaperConfig
from bench.reporting.paper.queries import QueryResult

DATA = {name: entry.title for name, entry in CATALOG.items()} | {"./imagenet100": "ImageNet-100"}
MODELS = {"resnet18": "ResNet-18", "preact-resnet18": "PreActResNet-18", "vit-tiny": "ViT-Ti/4"}
COLUMNS = {CLEAN: "Clean", WORST: "Worst"}


def data_title(name: str) -> str:
    """Return the usual spelling of a data set's name, or the name of the user's own file."""
    return DATA.get(name) or name.removeprefix(OWN_PREFIX).rpartition("/")[2]


def model_title(name: str) -> str:
    """Return the usual spelling of a model's name."""
    return name.upper() if name.startswith("wrn-") else MODELS.get(name, without_folder(name))


def experiment_title(outline: PaperConfig, answer: QueryResult) -> str:
    """Return the author's title for an answer's experiment, or else its data and model."""
    settings = answer.protocol.settings
    title = outline.experiments[answer.question.experiment].title
    parts = {"data.name": data_title(settings.data.name), "model.name": model_title(settings.model.name)}
    if answer.question.swept:
        parts.pop(answer.question.swept[0], None)  # its value is that of one point only
    return title or ", ".join(parts.values())


def heading(outline: PaperConfig, answer: QueryResult, column: str) -> str:
    """Return what a column of scores is headed. `column` is as the author has typed it."""
    name = answer.columns.get(column, column)
    earned = COLUMNS.get(name) or (answer.board.title(name) if answer.board else column_title(name))
    own = outline.common.headings.get(column, earned)
    if own.lower() in ("aa", "autoattack") and earned != column_title("aa"):
        raise BadInput(f"{earned} is not all of AutoAttack, so it cannot be headed {own}: change it in [headings]")
    return own


def refuse_namesakes(kind: str, titles: list[str]) -> None:
    """Refuse rows or experiments that a reader could not tell apart."""
    for title in titles:
        if titles.count(title) > 1:
            raise BadInput(f"two of its {kind} would both be called {title!r}: give each a title of its own")
