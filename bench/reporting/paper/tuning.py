"""The searches behind a paper's rows, and the words that tell tuned rows from the others."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bench.core.formatting import pluralize
from bench.planning.grid import VARIANT
from bench.records.tuning import Range, Tuned, TuningBudget, is_interval
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.wording import listed, value_text

NOT_TUNED = "not tuned by our search"
CARRIED_OVER = " under other settings"


@dataclass(frozen=True)
class Search:
    """One row's trials, with the titles that the paper has for them."""

    experiment: str  # where they ran
    title: str
    tuned: Tuned


def distinct_searches(query_results: Sequence[QueryResult]) -> list[Search]:
    """Return each search once, however many rows and experiments have its values."""
    rows: dict[tuple[str, ...], list[tuple[QueryResult, str]]] = {}  # by the IDs of the trials
    for result in query_results:
        for name, tuned in result.tuned.items():
            rows.setdefault(tuple(trial.run for trial in tuned.trials), []).append((result, name))
    searches = []
    for same in rows.values():
        result, name = min(same, key=lambda each: len(each[0].rows[each[1]].own))
        tuned = result.tuned[name]
        places = (each.experiment_title for each in query_results if _ran_in(each, tuned.budget))
        searches.append(Search(next(places, f"Protocol {tuned.budget.protocol}"), _searched_title(result, name), tuned))
    return searches


def _searched_title(result: QueryResult, name: str) -> str:
    """Return a row's title, or its method's if the row has settings that its trials had not."""
    row = result.rows[name]
    if not row.own.keys() - {VARIANT}:
        return result.titles[name]
    title = row.title.rpartition(" (")[0]
    return f"{title} ({result.variant(name)})" if row.variant else title


def _ran_in(result: QueryResult, budget: TuningBudget) -> bool:
    """Return whether a result has a row from this tuning with the recipe of its trials, whose keys have a dot."""
    own = [tuned for tuned in result.tuned.values() if tuned.budget == budget]
    return any(all("." not in key for key in tuned.changed_since) for tuned in own)


def budget_text(budget: TuningBudget, among: Collection[TuningBudget]) -> str:
    """Return a budget's number of trials, with whatever else tells it from the others."""
    details = []
    if len({each.images for each in among}) > 1:
        details.append(f"judged on {budget.images:,} images")
    if len({each.stop_share for each in among}) > 1:
        details.append(f"early stop at {budget.stop_share:.0%}" if budget.stop_share else "no early stop")
    return pluralize(budget.trials, "trial") + (f" ({', '.join(details)})" if details else "")


def range_text(values: Range) -> str:
    joined = ", ".join(map(value_text, values))
    return f"[{joined}]" if is_interval(values) else f"{{{joined}}}"


class TuningNotes:
    """Says how each row of one result was tuned: a sentence for most of them, and a note on each other one."""

    def __init__(self, result: QueryResult) -> None:
        budgets = [tuned.budget for tuned in result.tuned.values()]
        self._result = result
        self._texts = {name: NOT_TUNED for name in result.query.rows if name in result.rows or name in result.present}
        for name, tuned in result.tuned.items():
            carried_over = CARRIED_OVER if tuned.changed_since else ""
            self._texts[name] = f"tuned with {budget_text(tuned.budget, budgets)}{carried_over}"
        counts = Counter(self._texts.values())
        self._usual = max(counts, key=lambda text: (not text.endswith(CARRIED_OVER), counts[text]), default=NOT_TUNED)

    @property
    def sentence(self) -> str:
        """What holds for the rows that have no note."""
        if len(set(self._texts.values())) > 1:
            return f"Unless marked, a method is {self._usual}."
        return "No method is tuned by our search." if self._usual == NOT_TUNED else f"Every method is {self._usual}."

    def footnotes(self, row: str) -> list[str]:
        text = self._texts.get(row, self._usual)
        return [] if text == self._usual else [f"{text.capitalize()}."]

    @property
    def for_caption(self) -> str:
        """For a figure, which has no footnotes: a sentence, after a space, on each group of rows that differs."""
        titles: dict[str, list[str]] = {}
        for name, text in self._texts.items():
            if text != self._usual:
                titles.setdefault(text, []).append(self._result.titles[name])
        return "".join(f" {text.capitalize()}: {listed(own)}." for text, own in titles.items())
