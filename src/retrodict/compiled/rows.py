"""Trees at every row of a table, for many draws: their values, their sums over the rows, and the gradient of a sum.

Here the lanes hold neighbouring rows, so that a single draw fills them and no draw's result depends on its batch.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce

import numpy as np

from retrodict.compiled.code import REALS, WHOLE, WHOLES, Memory, Module, Value
from retrodict.compiled.declared import write_element_gradient, write_field_gradient
from retrodict.compiled.expressions import Writer, declared_arguments
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Block, Kernel, Threads, each_block
from retrodict.compiled.leaves import Leaves, Table
from retrodict.language.algebra import adjoints
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Call, Name, Node, Number, applications, largest_without, substitute, walk
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior, Unknown, Values

_CHUNK = 4096  # Rows in a block. Their columns stay in the processor's cache while draw after draw passes over them.
_SECONDS_PER_OPERATION, _OPERATIONS_PER_SINE = 1e-10, 20  # Guesses for one row, to judge what is worth a thread.


class RowKernel:
    """Each method takes the values of `count` draws, and an array (draw, row) for each of the `given` nodes.

    Its code is compiled when it is first called.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        given: Sequence[Node],
        prior: Prior,
        columns: Columns,
        num_rows: int,
        threads: Threads,
    ) -> None:
        self._prior, self._num_rows, self._threads = prior, num_rows, threads
        self._given: list[Node] = [Name(f"given:{index}") for index in range(len(given))]
        roots = [substitute(root, dict(zip(given, self._given, strict=True))) for root in roots]
        self._leaves = leaves = Leaves(roots, self._given, prior, columns, num_rows)
        self._pull_back = TableGradient(leaves.table)
        self._padded = -(-num_rows // WIDTH) * WIDTH
        conditions = dict(zip(leaves.conditions, map(np.ravel, leaves.condition_columns), strict=True))
        uniform: dict[Node, Node] = {
            node: Number(float(x[0])) for node, x in conditions.items() if (x == x[0]).all() and x[0] != 0
        }
        self._roots = [substitute(root, uniform) for root in leaves.roots]
        self._conditions = {node: self._pad(x * 1.0) for node, x in conditions.items() if node not in uniform}
        places = dict(zip(leaves.unknowns, leaves.index_columns, strict=True))
        self._grouped = {node: self._pad(x) for node, x in places.items() if np.ptp(x)}
        """Where in the table of values each row finds these unknowns."""
        self._places = {node: int(np.min(x)) for node, x in places.items() if node not in self._grouped}
        self._fields = {name: self._places[leaves.unknowns[first]] for name, first in leaves.fields.items()}
        self._chunk = max(_CHUNK, WIDTH * leaves.size)
        self._num_chunks = -(-num_rows // self._chunk)

    def each(self, values: Values, given: Sequence[Array], count: int) -> Floats:
        """(draw, root, row)"""
        return self._each(values, given, count)[1]

    def sums(self, values: Values, given: Sequence[Array], count: int) -> Floats:
        """(draw, root)"""
        return self._sums(values, given, count)[0]

    def gradient(self, values: Values, given: Sequence[Array], count: int) -> tuple[Floats, Values, list[Floats]]:
        """`sums`, then the derivatives of the first in the unknowns that it uses, and in each of `given`."""
        sums, cotangents = self._gradient(values, given, count)
        derivatives = self._pull_back(values, sums[:, len(self._roots) :])
        return sums[:, : len(self._roots)], derivatives, list(cotangents.swapaxes(0, 1))

    @cached_property
    def _each(self) -> Callable[..., tuple[Floats, Floats]]:
        return self._compile([], self._roots)

    @cached_property
    def _sums(self) -> Callable[..., tuple[Floats, Floats]]:
        return self._compile(self._roots, [])

    @cached_property
    def _gradient(self) -> Callable[..., tuple[Floats, Floats]]:
        used = set(walk(root := self._roots[0]))
        unknowns = [*(node for node in self._leaves.unknowns if node in used), *applications([root], self._fields)]
        found = adjoints(root, [*self._given, *unknowns])
        return self._compile(self._roots, [found[node] for node in self._given], {x: found[x] for x in unknowns})

    def _pad(self, column: np.ndarray | int) -> np.ndarray:
        return np.pad(np.broadcast_to(column, self._num_rows), (0, self._padded - self._num_rows), mode="edge")

    def _compile(
        self, summed: Sequence[Node], stored: Sequence[Node], slopes: Mapping[Node, Node] | None = None
    ) -> Callable[..., tuple[Floats, Floats]]:
        """A function that gives the sums, with any derivatives in the table of values after them, and the rest."""
        module, width = Module(), len(summed) + (0 if slopes is None else self._leaves.size)
        with each_block(module) as block:
            self._write(block, summed, stored, slopes or {}, width)
        kernel, columns = Kernel(module), enumerate([*self._conditions.values(), *self._grouped.values()])
        fixed = kernel.arguments.given(declared_arguments(self._prior) | {f"column {i}": x for i, x in columns})
        num_operations = len(walk(*summed, *stored, *(slopes or {}).values()))
        num_operations += _OPERATIONS_PER_SINE * self._leaves.size * bool(self._fields)
        seconds = _SECONDS_PER_OPERATION * num_operations * min(self._chunk, self._padded)

        def run(values: Values, given: Sequence[Array], count: int) -> tuple[Floats, Floats]:
            sums, results = np.zeros((self._num_chunks, count, width)), np.empty((count, len(stored), self._padded))
            answers = np.zeros((count, len(given), self._padded))
            for index, answer in enumerate(given):
                answers[:, index, : self._num_rows] = answer
            arrays = {"values": self._leaves.table(values), "given": answers, "sums": sums, "stored": results}
            kernel.run(fixed.given(arrays | {"count": count}), count * self._num_chunks, 0, seconds, self._threads)
            with np.errstate(all="ignore"):
                return reduce(np.add, sums), results[..., : self._num_rows]

        return run

    def _write(
        self, block: Block, summed: Sequence[Node], stored: Sequence[Node], slopes: Mapping[Node, Node], width: int
    ) -> None:
        code, count = block.code, block.code.argument("count")
        draw, first = block.number % count, block.number // count * self._chunk
        table, sums = code.array("values") + draw * self._leaves.size, code.array("sums") + block.number * width
        fields = {name: table + place for name, place in self._fields.items()}
        loads = {node: partial(table.__getitem__, place) for node, place in self._places.items()}
        outer = Writer(code, self._prior, fields, loads)
        by_row = [*self._given, *self._conditions, *self._grouped]
        for node in largest_without([*summed, *stored, *slopes.values()], by_row):
            outer(node)
        totals = [
            *enumerate(summed),
            *((len(summed) + self._places[x], slopes[x]) for x in slopes if x in self._places),
        ]
        running = [code.variable(0.0) for _ in totals]
        lanes = code.lanes([code.cast(lane, WHOLE) for lane in range(WIDTH)])
        for turn in code.range((first + self._chunk).at_most(self._padded) // WIDTH, first // WIDTH):
            row = code.cast(turn, WHOLE) * WIDTH
            is_row = lanes + row < self._num_rows
            write, places = self._at_row(outer, table, draw, row)
            for total, (_, node) in zip(running, totals, strict=True):
                total.update(is_row, total.value + write(node))
            for index, node in enumerate(stored):
                start = (draw * len(stored) + index) * self._padded + row
                (code.array("stored") + start).viewed_as(REALS)[0] = write(node)
            for node in (node for node in slopes if node not in self._places):
                slope, gradient = is_row.choose(write(slopes[node]), 0.0), sums + len(summed)
                if node in places:
                    for lane in range(WIDTH):
                        gradient[places[node][lane]] += slope[lane]
                for use in applications([node], self._fields)[-1:]:
                    unknown, args = self._prior.unknowns[use.name], list(map(write, use.args))
                    own = gradient + self._fields[use.name]
                    if unknown.basis:
                        write_field_gradient(use.name, unknown.basis, own, args, use.orders, slope)
                    elif not any(use.orders):
                        write_element_gradient(unknown.shape, own, args, slope)
        for total, (place, _) in zip(running, totals, strict=True):
            sums[place] += total.value.sum()

    def _at_row(self, outer: Writer, table: Memory, draw: Value, row: Value) -> tuple[Writer, dict[Node, Value]]:
        """A writer for the rows from this one on, and where they find their groups' unknowns."""
        code, places, loaded = outer.code, dict[Node, Value](), dict[Node, Value]()
        for index, node in enumerate([*self._conditions, *self._grouped]):
            if node in self._grouped:
                places[node] = code.array(f"column {index}", WHOLES)[row // WIDTH]
                loaded[node] = table[places[node]]
            else:
                loaded[node] = code.array(f"column {index}", REALS)[row // WIDTH]
        for index, node in enumerate(self._given):
            start = (draw * len(self._given) + index) * self._padded + row
            loaded[node] = (code.array("given") + start).viewed_as(REALS)[0]
        return outer.within({node: partial(loaded.__getitem__, node) for node in loaded}), places


class TableGradient:
    """From derivatives in a table of values to those in the unknowns."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __call__(self, values: Values, gradient: Floats) -> Values:
        parts: list[Values] = []
        for unknown, start in self._table.starts.items():
            if not unknown.basis:
                place = start if unknown.is_number else slice(start, start + len(values[unknown.name].T))
                parts.append({unknown.name: gradient[:, place]})
                continue
            _, sd, length = self._table.prior.evaluate(unknown.program, values, {})
            scaled = gradient[:, start + 1 : start + 1 + len(unknown.basis)]
            if not unknown.needs:
                parts.append({unknown.name: scaled * unknown.basis.amplitudes(sd, length, np)})
                continue
            in_terms, *in_scales = unknown.basis.pull_back(values[unknown.name], sd, length, scaled)
            weights = [gradient[:, start, None], *in_scales]
            parts += [{unknown.name: in_terms}, self._field_priors[unknown].gradient(values, weights, len(scaled))[1]]
        return summed_by_name(parts)

    @cached_property
    def _field_priors(self) -> dict[Unknown, RowKernel]:
        """A weighted sum of each field's mean, sd and length."""
        weights, kernels = [Name(f"weight:{index}") for index in range(3)], {}
        for unknown in filter(lambda unknown: unknown.basis, self._table.starts):
            pairs = zip(weights, unknown.program.roots, strict=True)
            total = reduce(lambda a, b: Call("+", (a, b)), [Call("*", pair) for pair in pairs])
            kernels[unknown] = RowKernel([total], weights, self._table.prior, {}, 1, Threads())
        return kernels


def summed_by_name(parts: Sequence[Values]) -> Values:
    total: Values = {}
    for part in parts:
        for name, x in part.items():
            total[name] = total[name] + x if name in total else x
    return total
