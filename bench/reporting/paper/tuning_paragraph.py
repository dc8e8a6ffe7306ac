"""The sentences of a paper that state its tuning: the rule, the budget, the ranges, and what was carried over."""

from collections import defaultdict
from collections.abc import Iterator

from bench.core.formatting import pluralize
from bench.records.columns import column_entry
from bench.records.scores import MARGIN
from bench.records.tuning import TuningBudget
from bench.reporting.paper.queries import Shown
from bench.reporting.paper.tuning import NOT_TUNED, distinct_searches, range_text
from bench.reporting.paper.tuning_table import LABEL
from bench.reporting.paper.wording import listed, reference, setting_name
from bench.reporting.render.latex_text import latex_text

# More ranges than this, of single methods, are left to the table.
MAX_PARTICULAR_RANGES = 2
# A main.tex need not have the table, and must not print "Table ??" then.
TABLE = rf"\ifcsname r@{LABEL}\endcsname {reference(LABEL)}\else the supplement\fi{{}}"
RULE = [
    "We tune by quasi-random search. A method's first trial has its default settings, and the others follow a Halton "
    "sequence over the ranges, on a log scale where a range's lower end is positive.",
    f"A trial's score is its accuracy under {column_entry(MARGIN).definition}.",
    "It is taken on training images that are held out from the trial's training and from the choice of its "
    "checkpoint, and the highest score wins.",
    "A trial that predicts one class, or whose gradients are so masked that Square breaks most of what the search "
    "left, cannot win. A method keeps its defaults unless another trial beats them.",
    f"The ranges and the chosen values are in {TABLE}.",
]


def tuning_sentences(shown: Shown) -> Iterator[str]:
    """Yield LaTeX sentences on the tuning of one experiment's rows."""
    if not any(result.tuned.keys() & result.present.keys() for _, result in shown):
        yield "No method is tuned by this search."
        return
    yield from map(latex_text, [*_budgets(shown), *_ranges(shown)])
    yield from _later_changes(shown)


def _budgets(shown: Shown) -> Iterator[str]:
    titles: dict[str, dict[str, None]] = defaultdict(dict)  # by what is said of them
    for _, result in shown:
        for name in result.present:
            tuned = result.tuned.get(name)
            titles[_budget(tuned.budget) if tuned else f"{NOT_TUNED}."][result.titles[name]] = None
    usual = max(titles, key=lambda text: len(titles[text]))
    # The usual text can go without its titles only if none of them stands for another row too.
    others = {text: own for text, own in titles.items() if text != usual}
    is_ambiguous = any(title in own for title in titles[usual] for own in others.values())
    for text, own in (titles if is_ambiguous else others).items():
        yield f"{listed(own)} {'are' if len(own) > 1 else 'is'} {text}"
    if not is_ambiguous:
        yield f"Every {'other ' if others else ''}method is {usual}"


def _budget(budget: TuningBudget) -> str:
    text = (
        f"tuned with {pluralize(budget.trials, 'trial')}, each judged on {budget.images:,} images and run with seed "
        f"{budget.seed}, which no reported run uses."
    )
    if budget.stop_share:
        text += (
            " Such a trial is stopped if its validation accuracy under PGD10 is no better than chance after "
            f"{100 * budget.stop_share:g}% of the epochs."
        )
    return text


def _ranges(shown: Shown) -> Iterator[str]:
    """Yield a sentence with the ranges that all searches share, and with the others if they are few."""
    searches = distinct_searches([result for _, result in shown])
    titles: dict[str, list[str]] = defaultdict(list)  # by a setting with its range
    for search in searches:
        for key, values in search.tuned.ranges.items():
            titles[f"{setting_name(key)} in {range_text(values)}"].append(search.title)
    shared = [text for text, own in titles.items() if len(own) == len(searches)]
    particular = [f"{text} for {title}" for text, own in titles.items() if text not in shared for title in own]
    if len(particular) > MAX_PARTICULAR_RANGES:
        particular = ["settings of each method's own"]
    yield f"The search covers {listed([*shared, *particular])}."


def _later_changes(shown: Shown) -> Iterator[str]:
    """Yield LaTeX sentences on rows that differ from their winning trial. They name a table where a title varies."""
    labels: dict[str, dict[tuple[str, ...], dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    sweeps: dict[str, None] = {}
    for label, result in shown:
        for name, tuned in result.tuned.items():
            on_axis = result.swept_setting(name)
            labels[result.titles[name]][tuple(key for key in tuned.changed_since if key != on_axis)][label] = None
            if on_axis in tuned.changed_since:
                sweeps[setting_name(on_axis)] = None
    titles: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for title, by_keys in labels.items():
        for keys, own in by_keys.items():
            if keys:
                titles[listed(map(reference, own)) if len(by_keys) > 1 else "", keys].append(title)
    changes = []
    for (where, keys), own_titles in titles.items():
        whom = "all methods" if len(own_titles) == len(labels) > 1 else listed(own_titles)
        changes.append(latex_text(f"{listed(map(setting_name, keys))} for {whom}") + (f" in {where}" if where else ""))
    if changes:
        yield f"After the search, and without a new one, we set {'; '.join(changes)}. Other tuned values carry over."
    for setting in sweeps:
        yield latex_text(f"The sweep of {setting} carries the tuned values over to all its points, with no new search.")
