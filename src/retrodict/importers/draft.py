"""A problem in the making: its names, its definitions, and the columns that tell experiments or rows apart."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, sum_of
from retrodict.language.parser import MAX_LENGTH
from retrodict.language.printer import show
from retrodict.language.tree import ZERO, Call, Name, Node, Number, Text, transform

_NUMBER = "a number"  # Among labels, each of which is otherwise an expression.
_LONGEST_PART = MAX_LENGTH // 4


class Draft:
    def __init__(self, taken: Collection[str]) -> None:
        self._taken = set(taken)
        self.define: dict[str, Node] = {}

    def fresh(self, name: str) -> Name:
        """That name, or one like it, for something new."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return Name(name)

    def defined(self, name: str, tree: Node) -> Node:
        """A new name for the tree, unless it is as short as one."""
        if not tree.children:
            return tree
        self.define[(own := self.fresh(name)).name] = tree
        return own

    def column(self, name: str, cells: Sequence[Any], table: dict[str, list[Any]]) -> Name:
        table[(own := self.fresh(name)).name] = list(cells)
        return own

    def text(self, root: Node) -> str:
        """Parts of a tree that is too long for one line become definitions."""
        lengths, root = dict[Node, int](), transform(root, _spelled)

        def shortened(node: Node) -> Node:
            lengths[node] = sum(lengths.get(child, 20) + 4 for child in node.children) or len(show(node))
            if lengths[node] < _LONGEST_PART or not isinstance(node, Call):
                return node
            return self.defined("part", node)

        if len(text := show(root, 2 * MAX_LENGTH)) > MAX_LENGTH // 2:
            text = show(transform(root, shortened), 2 * MAX_LENGTH)
        return text

    def entry(self, tree: Node) -> str | float:
        return tree.value if isinstance(tree, Number) else self.text(tree)

    def definitions(self) -> dict[str, str | float]:
        found: dict[str, str | float] = {}
        while missing := [name for name in self.define if name not in found]:
            found |= {name: self.entry(self.define[name]) for name in missing}
        return found


def _spelled(node: Node) -> Node:
    """Our language has no word for NaN or infinity."""
    if not isinstance(node, Number) or math.isfinite(node.value):
        return node
    return Call("/", (ZERO if math.isnan(node.value) else Number(math.copysign(1, node.value)), ZERO))


def selected(cells: Sequence[Node], numbers: Name, labels: Name) -> tuple[Node, Mapping[str, list[Any]]]:
    """A tree that is each row's cell, and the columns that it needs: one of numbers, one of labels, or both."""
    distinct = list(dict.fromkeys(cells))
    if len(distinct) == 1:
        return distinct[0], {}
    named = {cell: show(cell, 60) for cell in distinct if not isinstance(cell, Number)}
    if len(set(named.values())) < len(named):
        named = {cell: f"formula {index}" for index, cell in enumerate(named, 1)}
    terms: list[Node] = [call("*", Call("==", (labels, Text(label))), cell) for cell, label in named.items()]
    columns: dict[str, list[Any]] = {labels.name: [named.get(cell, _NUMBER) for cell in cells]} if named else {}
    if any(isinstance(cell, Number) and cell.value for cell in distinct):
        columns[numbers.name] = [cell.value if isinstance(cell, Number) else 0.0 for cell in cells]
        terms.append(numbers)
    return sum_of(terms), columns


def undefined(name: str) -> ProblemError:
    return ProblemError(f"{name!r} has no value in the model, the parameter table or a condition. Give it one.")
