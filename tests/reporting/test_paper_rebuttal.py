"""What reviewers ask of a paper next: last checkpoints, overfitted seeds, memory, cost, citations and appendices."""

import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from bench.planning.planner import make_plan
from bench.plugins.registry import load_methods
from bench.records.run_folder import find_runs
from bench.records.scores import Score
from bench.reporting.paper.citations import BIBLIOGRAPHY, ENTRIES
from tests.reporting.records import fabricate
from tests.reporting.test_paper_tuning import GAT, tuned_protocol
from tests.support import read_csv, require, write

PLUGIN = """
from methods import register
from methods.n_fgsm import NFGSM

@register("mine", title="Mine")
class Mine(NFGSM):
    pass
"""
PROTOCOL = 'extends = "digits"\ntuned = false\nseeds = [0, 1]\neval = { size = 100, attacks = ["pgd20", "aa"] }\n'
HEAD = 'plugins = ["mine.py"]\ndecimals = 0\n[experiments.a]\ntitle = "A"\nprotocol = "t.toml"\n'
MAIN = r"""\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}
\input{generated/settings}\input{generated/table-t}%s\end{document}"""


def records(grid, *settings, **options):
    return fabricate(make_plan("t.toml", grid, assignments=settings, plugins=[Path("mine.py")]), **options)


def table(rows, columns):
    return f"[tables.t]\nrows = {rows.split(',')}\ncolumns = {columns.split(',')}\n"


def generated(name):
    return Path("generated", name).read_text("utf-8")


def cells():
    """Return the table's lines, the header first, with * for bold and without spreads and footnote marks."""
    text = re.sub(r" \$\\pm\$ \d+|\\,\{\\scriptsize.*?\}", "", generated("tabular-t.tex"))
    text = re.sub(r"\\textbf\{(.*?)\}", r"*\1", text)
    return [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line]


def set_memory(row, peak_bytes, device="H100"):
    for run in find_runs(Path("results")):
        if run.spec.row.name == row:
            training = run.training()
            slices = [part.model_copy(update={"peak_bytes": peak_bytes, "device": device}) for part in training.slices]
            training.model_copy(update={"slices": slices}).write(run.training_file, durable=False)


def predict_one_class(label, checkpoint="best"):
    (run,) = (run for run in find_runs(Path("results")) if run.spec.label == label)
    for score in map(Score.read, run.score_files()):
        if (score.measurement.name, score.measurement.checkpoint) == ("sa", checkpoint):
            run.save_score(score.model_copy(update={"predicted": [100], "labelled": [10] * 10}))


def compile_paper(more=""):
    """Return the log of the last pass."""
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    write(Path("main.tex"), MAIN % more)
    latex = ["pdflatex", "-draftmode", "-halt-on-error", "main"]
    for words in (latex, ["bibtex", "main"], latex, latex) if "bibliography" in more else (latex, latex):
        done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-1000:]
    return Path("main.log").read_text("latin-1")


@pytest.fixture
def paper(cli):
    write(Path("mine.py"), PLUGIN)
    write(Path("t.toml"), PROTOCOL)
    return lambda items, *flags, top="": cli("paper", write(Path("paper.toml"), top + HEAD + items), *flags)


def test_best_and_last_stand_side_by_side(paper, cli, monkeypatch):
    records("gat,mine", percent=lambda spec, _: {"gat": 50, "mine": 40}[spec.row.name])
    items = table("gat,mine", "pgd20,pgd20_last,worst_last") + 'baseline = "gat"\ndifferences = "pgd20_last"\n'
    status, out, _ = paper(items)
    words = shlex.split(out)
    assert (status, out.count("\n"), "eval.checkpoint=last" in words, "eval.attacks=pgd20" in words) == (
        1,
        1,
        True,
        True,
    )
    last = {"gat": [4, 6], "mine": [29, 33]}
    records("gat,mine", "eval.checkpoint=last", percent=lambda spec, _: last[spec.row.name][spec.seed])
    assert paper(items).status == 0
    numbers = {(line["row"], line["column"]): float(line["mean"]) for line in read_csv("generated/table-t.csv")}
    assert (numbers["mine", "pgd20_last"], numbers["mine", "difference in pgd20_last"]) == (31, 26)
    predict_one_class("gat seed 0", "last")
    assert paper(items + '[figures.f]\nkind = "cost"\nrows = "mine"\ncolumn = "pgd20_last"').status == 0
    assert [line[:4] for line in cells()] == [
        ["Method", "PGD20", "PGD20 (last)", "Worst (last)"],
        ["GAT", "*50", "5", "5"],
        ["Mine", "40", "*31", "*31"],
    ]
    assert re.search(r"(?m)^GAT & \S+ \S+ \S+ & 5 \S+ 1\\,", generated("tabular-t.tex")), "only the last is dead"
    assert [line[4] for line in cells()[1:]] == ["-", "-"]
    assert "difference" not in generated("table-t.csv")
    assert "includes 1 seed that failed to train" in generated("notes-t.tex")
    assert read_csv("generated/figure-f.csv")[0]["mean"] == "31.0"
    assert "is the best by PGD10" in generated("settings.tex")

    built = generated("table-t.tex")
    zipfile.ZipFile("generated/supplement.zip").extractall()
    monkeypatch.chdir("supplement")
    assert (cli("paper", "paper.toml").status, generated("table-t.tex")) == (0, built)
    assert "eval.checkpoint=last" in Path("retrain.sh").read_text()


def test_dead_and_masked_networks_get_no_bold_and_overfit_seeds_are_counted(paper):
    scores = {"gat": (99, 90, 90), "fgsm": (95, 80, 45), "mine": (90, 40, 35)}
    records(
        "gat,fgsm,mine",
        percent=lambda spec, name: scores[spec.row.name][["sa", "pgd20", "aa"].index(name)] + 2 * spec.seed - 1,
        probes=lambda spec: (40, 45, 1) if spec.label == "mine seed 1" else (40, 50),
    )
    predict_one_class("gat seed 1")
    assert paper(table("gat,fgsm,mine", "sa,pgd20,aa,overfit")).status == 0
    assert cells()[1:] == [
        ["GAT", "99", "90", "90", "0/2"],
        ["FGSM", "95", "80", "45", "0/2"],
        ["Mine", "*90", "*40", "*35", "1/2"],
    ]
    assert "FGSM gets no bold where a scored network masks" in generated("notes-t.tex")


def test_memory_is_shown_where_it_was_recorded_and_never_across_devices(paper):
    records("gat,fgsm,mine")
    set_memory("gat", 2_340_000_000)
    set_memory("fgsm", 500_000_000)
    items = table("gat,fgsm,mine", "memory")
    assert paper(items).status == 0
    assert [line[1] for line in cells()] == ["Memory (GB)", "2.34", "0.50", "-"]
    assert "on H100" in generated("notes-t.tex")
    set_memory("fgsm", 500_000_000, "V100")
    status, _, err = paper(items)
    assert (status, "H100 and V100" in err) == (2, True)


def test_cost_is_an_axis(paper):
    records("fgsm,fgsm+qub-static,fgsm@train.epochs=48")  # which cost 5, 8 and 5 in each epoch
    rows = 'rows = ["fgsm", "fgsm+qub-static", "fgsm@train.epochs=48"]\n'
    items = f'[figures.f]\nkind = "cost"\ncolumn = "aa"\n{rows}[figures.g]\nkind = "curves"\nagainst = "cost"\n{rows}'
    assert paper(items).status == 0
    assert [float(line["x"]) for line in read_csv("generated/figure-f.csv")] == [5, 8, 10]
    assert [float(line["x"]) for line in read_csv("generated/figure-g.csv")] == [5, 10, 8, 16, 5, 10]


def test_every_packaged_method_has_the_entry_that_it_names_as_its_source():
    entries = dict(re.findall(r"(?s)@\w+\{fatbench:(.*?),(.*?)\n\}", BIBLIOGRAPHY.read_text("utf-8")))
    for method in load_methods([]).values():
        key = ENTRIES.get(method.name, method.name)
        assert bool(key) == bool(method.source)
        if key:
            surname = re.split(" et al| and ", method.source)[0]
            assert f"author = {{{surname}," in entries[key]
            assert f"year = {{{method.source[-4:]}}}" in entries[key]


def test_citations_are_off_until_asked_for_and_then_compile(paper):
    records("pgd-at,fgsm,fgsm+qub-static,mine,mine@noise=0,no-at")
    items = table("pgd-at,fgsm+qub-static,fgsm,theirs,less,no-at", "aa")
    items += '[rows]\ntheirs = { title = "A_B", row = "mine", cite = "own_1" }\n'
    items += 'less = { title = "A_B less", row = "theirs@noise=0" }\n'
    assert paper(items).status == 0
    assert not any(b"cite" in file.read_bytes() for file in Path("generated").glob("*.tex"))
    assert not list(Path("generated").glob("*.bib"))

    assert paper(items, top="cite = true\n").status == 0
    assert [line[0] for line in cells()[1:]] == [
        r"PGD-AT~\cite{fatbench:pgd}",
        r"FGSM + QUB-static~\cite{fatbench:fgsm,fatbench:qub}",
        r"FGSM~\cite{fatbench:fgsm}",
        r"A\_B~\cite{own_1}",
        r"A\_B less~\cite{own_1}",
        "No AT",
    ]
    assert r"AutoAttack~\cite{fatbench:autoattack}" in generated("settings.tex")
    write(Path("own.bib"), "@misc{own_1, author = {A. Body}, title = {Mine}, year = {2020}}")
    assert "undefined" not in compile_paper(r"\nocite{*}\bibliographystyle{plain}\bibliography{generated/fatbench,own}")
    assert "Warning" not in Path("main.blg").read_text()


def test_a_tuned_paper_needs_no_table_of_its_tuning(paper):
    tuned_protocol("tuned.toml", GAT, extends="t.toml")
    write(Path("t.toml"), PROTOCOL.replace("tuned = false", ""))
    fabricate(make_plan("tuned.toml", "gat"))
    assert paper('[experiments.b]\nprotocol = "tuned.toml"\n' + table("gat", "aa") + 'experiments = "b"').status == 0
    assert "undefined" not in compile_paper()
    assert "undefined" not in compile_paper(r"\input{generated/tuning}")
    assert r"\newlabel{tab:tuning:chosen}" in Path("main.aux").read_text()


def test_an_appendix_is_copied_with_its_figure_also_from_the_supplement(paper, cli, monkeypatch):
    records("gat")
    items = table("gat", "aa") + '[appendices]\nchecks = "results/analysis/masking.tex"'
    status, out, err = paper(items)
    assert (status, out, "python -m bench.analyze masking RUN... --out results/analysis" in err) == (1, "", True)
    assert (paper(items, "--draft").status, "missing" in generated("appendix-checks.tex")) == (0, True)
    write(Path("results/analysis/masking.tex"), r"See \includegraphics[width=1cm]{masking.pdf}, or masking.pdf.")
    assert "needs results/analysis/masking.pdf" in paper(items).err
    Figure().savefig("results/analysis/masking.pdf")
    assert paper(items).status == 0
    expected = r"See \includegraphics[width=1cm]{generated/appendix-checks.pdf}, or masking.pdf."
    assert generated("appendix-checks.tex") == expected
    assert "undefined" not in compile_paper(r"\input{generated/appendix-checks}")

    figure = Path("results/analysis/masking.pdf").read_bytes()
    zipfile.ZipFile("generated/supplement.zip").extractall()
    monkeypatch.chdir("supplement")
    assert (cli("paper", "paper.toml").status, generated("appendix-checks.tex")) == (0, expected)
    assert Path("generated/appendix-checks.pdf").read_bytes() == figure


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (table("gat", "time_last"), "the same for every checkpoint"),
        (table("gat", "aa,worst_last"), "attacks of the last checkpoint"),
        (table("gat", "aa") + '[rows.gat]\ncite = "a}b"', "rows.gat.cite"),
        (table("gat", "aa") + '[appendices]\nx = "masking.pdf"', "give the path of a .tex file"),
        (table("gat", "aa") + '[appendices]\n"../x" = "masking.tex"', "cannot name a file"),
        (table("gat", "aa") + '[appendices]\nx = "generated/appendix-x.tex"', "name the original"),
    ],
)
def test_mistakes_are_named(paper, items, message):
    status, _, err = paper(items)
    assert (status, message in err) == (2, True), err
