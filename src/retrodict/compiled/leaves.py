"""What compiled trees read: the numbers of a draw, and those of a row of conditions. Text becomes numbers here."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.indexing import flat_index
from retrodict.language.printer import show
from retrodict.language.program import Program, refuse_text
from retrodict.language.tree import Apply, Name, Node, applications, substitute, symbols_in, walk, with_children
from retrodict.numerics.rows import Columns, size_of
from retrodict.priors.prior import Prior, Unknown, Values
from retrodict.problem.series import find_labels


class Table:
    """The numbers of the unknowns that some code reads, side by side."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.size = prior, 0
        self.starts: dict[Unknown, int] = {}

    def start_of(self, unknown: Unknown) -> int:
        """It is added if it is new."""
        if unknown not in self.starts:
            self.starts[unknown], self.size = self.size, self.size + _size_in_table(unknown)
        return self.starts[unknown]

    def __call__(self, values: Values) -> Floats:
        """(draw, number). A field has its mean, and then its coefficients scaled by their amplitudes."""
        count, parts = size_of(values), []
        for unknown in self.starts:
            if not unknown.basis:
                parts.append(values[unknown.name])
                continue
            mean, sd, length = self.prior.evaluate(unknown.program, values, {})
            parts += [mean + np.zeros((count, 1)), values[unknown.name] * unknown.basis.amplitudes(sd, length, np)]
        return np.column_stack(parts) if parts else np.empty((count, 0))


class Leaves:
    """The `roots` rewritten in `unknowns`, `conditions`, the `given` nodes, inputs and fields.

    In row r, `unknowns[j]` is column `index[r, j]` of `table(values)`, which is how a `per` parameter finds its group.
    `conditions[j]`, a largest part that needs the columns alone, is `condition_table[r, j]`.
    """

    def __init__(
        self, roots: Sequence[Node], given: Collection[Node], prior: Prior, columns: Columns, num_rows: int
    ) -> None:
        self._prior, self._columns, self._num_rows = prior, columns, num_rows
        self.unknowns: list[Node] = []
        self.conditions: list[Node] = []
        self.fields: dict[str, int] = {}
        """Where among `unknowns` each has its mean, after which come its coefficients.

        An array whose indices the columns do not settle counts as a field, with its elements there.
        """
        self.table = Table(prior)
        self.index_columns: list[np.ndarray | int] = []
        self.condition_columns: list[Floats] = []
        is_given = set(given).__contains__
        known: set[Node] = set()
        for node in walk(*roots, stop=is_given):
            is_unknown = isinstance(node, Name | Apply) and node.name in prior.unknowns
            if not (is_given(node) or is_unknown) and known.issuperset(node.children):
                known.add(node)
        swaps: dict[Node, Node] = {node: node for node in given}
        self._elements = {
            use for use in applications(roots, prior.shapes) if known.issuperset(use.args) and not any(use.orders)
        }
        for node in walk(*roots, stop=lambda node: is_given(node) or node in known or self._is_group(node)):
            if node not in swaps and not (node in known and is_text(self._computed(node))):
                swaps[node] = self._known(node) if node in known else self._rewritten(node, swaps)
        refuse_text(texts := [root for root in roots if root not in swaps], map(self._computed, texts))
        self.roots = [substitute(root, swaps) for root in roots]
        self.size = self.table.size
        """The numbers of one draw."""

    @cached_property
    def index(self) -> np.ndarray:
        return _side_by_side(self.index_columns, self._num_rows, np.int64)

    @cached_property
    def condition_table(self) -> Floats:
        return _side_by_side(self.condition_columns, self._num_rows, float)

    def _is_group(self, node: Node) -> bool:
        unknown = self._prior.unknowns.get(node.name) if isinstance(node, Apply) else None
        return unknown is not None and (unknown.groups is not None or node in self._elements)

    def _computed(self, node: Node) -> np.ndarray:
        return self._prior.evaluate(Program([node]), {}, self._columns)[0]

    def _known(self, node: Node) -> Node:
        return self._condition(self._computed(node)) if symbols_in(node) else node

    def _condition(self, column: np.ndarray) -> Node:
        self.conditions.append(Name(f"condition:{len(self.conditions)}"))
        self.condition_columns.append(column)
        return self.conditions[-1]

    def _unknown(self, unknown: Unknown, offset: np.ndarray | int) -> Node:
        start = self.table.start_of(unknown)
        self.unknowns.append(Name(f"unknown:{len(self.unknowns)}"))
        self.index_columns.append(start + offset)
        return self.unknowns[-1]

    def _rewritten(self, node: Node, swaps: dict[Node, Node]) -> Node:
        name = node.name if isinstance(node, Name | Apply) else ""
        unknown, series = self._prior.unknowns.get(name), self._prior.inputs.get(name)
        if unknown and unknown.is_number:
            return self._unknown(unknown, 0)
        if unknown and unknown.groups is not None:
            return self._unknown(unknown, self._labels(node, 0, unknown.groups))
        if unknown and node in self._elements:
            place = flat_index(unknown.shape, list(map(self._computed, node.children)))
            found = self._unknown(unknown, np.nan_to_num(place).astype(int))
            return call("+", found, self._condition(0 * place)) if np.isnan(place).any() else found
        if unknown and name not in self.fields:
            self.fields[name] = len(self.unknowns)
            for offset in range(_size_in_table(unknown)):
                self._unknown(unknown, offset)
        children = []
        for axis, child in enumerate(node.children):
            if series and is_text(series.knots[axis]):
                children.append(self._condition(self._labels(node, axis, series.knots[axis]) * 1.0))
            elif child in swaps:
                children.append(swaps[child])
            else:
                refuse_text([child], [self._computed(child)])
        return with_children(node, tuple(children))

    def _labels(self, use: Node, axis: int, labels: np.ndarray) -> np.ndarray:
        assert isinstance(use, Apply)
        if not symbols_in(use.args[axis]) <= {*self._columns, *self._prior.inputs}:
            raise ProblemError(f"In {show(use)}, only a column or a fixed label can pick the group. Use where(...).")
        return find_labels(labels, np.ravel(self._computed(use.args[axis])), use.name)


def _size_in_table(unknown: Unknown) -> int:
    return unknown.axes.stop - unknown.axes.start + bool(unknown.basis)


def _side_by_side(columns: Sequence[np.ndarray | int], num_rows: int, dtype: type) -> np.ndarray:
    table: np.ndarray = np.empty((num_rows, len(columns)), dtype)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table
