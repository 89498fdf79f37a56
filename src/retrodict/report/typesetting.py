"""The table of estimates as LaTeX or Markdown. Users' text stays text in both."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from retrodict.errors import ProblemError, choices, printable
from retrodict.results.text import estimates, missing_moments, verdict

STYLES = {"latex": "tex", "markdown": "md"}
"""With the suffix of each one's files."""
_LEFT_OUT = ("68% interval", "ess", "R-hat")
_NUMBER = re.compile(r"(-?[\d.]+)(?:e([-+]?\d+))?")
_SPELT = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{mark: rf"\{mark}" for mark in "#$%&_{}"},
    '"': "''",
    "`": r"\textasciigrave{}",
    "°": r"\textdegree{}",
    "℃": r"\textdegree{}C",
    "ℓ": r"$\ell$",
    "‰": r"\textperthousand{}",
}
# pdfLaTeX takes no Greek letter or sign of mathematics as text.
_IN_MATHEMATICS = {
    **{letter: rf"\{unicodedata.name(letter).split()[-1].lower()}" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: rf"\{unicodedata.name(letter).split()[-1].title()}" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    **dict(zip("λΛ∂·⋅×±", (r"\lambda", r"\Lambda", r"\partial", r"\cdot", r"\cdot", r"\times", r"\pm"), strict=True)),
    **dict(zip("−≤≥≈∞√′", ("-", r"\le", r"\ge", r"\approx", r"\infty", r"\surd", "'"), strict=True)),
}
_PIECE = re.compile(
    r"\^(?P<power>[-+]?\d+(?:\.\d+)?)|\^[({](?P<grouped>[-+]?\d+(?:[./]\d+)?)[)}]"
    r"|(?P<raised>[⁺⁻⁰¹²³⁴-⁹]+)|(?P<lowered>[₀-₉]+)|(?P<dash>-(?=-))|."
)
_MOST_ROWS_ON_A_PAGE = 36


def typeset(summary: Mapping[str, Any], style: str) -> str:
    """A fit that did not converge says so in the table itself, where it cannot be overlooked."""
    if style not in STYLES:
        raise ProblemError(f"There is no style of table {style!r}.{choices(str(style), STYLES)}")
    columns = [column for column in zip(*estimates(summary), strict=True) if column[0] not in _LEFT_OUT]
    rows = [[printable(cell) for cell in row] for row in zip(*columns, strict=True)]
    notes = [printable(note) for note in (verdict(summary, passed=""), missing_moments(summary)) if note]
    if not rows:
        return ""
    rows[0][0] = "parameter"
    is_text = [name in ("parameter", "unit") for name in rows[0]]
    return (_latex if style == "latex" else _markdown)(rows, is_text, notes)


def _markdown(rows: list[list[str]], is_text: list[bool], notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text)

    header, *lines = [f"| {' | '.join(map(escaped, row))} |" for row in rows]
    rule = f"|{'|'.join(':---' if text else '---:' for text in is_text)}|"
    return "\n\n".join(["\n".join([header, rule, *lines]), *map(escaped, notes)]) + "\n"


def _latex(rows: list[list[str]], is_text: list[bool], notes: list[str]) -> str:
    """A table that would run off the page is a longtable, which repeats its header."""
    header, *body = rows
    cells = [[_text(x) if text else _figures(x) for x, text in zip(row, is_text, strict=True)] for row in body]
    is_long = len(body) > _MOST_ROWS_ON_A_PAGE
    kind, packages = ("longtable", "booktabs,longtable") if is_long else ("tabular", "booktabs")
    lines = [
        rf"\begin{{{kind}}}{{{''.join('l' if text else 'r' for text in is_text)}}}",
        r"\toprule",
        " & ".join(map(_text, header)) + r" \\",
        r"\midrule\endhead" if is_long else r"\midrule",
        *(" & ".join(row) + r" \\" for row in cells),
        r"\bottomrule",
        *(rf"\multicolumn{{{len(header)}}}{{p{{11cm}}}}{{{_text(note)}}} \\" for note in notes),
        rf"\end{{{kind}}}",
    ]
    table = "\n".join(lines) + "\n"
    engine = ", and LuaLaTeX or XeLaTeX with a font that has every letter" if max(table) > "ž" else ""
    return f"% Needs \\usepackage{{{packages}}}{engine}.\n{table}"


def _text(text: str) -> str:
    """Powers are raised, whether written as m^2, m^(1/2) or m²."""

    def spelt(found: re.Match[str]) -> str:
        if found.lastgroup == "dash":  # Two would make a longer one.
            return "-{}"
        plain = unicodedata.normalize("NFKC", found[found.lastgroup or 0])  # The micro sign becomes mu, and ² is 2.
        if found.lastgroup:
            return f"${'_' if found.lastgroup == 'lowered' else '^'}{{{plain.replace('−', '-')}}}$"
        return f"${_IN_MATHEMATICS[plain]}$" if plain in _IN_MATHEMATICS else _SPELT.get(found[0], found[0])

    return _PIECE.sub(spelt, unicodedata.normalize("NFC", text))


def _figures(text: str) -> str:
    if text == "-":
        return "--"
    return _NUMBER.sub(lambda x: rf"${x[1]} \times 10^{{{int(x[2])}}}$" if x[2] else f"${x[1]}$", text)
