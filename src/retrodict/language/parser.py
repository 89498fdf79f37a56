"""Text to trees, by precedence climbing."""

import math
import re
from dataclasses import dataclass
from typing import NoReturn

from retrodict.errors import ProblemError
from retrodict.language.tree import ZERO, Call, Name, Node, Number, Text

MAX_LENGTH = 20_000
MAX_NESTING = 100

NAME = re.compile(r"[^\W\d²³][^\W²³]*")
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?:j\b)?)|(?P<name>{NAME.pattern})"""
    r"""|(?P<text>'[^']*'|"[^"]*")|(?P<symbol>\*\*|[<>=!+-]=|\S))"""
)
# What word processors and PDFs turn typed mathematics into.
_TYPESET = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "·": "*", "÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "∼": "~"}
    | {"‘": "'", "’": "'", "“": '"', "”": '"', "²": "^2", "³": "^3"}
)
PAIR = "+j"
"""The operator that joins a real and an imaginary part."""
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
LOGIC = ("and", "or", "not")
_NOT, _COMPARE, SIGN = 3, 4, 7
BINDING = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, _COMPARE), "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_HINTS = {
    "=": " To compare, write ==.",
    ",": " Write decimals with a point.",
    "&": " Write 'and'.",
    "|": " Write 'or', or abs(...).",
    "'": " Close the quotation; for a derivative write d(u, x).",
    ".": " Write functions without a prefix, as exp(x).",
    "in": " Write each comparison in full: run == 1 or run == 2.",
    "[": " Group with round brackets, and index an array as a[i, j].",
}


@dataclass(frozen=True)
class Equation:
    """`left = right`, or the jump `left += right`, everywhere or `at` a place."""

    left: Node
    right: Node
    jump: bool = False
    at: tuple[tuple[str, Node | None], ...] = ()
    """Each part of the place: `x = 0` is ("x", 0), and a name alone, such as `boundary`, has None."""
    before: bool = False
    """Whether it holds up to that place, as a history does."""
    when: Node | None = None
    """The test that triggers it."""


def parse(text: str) -> Node:
    parser = _Parser(text)
    node = parser.expression()
    parser.finish()
    return node


def parse_observation(text: str) -> tuple[str, Node]:
    """Read `column ~ distribution(...)`. The column may be any header, spaces and all."""
    column, found, noise = text.replace("∼", "~").partition("~")
    if not found or not column.strip():
        raise ProblemError(f"{text!r} does not say what is observed. Write it as 'column ~ normal(model, sd)'.")
    return column.strip(), parse(noise.strip())


def parse_equation(text: str) -> Equation:
    parser = _Parser(text)
    left = parser.expression()
    sign = parser.accept("=", "+=", "-=") or parser.fail("'='")
    right = parser.expression()
    at: list[tuple[str, Node | None]] = []
    before, when = parser.word == "before", parser.expression() if parser.accept("when") else None
    while not when and parser.accept(*((",", "and") if at else ("at", "before"))):
        name = parser.name()
        at.append((name, parser.expression(_COMPARE) if parser.accept("=") else None))
    parser.finish()
    return Equation(left, Call("neg", (right,)) if sign == "-=" else right, sign != "=", tuple(at), before, when)


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ProblemError(
                f"An expression has {len(text):,} characters, past the limit of {MAX_LENGTH:,}. "
                "Split it into named parts under [define]."
            )
        pieces = re.split(r"""('[^']*'|"[^"]*")""", text)
        self.text = "".join(piece if i % 2 else piece.translate(_TYPESET) for i, piece in enumerate(pieces)).rstrip()
        self.tokens = [
            (kind, "^" if match[kind] == "**" else match[kind], match.start(kind))
            for match in _TOKEN.finditer(self.text)
            if (kind := match.lastgroup)
        ]
        self.tokens += [("end", "", len(self.text))] * 2
        self.position = self.depth = 0

    @property
    def word(self) -> str:
        return self.tokens[self.position][1]

    def accept(self, *words: str) -> str | None:
        word = self.word
        if word not in words:
            return None
        self.position += 1
        return word

    def fail(self, expected: str) -> NoReturn:
        kind, word, start = self.tokens[self.position]
        shown = self.text if len(self.text) <= 120 else f"...{self.text[max(0, start - 40) : start + 40]}..."
        found = "it ends" if kind == "end" else f"{word!r} stands at character {start + 1}"
        lacks_operator = "operator" in expected and (kind in ("number", "name") or word == "(")
        hint = _HINTS.get(word, " Write products with *." if lacks_operator else "")
        if expected == "'='" and "==" in self.text:
            hint += " An equation has a single =."
        raise ProblemError(f"Cannot read {shown!r}: {found} where {expected} should come.{hint}")

    def finish(self) -> None:
        if self.word:
            self.fail("an operator or the end")

    def name(self) -> str:
        kind, word, _ = self.tokens[self.position]
        if kind != "name" or word in BINDING:
            self.fail("a number, a name or '('")
        self.position += 1
        return word

    def expression(self, tighter_than: int = 0) -> Node:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ProblemError(
                f"An expression nests more than {MAX_NESTING} deep. Split it into named parts under [define]."
            )
        left = self.operand()
        compared: Node | None = None
        while (binding := BINDING.get(operator := self.word, 0)) > tighter_than:
            self.position += 1
            right = self.expression(SIGN if operator == "^" else binding)
            if binding == _COMPARE and compared:  # 0 < x < 1
                left = Call("and", (left, Call(operator, (compared, right))))
            else:
                left = Call(operator, (left, right))
            compared = right if binding == _COMPARE else None
        self.depth -= 1
        return left

    def operand(self) -> Node:
        kind, word, _ = self.tokens[self.position]
        if self.accept("-", "+"):
            operand = self.expression(SIGN)
            return Call("neg", (operand,)) if word == "-" else operand
        if self.accept("not"):
            return Call("not", (self.expression(_NOT),))
        if self.accept("("):
            inner = self.expression()
            self.accept(")") or self.fail("an operator or ')'")
            return inner
        if kind == "text":
            self.position += 1
            return Text(word[1:-1])
        if kind == "number":
            if math.isinf(value := float(word.removesuffix("j"))):
                raise ProblemError(f"The number {word[:40]} is past the largest there is, 1.8e308. Change the units.")
            self.position += 1
            return Call(PAIR, (ZERO, Number(value))) if word.endswith("j") else Number(value)
        name = self.name()
        if self.accept("["):
            return self.element(name)
        return self.call(name) if self.accept("(") else Name(name)

    def element(self, array: str) -> Node:
        indices = [self.expression()]
        while self.accept(","):
            indices.append(self.expression())
        self.accept("]") or self.fail("an operator, ',' or ']'")
        return Call("[]", (Name(array), *indices))

    def call(self, function: str) -> Node:
        args: list[Node] = []
        keywords: list[str] = []
        while not self.accept(")"):
            if self.tokens[self.position + 1][1] == "=":
                keywords.append(self.name())
                self.position += 1
            elif keywords:
                self.fail("another name=value or ')'")
            args.append(self.ranges() if function == "field" and keywords[-1:] == ["range"] else self.expression())
            if self.word != ")" and not self.accept(","):
                self.fail("an operator, ',' or ')'")
        return Call(function, tuple(args), tuple(keywords))

    def ranges(self) -> Node:
        """`[low, high]`, or several of them in another pair of brackets, as one list of ends."""
        ends: list[Node] = []
        is_nested = self.tokens[self.position + 1][1] == "[" and self.accept("[")
        while not ends or (is_nested and self.accept(",")):
            for mark in "[,":
                self.accept(mark) or self.fail(f"'{mark}' of range=[low, high]")
                ends.append(self.expression())
            self.accept("]") or self.fail("']'")
        if is_nested and not self.accept("]"):
            self.fail("',' or ']'")
        return Call("ranges", tuple(ends))
