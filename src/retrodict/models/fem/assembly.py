"""An integral as machine code, with one draw in each SIMD lane: its value, its matrix, and its adjoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from retrodict.compiled.code import REAL, REALS, WHOLE, Code, Module, Value, dot
from retrodict.compiled.declared import write_element_gradient, write_field_gradient
from retrodict.compiled.expressions import Writer, declared_arguments
from retrodict.compiled.kernel import Arguments, Block, Kernel, each_block
from retrodict.compiled.leaves import Leaves, Table
from retrodict.compiled.rows import TableGradient, summed_by_name
from retrodict.language.algebra import adjoints, call, sum_of
from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.language.tree import (
    Apply,
    Name,
    Node,
    Number,
    applications,
    largest_without,
    substitute,
    symbols_in,
    walk,
)
from retrodict.models.equations.statements import normal_name
from retrodict.models.fem.discretisation import Discretisation, Integral
from retrodict.models.fem.quadrature_point import MOST_UNROLLED, QuadraturePoint
from retrodict.models.fem.sparse_lu import run, zeros
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior, Values

_RATE = Name("rate:")
"""How fast each time derivative of a state changes with the one below it, in an implicit step."""


class Assembler:
    """States come as `inputs` (time order, row, lane). Each method adds to the arrays that it is given.

    A field at places that nothing moves is computed beforehand for all the points, and handed to the code.
    """

    def __init__(self, integral: Integral, discretisation: Discretisation, prior: Prior, experiment: Columns) -> None:
        self._discretisation, self._prior, form = discretisation, prior, discretisation.form
        self._patch = patch = integral.patch
        roots, size = list(integral.integrands.values()), patch.weights.size
        columns = {name: np.repeat(cell, size) for name, cell in experiment.items()}
        columns |= discretisation.columns(patch.cells, patch.points)
        if patch.normals is not None:
            columns |= dict(zip(map(normal_name, form.space), patch.normals.reshape(size, -1).T, strict=True))
        fields = [name for name, unknown in prior.unknowns.items() if unknown.basis]
        fixed = [use for use in applications(roots, fields) if symbols_in(*use.args) <= {*columns, *prior.inputs}]
        self._fields = [_FixedField(use, prior, columns, size) for use in fixed]
        self._uses = {use: Name(f"use:{index}") for index, use in enumerate(form.system.uses(*roots))}
        self._given = [Name(f"field:{index}") for index in range(len(fixed))]
        swaps: dict[Node, Node] = dict(zip([*self._uses, *fixed], [*self._uses.values(), *self._given], strict=True))
        slopes: dict[tuple[int, ...], Node] = {}
        for (*key, in_time), node in discretisation.jacobian(integral.integrands).items():
            term = call("*", call("^", _RATE, Number(float(in_time))), node)
            slopes[*key,] = call("+", slopes.get(tuple(key), Number(0.0)), term)
        self._clock = Name(form.time or "time:")
        roots = [substitute(root, swaps) for root in (*roots, *slopes.values())]
        self._leaves = leaves = Leaves(roots, [*swaps.values(), self._clock, _RATE], prior, columns, size)
        self._integrands = dict(zip(integral.integrands, leaves.roots, strict=False))
        self._slopes = dict(zip(slopes, leaves.roots[len(self._integrands) :], strict=True))
        self._blocks = sorted({(equation, state) for equation, _, state, _ in slopes})
        places = dict(zip(leaves.unknowns, leaves.index_columns, strict=True))
        self._places = {node: int(np.min(index)) for node, index in places.items() if not np.ptp(index)}
        """In the table of values, of the unknowns that are the same at every point."""
        self._by_point = {node: np.ravel(index) for node, index in places.items() if node not in self._places}
        self._by_point |= {
            n: np.broadcast_to(x, size) * 1.0 for n, x in zip(leaves.conditions, leaves.condition_columns, strict=True)
        }
        self._rows = np.ascontiguousarray(discretisation.rows[:, patch.nodes].swapaxes(0, 1))
        """(piece, state, local node)"""
        self._pull_back, self.has_unknowns = TableGradient(leaves.table), bool(leaves.size or fixed)

    def loaded(self, values: Values) -> dict[str, Floats]:
        """What the code reads of a draw for each lane."""
        arrays = {name.name: field.at(values) for name, field in zip(self._given, self._fields, strict=True)}
        return arrays | {"table": np.ascontiguousarray(self._leaves.table(values).T)}

    def add_vector(self, loaded: Mapping[str, Floats], inputs: Floats, time: float, vector: Floats) -> None:
        if self._integrands:
            kernel, arguments = self._vector
            run(kernel, arguments.given({**loaded, "inputs": inputs, "time": time, "vector": vector}))

    def add_matrix(
        self, loaded: Mapping[str, Floats], inputs: Floats, time: float, rate: float, entries: Floats
    ) -> None:
        if self._slopes:
            kernel, arguments = self._matrix
            given = {**loaded, "inputs": inputs, "time": time, "rate": rate, "entries": entries}
            run(kernel, arguments.given(given), len(self._slopes) * self._patch.shapes[0, :, 0].size)

    def add_pull_back(
        self,
        loaded: Mapping[str, Floats],
        inputs: Floats,
        time: float,
        adjoint: Floats,
        sums: dict[str, Floats],
        in_inputs: Floats | None,
    ) -> None:
        """The derivatives of `adjoint` times the vector: in what was loaded to `sums`, and in the inputs if wanted."""
        if not sums:
            sums |= {f"in {name}": zeros(len(array)) for name, array in loaded.items()}
        kernel, arguments = self._adjoint if in_inputs is None else self._whole_adjoint
        given = {**loaded, **sums, "inputs": inputs, "time": time, "adjoint": adjoint, "in inputs": in_inputs}
        run(kernel, arguments.given(given))

    def in_values(self, values: Values, sums: Mapping[str, Floats]) -> Values:
        """From the `sums` to the derivatives in the unknowns."""
        parts = [
            field.pull_back(values, sums[f"in {n.name}"]) for n, field in zip(self._given, self._fields, strict=True)
        ]
        return summed_by_name([*parts, self._pull_back(values, sums["in table"].T)])

    @cached_property
    def _vector(self) -> tuple[Kernel, Arguments]:
        return self._compiled(self._write_vector)

    @cached_property
    def _matrix(self) -> tuple[Kernel, Arguments]:
        kernel, arguments = self._compiled(self._write_matrix)
        rows, pattern = self._rows, self._discretisation.pattern
        slots = [pattern.slots(rows[:, equation, :, None], rows[:, state, None]) for equation, state in self._blocks]
        return kernel, arguments.given({f"slots {index}": own for index, own in enumerate(slots)})

    @cached_property
    def _adjoint(self) -> tuple[Kernel, Arguments]:
        return self._compiled(partial(self._write_adjoint, with_inputs=False))

    @cached_property
    def _whole_adjoint(self) -> tuple[Kernel, Arguments]:
        return self._compiled(partial(self._write_adjoint, with_inputs=True))

    def _compiled(self, write: Callable[[Block], None]) -> tuple[Kernel, Arguments]:
        """The sizes of the mesh are arguments, so that every refinement shares the code."""
        module, patch = Module(), self._patch
        with each_block(module) as block:
            write(block)
        arrays = {
            "shapes": patch.shapes,
            "weights": patch.weights,
            "rows": self._rows,
            "size": self._discretisation.size,
        }
        arrays |= {f"column {index}": column for index, column in enumerate(self._by_point.values())}
        kernel = Kernel(module)
        return kernel, kernel.arguments.given(arrays | declared_arguments(self._prior) | {"count": len(patch.cells)})

    def _outer(self, code: Code, roots: Sequence[Node]) -> Writer:
        """With all that is the same at every point already written."""
        table, leaves = code.array("table", REALS), self._leaves
        loads: dict[Node, Callable[[], Value]] = {
            node: partial(table.__getitem__, at) for node, at in self._places.items()
        }
        loads |= {self._clock: partial(code.argument, "time", REAL), _RATE: partial(code.argument, "rate", REAL)}
        fields = {name: table + self._places[leaves.unknowns[first]] for name, first in leaves.fields.items()}
        outer = Writer(code, self._prior, fields, loads)
        for node in largest_without(roots, self._varying):
            outer(node)
        return outer

    @cached_property
    def _weights(self) -> dict[tuple[int, int], Node]:
        """The adjoint state, or its derivative, that meets each integrand."""
        return {key: Name(f"adjoint:{index}") for index, key in enumerate(self._integrands)}

    @property
    def _varying(self) -> list[Node]:
        return [*self._uses.values(), *self._given, *self._by_point, *self._weights.values()]

    def _points(self, outer: Writer, piece: Value | int) -> Iterator[QuadraturePoint]:
        code, form = outer.code, self._discretisation.form
        for number in code.range(self._patch.weights.shape[1]):
            point = QuadraturePoint(code, self._patch.shapes.shape, self._rows.shape[1], piece, number)
            loads: dict[Node, Callable[[], Value]] = {}
            for use, name in self._uses.items():
                in_time, index = form.orders(use)
                loads[name] = partial(point.interpolated, "inputs", in_time, form.system.states.index(use.name), index)
            loads |= {name: partial(point.interpolated, "adjoint", 0, *key) for key, name in self._weights.items()}
            loads |= {name: partial(point.read, name.name, REALS) for name in self._given}
            for index, node in enumerate(self._by_point):
                is_known = node in self._leaves.conditions
                loads[node] = (
                    partial(point.read, f"column {index}", REAL) if is_known else partial(point.unknown, index)
                )
            point.write = outer.within(loads)
            yield point

    def _write_vector(self, block: Block) -> None:
        outer = self._outer(block.code, list(self._integrands.values()))
        for piece in block.code.range(block.code.argument("count")):
            for point in self._points(outer, piece):
                point.scatter(
                    "vector", {(0, *key): point.write(node) * point.weight for key, node in self._integrands.items()}
                )

    def _write_matrix(self, block: Block) -> None:
        """Each trial function's share of each integrand is stored for all points, and then met with the tests."""
        code, (_, num_points, _, count) = block.code, self._patch.shapes.shape
        outer = self._outer(code, list(self._slopes.values()))
        trials = {
            key: block.work + i * num_points * count for i, key in enumerate(sorted({k[:3] for k in self._slopes}))
        }
        chunk = max(size for size in range(1, MOST_UNROLLED + 1) if not count % size)
        for piece in code.range(code.argument("count")):
            for point in self._points(outer, piece):
                slopes = {key: point.write(node) * point.weight for key, node in self._slopes.items()}
                for node in code.range(count, unrolled=MOST_UNROLLED):
                    for key, stored in trials.items():
                        own = {k[3]: slope for k, slope in slopes.items() if k[:3] == key}
                        stored[point.number * count + node] = dot([point.shape(i, node) for i in own], [*own.values()])
            for index, (equation, state) in enumerate(self._blocks):
                for start in code.range(count * count // chunk):
                    test, first = start * chunk // count, start * chunk % count
                    sums = [code.variable(0.0) for _ in range(chunk)]
                    for number in code.range(num_points):
                        point = QuadraturePoint(code, self._patch.shapes.shape, self._rows.shape[1], piece, number)
                        for key in [key for key in trials if key[::2] == (equation, state)]:
                            shape, stored = point.shape(key[1], test), trials[key] + (number * count + first)
                            for offset, total in enumerate(sums):
                                total.value = total.value + stored[offset] * shape
                    slots = code.array(f"slots {index}", WHOLE) + (piece * count * count + start * chunk)
                    for offset, total in enumerate(sums):
                        code.array("entries", REALS)[slots[offset]] += total.value

    def _write_adjoint(self, block: Block, with_inputs: bool) -> None:
        code, leaves, form = block.code, self._leaves, self._discretisation.form
        root = sum_of(call("*", self._weights[key], node) for key, node in self._integrands.items())
        used = set(walk(root))
        unknowns = [*(node for node in leaves.unknowns if node in used), *applications([root], leaves.fields)]
        uses = self._uses if with_inputs else {}
        slopes = adjoints(root, [*unknowns, *self._given, *uses.values()])
        outer = self._outer(code, list(slopes.values()))
        totals = {node: code.variable(0.0) for node in unknowns if set(walk(node)).isdisjoint(self._varying)}
        for piece in code.range(code.argument("count")):
            for point in self._points(outer, piece):
                found = {node: point.write(slope) * point.weight for node, slope in slopes.items()}
                for node in unknowns:
                    if node in totals:
                        totals[node].value += found[node]
                    elif node in self._by_point:
                        place = point.read(f"column {list(self._by_point).index(node)}", WHOLE)
                        code.array("in table", REALS)[place] += found[node]
                    else:
                        self._add_to_table(point.write, node, found[node])
                for name in self._given:
                    code.array(f"in {name.name}", REALS)[point.row] += found[name]
                orders = {name: (form.system.states.index(use.name), *form.orders(use)) for use, name in uses.items()}
                point.scatter("in inputs", {(k, state, i): found[name] for name, (state, k, i) in orders.items()})
        for node, total in totals.items():
            self._add_to_table(outer.within({}), node, total.value)

    def _add_to_table(self, write: Writer, node: Node, slope: Value) -> None:
        sums = write.code.array("in table", REALS)
        if not isinstance(node, Apply):
            sums[self._places[node]] += slope
            return
        unknown, args = self._prior.unknowns[node.name], list(map(write, node.args))
        own = sums + self._places[self._leaves.unknowns[self._leaves.fields[node.name]]]
        if unknown.basis:
            write_field_gradient(node.name, unknown.basis, own, args, node.orders, slope)
        elif not any(node.orders):
            write_element_gradient(unknown.shape, own, args, slope)


class _FixedField:
    def __init__(self, use: Apply, prior: Prior, columns: Columns, size: int) -> None:
        unknown = prior.unknowns[use.name]
        assert unknown.basis
        places = [np.broadcast_to(x, size) for x in prior.evaluate(Program(use.args), {}, columns)]
        self._transform, self._has_mean = unknown.basis.transform(places, use.orders), not any(use.orders)
        self._table = Table(prior)
        self._table.start_of(unknown)
        self._pull_back = TableGradient(self._table)

    def at(self, values: Values) -> Floats:
        """(point, lane)"""
        numbers = self._table(values).T
        found = self._transform(numbers[1:])
        return found + numbers[0] if self._has_mean and numbers[0].any() else found

    def pull_back(self, values: Values, cotangents: Floats) -> Values:
        in_mean = np.ones(len(cotangents)) @ cotangents * self._has_mean
        return self._pull_back(values, np.vstack([in_mean, self._transform.transposed(cotangents)]).T)
