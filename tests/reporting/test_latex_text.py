import shutil
import subprocess

import pytest

from bench.reporting.render.formats import latex
from bench.reporting.render.latex_text import latex_text, unsupported_symbols
from bench.reporting.render.table import Cell, Table
from tests.support import require, write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("FGSM (μ=0.3)", r"FGSM ($\mu$=0.3)"),
        ("\u03c3 Δ Ω ς ϵ", r"$\sigma$ $\Delta$ $\Omega$ $\varsigma$ $\epsilon$"),
        ("\u2113∞ ≤ \u22121²", r"$\ell$$_\infty$ $\leq$ $-$1$^2$"),
        ("e\u0301", "é"),
    ],
)
def test_greek_letters_and_signs(text, expected):
    assert latex_text(text) == expected


@pytest.mark.slow
def test_all_that_gets_no_warning_compiles(tmp_path):
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    escaped = [latex_text(chr(code)) for code in range(0x3000)]
    passed = [text for text in escaped if not unsupported_symbols(text)]
    assert len(passed) > 330
    body = "\n\n".join(rf"x{text}{text} \textbf{{{text}}}" for text in passed)
    write(tmp_path / "main.tex", rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "main"], capture_output=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0, compiled.stdout[-1000:]


def test_other_scripts_are_named():
    assert unsupported_symbols(latex_text("Müller's 方法 方 ð")) == "方法ð"


def test_a_table_that_is_longer_than_a_page_is_continued():
    source = latex(Table("Long", ["Row"], rows=[[Cell(f"row{number}")] for number in range(100)]))
    assert (source.count(r"\caption{Long, continued.}"), source.count("row")) == (2, 100)
