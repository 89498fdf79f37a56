"""The linear algebra of a Rosenbrock step: the exact Jacobian J, and solving with shift*I - J.

The functions are `factor`, which follows `rates` and also gives their derivative in time, and `solve`. Lanes share
their instructions, so there is no pivoting. A poor pivot shows as a large error, and the step is then shortened, which
makes the matrix more nearly diagonal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from retrodict.compiled.code import REALS, WHOLE, Memory, Module, Value
from retrodict.compiled.expressions import Writer
from retrodict.language.algebra import call, tangents
from retrodict.language.tree import ONE, ZERO, Name, Node, walk
from retrodict.models.solver.shared.sparsity import Band, banded
from retrodict.models.solver.shared.stages import Stage, Wiring
from retrodict.models.solver.stepping.system_code import HAS_JACOBIAN, SECOND_INPUT, SystemCode

_MOST_UNROLLED = 8000  # Operations of a sparse LU that are written out. Compiling them takes about a second.
_MOST_ENTRIES = 5000  # Of the factors of a sparse LU, whose substitutions are always written out.
_NARROW = 12  # The loops across a band up to this wide are written out.
_TIME_TANGENT = Name("tangent:time")
_Entries: TypeAlias = Iterator[tuple[tuple[int, int], Value]]
"""Of shift*I - J, by row and column. The code of each is written as it is asked for."""


def _finite(value: Value) -> Value:
    """As at the square root of zero. The error test makes up for the entry that is left out."""
    return value.is_finite().choose(value, 0.0)


@dataclass(frozen=True, eq=False)
class SparseLu:
    """For an ODE: symbolic derivatives, and Gaussian elimination in Markowitz's order.

    Each operation is written out or, where that would be too much code, looked up in a table.
    """

    system: SystemCode
    held: Sequence[set[int]]
    """The components that each rate uses."""
    pivots: Sequence[tuple[int, list[int], list[int]]]
    """In order, each with the later rows in its column and the later columns in its row."""

    @classmethod
    def of(cls, system: SystemCode) -> "SparseLu | None":
        """None if that would be too much code."""
        rank: dict[Node, int] = {component: index for index, component in enumerate(system.form.components)}
        rates = system.hoisted[system.system.rates[-1]].results
        held = [{rank[node] for node in walk(rate, stop=rank.__contains__) if node in rank} for rate in rates]
        across, down = {i: each - {i} for i, each in enumerate(held)}, defaultdict[int, set[int]](set)
        for row, columns in across.items():
            for column in columns:
                down[column].add(row)
        pivots, count = [], 0
        while across and count <= _MOST_ENTRIES:
            pivot = min(across, key=lambda k: len(across[k]) * len(down[k]))
            rows, columns = down[pivot], across.pop(pivot)
            for row in rows:
                across[row] = (across[row] | columns) - {row, pivot}
            for column in columns:
                down[column] = (down[column] | rows) - {column, pivot}
            pivots.append((pivot, sorted(rows), sorted(columns)))
            count += len(rows) + len(columns) + 1
        return cls(system, held, pivots) if count <= _MOST_ENTRIES else None

    @cached_property
    def _slots(self) -> dict[tuple[int, int], int]:
        entries = [
            e for k, rows, columns in self.pivots for e in (*((i, k) for i in [k, *rows]), *((k, j) for j in columns))
        ]
        return {entry: slot for slot, entry in enumerate(entries)}

    num_tangents = 1
    """How many evaluations of the rates' tangent a step's Jacobian is worth."""

    @property
    def num_entries(self) -> int:
        return len(self._slots)

    @property
    def operations(self) -> tuple[int, int]:
        """About how many a factorisation takes, and a solve."""
        return 2 * self._num_updates, len(self._slots)

    @property
    def _num_updates(self) -> int:
        return sum((len(rows) + 1) * (len(columns) + 1) for _, rows, columns in self.pivots)

    def arguments(self, start: int) -> tuple[dict[str, Any], int]:
        shapes = [(len(rows), len(columns)) for _, rows, columns in self.pivots]
        targets = [self._slots[row, column] for _, rows, columns in self.pivots for row in rows for column in columns]
        return {"matrix_at": start, "shapes": shapes, "targets": targets}, start + len(self._slots)

    def module(self, wiring: Wiring) -> Module:
        module = Module()
        with self.system.function(module, "factor") as (writer, work, in_time):
            self._write_factor(writer, work, in_time, wiring)
        with self.system.function(module, "solve") as (_, work, vector):
            matrix, x = work + work.code.argument("matrix_at"), [vector[i] for i in range(len(self.held))]
            for pivot, rows, _ in self.pivots:
                for row in rows:
                    x[row] = x[row] - matrix[self._slots[row, pivot]] * x[pivot]
            for pivot, _, columns in reversed(self.pivots):
                for column in columns:
                    x[pivot] = x[pivot] - matrix[self._slots[pivot, column]] * x[column]
                vector[pivot] = x[pivot] = x[pivot] * matrix[self._slots[pivot, pivot]]
        return module

    def _write_factor(self, writer: Writer, work: Memory, in_time: Memory, wiring: Wiring) -> None:
        form, stage, code = self.system.form, self.system.system.rates[-1], work.code
        rates, matrix = self.system.hoisted[stage].results, work + code.argument("matrix_at")
        ((_, writer),) = self.system.each_point(writer, work, stage, wiring, [])
        still: dict[Node, Node] = dict.fromkeys(form.components, ZERO)
        for row, tree in enumerate(
            tangents(rates, {**still, form.clock: ONE, **self.system.system.delayed}, or_differences=True)
        ):
            in_time[row] = _finite(writer(tree))
        entries = self._entries(writer, work[SECOND_INPUT])
        if self._num_updates <= _MOST_UNROLLED:
            self._write_elimination(matrix, entries)
        else:
            self._write_looped_elimination(matrix, entries)

    def _entries(self, writer: Writer, shift: Value) -> _Entries:
        components, rates = self.system.form.components, self.system.hoisted[self.system.system.rates[-1]].results
        for column, component in enumerate(components):
            rows = [row for row, held in enumerate(self.held) if column in held]
            derivatives = tangents([rates[row] for row in rows], {component: ONE}, or_differences=True)
            for row, derivative in zip(rows, derivatives, strict=True):
                entry = -_finite(writer(derivative))
                yield (row, column), entry + shift if row == column else entry
            if column not in rows:
                yield (column, column), shift

    def _write_elimination(self, matrix: Memory, given: _Entries) -> None:
        entries = defaultdict(lambda: matrix.code.cast(0.0, REALS), given)
        for pivot, rows, columns in self.pivots:
            matrix[self._slots[pivot, pivot]] = inverse = 1.0 / entries[pivot, pivot]
            for column in columns:
                matrix[self._slots[pivot, column]] = entries[pivot, column]
            for row in rows:
                matrix[self._slots[row, pivot]] = multiple = entries[row, pivot] * inverse
                for column in columns:
                    entries[row, column] = entries[row, column] - multiple * entries[pivot, column]

    def _write_looped_elimination(self, matrix: Memory, given: _Entries) -> None:
        """In the slots, each pivot is followed by the rest of its column and then of its row."""
        code, empty = matrix.code, dict(self._slots)
        for entry, value in given:
            matrix[empty.pop(entry)] = value
        for slot in empty.values():
            matrix[slot] = 0.0
        shapes, targets = code.array("shapes", WHOLE), code.array("targets", WHOLE)
        first, done = code.variable(0, WHOLE), code.variable(0, WHOLE)
        for number in code.range(len(self.pivots)):
            pivot, num_rows, num_columns = matrix + first.value, shapes[number * 2], shapes[number * 2 + 1]
            pivot[0] = inverse = 1.0 / pivot[0]
            below, beside = pivot + 1, pivot + (num_rows + 1)
            for row in code.range(num_rows):
                below[row] = multiple = below[row] * inverse
                own = targets + done.value
                for column in code.range(num_columns):
                    target = matrix + own[column]
                    target[0] = target[0] - multiple * beside[column]
                done.value = done.value + num_columns
            first.value = first.value + num_rows + num_columns + 1


class BandLu:
    """For a mesh or a large ODE: one tangent of the whole pipeline for each colour of columns, and a banded LU."""

    def __init__(self, system: SystemCode, wiring: Wiring) -> None:
        self.system, self.wiring, form = system, wiring, system.form
        self.band: Band = banded(system.system.rates, wiring, form.components)
        self._seeds: dict[Stage, dict[Node, Node]] = {}
        self._tangents: dict[Stage, list[Node]] = {}
        self._is_constant = True
        """Whether the Jacobian is, so that it is found once for each solve."""
        variables = [name for names in system.system.variables.values() for name in names]
        in_time = {
            name: call("*", rate, _TIME_TANGENT) for name, rate in {form.clock: ONE, **system.system.delayed}.items()
        }
        for stage in system.system.rates:
            inputs, results = [*form.components, *stage.gathered], system.hoisted[stage].results
            seeds: dict[Node, Node] = {node: Name(f"tangent:{index}") for index, node in enumerate(inputs)}
            in_state = set(walk(*tangents(results, seeds, or_differences=True)))
            self._is_constant &= in_state.isdisjoint([*inputs, *stage.guesses, form.clock, *variables])
            self._seeds[stage] = seeds
            self._tangents[stage] = tangents(results, seeds | in_time, or_differences=True)

    @property
    def num_entries(self) -> int:
        return self.wiring.size * (2 * self.band.width + 1)

    @property
    def operations(self) -> tuple[int, int]:
        size, width = self.wiring.size, self.band.width
        return size * (width + 2) ** 2, size * (2 * width + 12)

    @property
    def num_tangents(self) -> int:
        return self.system.form.is_forced() + (0 if self._is_constant else self.band.num_colours)

    def arguments(self, start: int) -> tuple[dict[str, Any], int]:
        band, size, across = self.band, self.wiring.size, 2 * self.band.width + 1
        by_colour = np.argsort(band.colours[band.columns], kind="stable")
        rows, columns = band.rows[by_colour], band.columns[by_colour]
        found: dict[str, Any] = {"size": size, "num_colours": band.num_colours, "colours": band.colours, "rows": rows}
        found["starts"] = np.searchsorted(band.colours[columns], np.arange(band.num_colours + 1))
        found["places"] = band.rank[rows] * (across - 1) + band.rank[columns] + band.width
        found |= {"num_entries": len(rows), "rank": band.rank, "width": band.width}
        # Rows of zeros at both ends let the loops run past the matrix.
        parts = {"tangents": self.wiring.buffer_size, "entries": len(rows), "matrix": (size + band.width) * across}
        for name, length in (parts | {"vector": size + 2 * band.width}).items():
            found[f"{name}_at"], start = start, start + length
        return found, start

    def module(self, wiring: Wiring) -> Module:
        module = Module()
        with self.system.function(module, "tangent") as (writer, work, out):
            self._write_tangent(writer, work, out)
        with self.system.function(module, "factor") as (_, work, in_time):
            self._write_jacobian(work, in_time)
            self._write_factor(work)
        with self.system.function(module, "solve") as (_, work, vector):
            self._write_solve(work, vector)
        return module

    def _write_tangent(self, writer: Writer, work: Memory, out: Memory) -> None:
        """The tangent of the time is in the first place of `out`."""
        code, system, components = work.code, self.system, self.system.form.components
        source, in_time = work + code.argument("tangents_at"), out[0]
        writer = writer.within({_TIME_TANGENT: lambda: in_time})
        for stage, results in self._tangents.items():
            target = source + system.offset(code, stage) if stage in self.wiring.offsets else out
            seeds = self._seeds[stage]
            for point, inner in system.each_point(writer, work, stage, self.wiring, results, list(seeds.values())):
                here = source + point * len(components)
                loads: dict[Node, Callable[[], Value]] = {
                    c: partial(here.__getitem__, i) for i, c in enumerate(components)
                }
                loads |= {
                    node: partial(system.gather, source, stage, self.wiring, node, point) for node in stage.gathered
                }
                inner = inner.within({seeds[node]: load for node, load in loads.items()})
                for index, result in enumerate(results):
                    target[point * len(results) + index] = _finite(inner(result))

    def _write_jacobian(self, work: Memory, in_time: Memory) -> None:
        code, size = work.code, work.code.argument("size")
        source, entries = work + code.argument("tangents_at"), work + code.argument("entries_at")

        def tangent(colour: "Value | int", of_time: float) -> None:
            for index in code.range(size):
                source[index] = code.array("colours", WHOLE)[index].equals(colour).choose(1.0, 0.0)
            in_time[0] = of_time
            code.call("tangent", [code.table, work.address, in_time.address])

        with code.when(work[HAS_JACOBIAN].equals(0.0)):
            starts, rows = code.array("starts", WHOLE), code.array("rows", WHOLE)
            for colour in code.range(code.argument("num_colours")):
                tangent(colour, 0.0)
                for entry in code.range(starts[colour + 1], starts[colour]):
                    entries[entry] = -in_time[rows[entry]]
            work[HAS_JACOBIAN] = float(self._is_constant)
        if self.system.form.is_forced():
            tangent(-1, 1.0)
        else:
            for index in code.range(size):
                in_time[index] = 0.0

    def _width(self, work: Memory) -> "Value | int":
        return self.band.width if self.band.width <= _NARROW else work.code.argument("width")

    def _write_factor(self, work: Memory) -> None:
        """Row i of the matrix is stored with its diagonal in the middle, where its inverse is left."""
        code, size, width, shift = work.code, work.code.argument("size"), self._width(work), work[SECOND_INPUT]
        matrix, entries, across = work + code.argument("matrix_at"), work + code.argument("entries_at"), width * 2 + 1
        for index in code.range((size + width) * across):
            matrix[index] = 0.0
        places = code.array("places", WHOLE)
        for entry in code.range(code.argument("num_entries")):
            matrix[places[entry]] = entries[entry]
        for row in code.range(size):
            pivot = matrix + (row * across + width)
            pivot[0] = inverse = 1.0 / (pivot[0] + shift)
            for below in code.range(width + 1, 1, _NARROW):
                other = pivot + below * (across - 1)
                other[0] = multiple = other[0] * inverse
                for column in code.range(width + 1, 1, _NARROW):
                    other[column] = other[column] - multiple * pivot[column]

    def _write_solve(self, work: Memory, vector: Memory) -> None:
        code, size, width = work.code, work.code.argument("size"), self._width(work)
        matrix, x = work + code.argument("matrix_at"), work + (code.argument("vector_at") + width)
        rank = code.array("rank", WHOLE)
        for index in code.range(width):
            (x + size)[index] = x[-1 - index] = 0.0
        for index in code.range(size):
            x[rank[index]] = vector[index]
        for side in (-1, 1):
            for turn in code.range(size):
                row = turn if side < 0 else size - 1 - turn
                diagonal, here = matrix + (row * (width * 2 + 1) + width), x + row
                total = code.variable(here[0])
                for gap in code.range(width, unrolled=_NARROW):
                    # The nearest comes last, as it was computed last.
                    total.value = total.value - diagonal[(width - gap) * side] * here[(width - gap) * side]
                here[0] = total.value if side < 0 else total.value * diagonal[0]
        for index in code.range(size):
            vector[index] = x[rank[index]]
