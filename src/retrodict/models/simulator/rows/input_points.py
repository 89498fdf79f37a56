"""Rows at the points of the inputs that a simulator is given, so that it sees what happens between readings."""

from collections.abc import Iterable, Mapping

import numpy as np

from retrodict.language.functions import is_text
from retrodict.language.tree import Name, Node, applications
from retrodict.models.simulator.sequence import is_time, snapped
from retrodict.numerics.rows import Columns, distinct_rows, joined, take
from retrodict.problem.series import Series


class InputPoints:
    """The points of all inputs along one column: time, or else the column in which they have most."""

    def __init__(self, nodes: Iterable[Node], inputs: Mapping[str, Series]) -> None:
        uses = applications(nodes, inputs)
        along: dict[str, np.ndarray] = {}
        self.is_shifted = False
        """Whether an input is taken at an expression, such as t - 3, so that its points are not known."""
        for use in uses:
            for arg, knots in zip(use.args, inputs[use.name].knots, strict=True):
                if isinstance(arg, Name) and not is_text(knots):
                    along[arg.name] = np.union1d(along.get(arg.name, knots), knots)
                self.is_shifted |= bool(arg.children)
        self.names = sorted({use.name for use in uses})
        self.axis = max(along, key=lambda name: (is_time(name), len(along[name])), default=None)
        self.points = along.get(self.axis or "", np.zeros(0))
        self.labels = {arg.name for use in uses for arg in use.args if isinstance(arg, Name)} - {self.axis}
        """The other columns that inputs are taken at, each value of which is a series of its own."""

    def added_to(self, table: Columns) -> Columns | None:
        """Each series in order along the axis, with a row for each point. None if those rows cannot be filled in."""
        if self.axis is None or self.is_shifted:
            return None if self.is_shifted else table
        axis, size = self.axis, len(table[self.axis])
        labels = [name for name in table if name in self.labels or is_text(table[name])]
        _, (series_of,) = distinct_rows([(table, size)], labels)
        parts, is_whole = [], True
        for series in range(series_of.max() + 1):
            own = take(table, series_of == series)
            places = np.union1d(own[axis], snapped(self.points, own[axis]))
            if len(places) > len(np.unique(own[axis])):
                if any(name != axis and (column != column[0]).any() for name, column in own.items()):
                    return None
                places = places[::-1] if own[axis][0] > own[axis][-1] and not is_time(axis) else places
                own = {name: np.repeat(column[:1], len(places)) for name, column in own.items()} | {axis: places}
                is_whole = False
            parts.append(own)
        return table if is_whole else joined(parts)
