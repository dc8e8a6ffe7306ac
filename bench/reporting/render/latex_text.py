"""Escaping users' text for LaTeX, so that pdflatex compiles it with no package."""

import re
import unicodedata

SPECIALS = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after \\ they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}
# By Unicode's name, since many of them look alike.
SIGNS = {
    "ALMOST EQUAL TO": r"\approx",
    "ASTERISK OPERATOR": r"\ast",
    "CHECK MARK": r"\ifdefined\checkmark\checkmark\else\surd\fi",
    "DEGREE SIGN": r"^\circ",
    "DIVISION SIGN": r"\div",
    "DOT OPERATOR": r"\cdot",
    "DOUBLE VERTICAL LINE": r"\|",
    "DOWNWARDS ARROW": r"\downarrow",
    "ELEMENT OF": r"\in",
    "GREATER-THAN OR EQUAL TO": r"\geq",
    "GREEK LUNATE EPSILON SYMBOL": r"\epsilon",
    "GREEK PHI SYMBOL": r"\phi",
    "GREEK THETA SYMBOL": r"\vartheta",
    "INCREMENT": r"\Delta",
    "INFINITY": r"\infty",
    "LEFTWARDS ARROW": r"\leftarrow",
    "LESS-THAN OR EQUAL TO": r"\leq",
    "MICRO SIGN": r"\mu",
    "MIDDLE DOT": r"\cdot",
    "MINUS SIGN": "-",
    "MULTIPLICATION SIGN": r"\times",
    "N-ARY SUMMATION": r"\sum",
    "NABLA": r"\nabla",
    "NOT EQUAL TO": r"\neq",
    "PARTIAL DIFFERENTIAL": r"\partial",
    "PLUS-MINUS SIGN": r"\pm",
    "PRIME": "'",
    "PROPORTIONAL TO": r"\propto",
    "RIGHTWARDS ARROW": r"\rightarrow",
    "SCRIPT SMALL L": r"\ell",
    "SQUARE ROOT": r"\surd",
    "TILDE OPERATOR": r"\sim",
    "UPWARDS ARROW": r"\uparrow",
}
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
# LaTeX has no command for a Greek letter that looks like a Latin one.
LATIN_LOOKALIKES = {
    "Alpha": "A", "Beta": "B", "Epsilon": "E", "Zeta": "Z", "Eta": "H", "Iota": "I", "Kappa": "K", "Mu": "M",
    "Nu": "N", "Omicron": "O", "Rho": "P", "Tau": "T", "Chi": "X", "omicron": "o",
}  # fmt: skip
# What pdflatex typesets with no package: accents on Latin letters, a few letters more, and punctuation.
ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
END_OF_LATIN = 0x180
KNOWN = "ßæÆøØœŒłŁ§†‡…\u0131\u2013\u2014\u2018\u2019\u201c\u201d"


def _math_symbols() -> dict[str, str]:
    """Return the LaTeX for each sign, Greek letter, and raised or lowered digit."""
    commands = {unicodedata.lookup(name): command for name, command in SIGNS.items()}
    for offset, name in enumerate(GREEK.split()):
        letter = chr(ord("\N{GREEK SMALL LETTER ALPHA}") + offset)
        capital_name = name.removeprefix("var").title()
        for each, command in ((letter, name), (letter.upper(), capital_name)):
            commands[each] = (
                rf"\mathrm{{{LATIN_LOOKALIKES[command]}}}" if command in LATIN_LOOKALIKES else f"\\{command}"
            )
    for digit, (raised, lowered) in enumerate(zip("⁰¹²³⁴⁵⁶⁷⁸⁹", "₀₁₂₃₄₅₆₇₈₉", strict=True)):
        commands[raised] = f"^{digit}"
        commands[lowered] = f"_{digit}"
    return {symbol: f"${command}$" for symbol, command in commands.items()}


SYMBOLS = SPECIALS | _math_symbols()


def latex_text(text: str) -> str:
    """Return the text on one line, escaped. Symbols that LaTeX has no command for are left as they are."""
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    escaped = "".join(SYMBOLS.get(symbol, symbol) for symbol in line)
    escaped = re.sub(r"(\bL|\$\\ell\$)\$\\infty\$", r"\1$_\\infty$", escaped)  # the norm's name
    with_minus_signs = re.sub(r"(?<![\w.-])-(?=\d)", "$-$", escaped)
    return with_minus_signs.replace("--", "-{}-")  # LaTeX would join two hyphens into a dash


def unsupported_symbols(source: str) -> str:
    """Return, once each, the symbols in LaTeX source that pdflatex cannot typeset."""
    return "".join(symbol for symbol in dict.fromkeys(source) if not _is_known(symbol))


def _is_known(symbol: str) -> bool:
    if symbol.isascii():
        return symbol.isprintable() or symbol == "\n"
    parts = unicodedata.normalize("NFD", symbol)
    is_accented = ord(symbol) < END_OF_LATIN and parts[0].isascii() and all(mark in ACCENTS for mark in parts[1:])
    return is_accented or symbol in KNOWN
