"""Figures that others have published, each under a recipe that a packaged protocol follows."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

# By row and then by a column's key. KEY_sd is the standard deviation over seeds, where that was published.
Figures = dict[str, dict[str, float]]

# Followed by a method's name, this names the protocol with that method's own recipe.
AUTHORS_PREFIX = "authors-"
FASTAT_COLUMNS = {"clean": "sa", "pgd10": "pgd10", "pgd20": "pgd20", "pgd50": "pgd50", "aa": "aa"}


@dataclass(frozen=True)
class Publication:
    title: str
    about: str
    figures: Callable[[], Figures]


def table1() -> Figures:
    """Return Table 1 of You & Lee, ICML 2025, in the paper's order: CIFAR-10, ResNet-18, eps 8/255."""
    return _by_row("table1.csv")


@cache
def _by_row(name: str) -> Figures:
    return {line.pop("row"): {key: float(value) for key, value in line.items() if value} for line in _lines(name)}


def _authors(method: str) -> Figures:
    return {method: _by_row("authors.csv")[method]}


@cache
def fastat(dataset: str) -> Figures:
    """Return FastAT Benchmark's figures on a data set, for those of its methods that have a row here."""
    keys = FASTAT_COLUMNS | {f"{theirs}_sd": f"{ours}_sd" for theirs, ours in FASTAT_COLUMNS.items()}
    return {
        line["method"]: {ours: float(line[theirs]) for theirs, ours in keys.items()}
        for line in _lines("fastat.csv")
        if line["dataset"] == dataset and line["method"]
    }


def _lines(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent.parent / "protocols" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


_ABOUT_TABLE1 = "Published figures are from You & Lee, ICML 2025: the mean of three seeds on all 10,000 test images."
_ABOUT_FASTAT = (
    "Published figures are from Pan & Yao, arXiv 2604.22853: the mean ± the sample standard deviation of three seeds "
    "on all 10,000 test images. They come from its own versions of the methods, so they are context and not targets."
)
_ABOUT_WONG = (
    "Published figures are the mean of two runs of Wong et al.'s default script on all 10,000 test images, reported in "
    "its repository by a user and by a co-author. A third report, of 70.03 and 37.84, is unexplained and left out."
)
_CHOSEN_ON_TEST = "That epoch was chosen on the test set, which flatters it. Ours is chosen on held-out images."
# Where each row of authors.csv was published.
_AUTHORS_SOURCES = {
    "fgsm-ga": "RobustBench's record of the checkpoint that Andriushchenko and Flammarion released.",
    "fgsm-uap": f"the logs in fzjcdt/fgsm_uap: the mean of three seeds at their best epoch. {_CHOSEN_ON_TEST}",
    "gat": "the repository val-iisc/GAMA-GAT. Its 47.30 under AutoAttack is left out: it may be the first version's.",
    "liet": "the logs in fzjcdt/LIET: the mean of three seeds.",
    "nuat": "the repository val-iisc/NuAT. Its 49.24 under AutoAttack is left out: it is the first version's.",
    "pgd-at": f"a log in locuslab/robust_overfitting: one run at its best epoch. {_CHOSEN_ON_TEST}",
    "pgd-at-awp": f"a log in csdongxian/AWP: one run at its best epoch. {_CHOSEN_ON_TEST}",
    "tdat": "the log in bookman233/TDAT: one run at its last epoch.",
    "trades": "RobustBench's record of the checkpoint that Zhang et al. released, at eps 0.031.",
    "trades-awp": "the README of csdongxian/AWP, for a released checkpoint. It does not say how the epoch was chosen.",
}
# By the name of the protocol.
PUBLICATIONS = {
    "qub-cifar10": Publication("Table 1", _ABOUT_TABLE1, table1),
    "cifar10-fast": Publication("runs of Wong et al.'s script", _ABOUT_WONG, partial(_by_row, "cifar10-fast.csv")),
    "fastat": Publication("FastAT Benchmark", _ABOUT_FASTAT, partial(fastat, "cifar10")),
    "fastat-cifar100": Publication("FastAT Benchmark", _ABOUT_FASTAT, partial(fastat, "cifar100")),
    **{
        AUTHORS_PREFIX + method: Publication("figures", f"Published figures are from {text}", partial(_authors, method))
        for method, text in _AUTHORS_SOURCES.items()
    },
}
