"""The code that reads and writes the states at one quadrature point."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from retrodict.compiled.code import REAL, REALS, WHOLE, Code, Value, dot
from retrodict.compiled.expressions import Writer

MOST_UNROLLED = 16  # Sums that are kept in registers.


class QuadraturePoint:
    """`sizes` are those of the patch's shape functions."""

    write: Writer

    def __init__(
        self, code: Code, sizes: Sequence[int], num_states: int, piece: Value | int, number: Value | int
    ) -> None:
        _, num_points, num_shapes, self._count = sizes
        self._code, self.number, self.row = code, number, piece * num_points + number
        self._shapes = code.array("shapes") + self.row * (num_shapes * self._count)
        self._rows = code.array("rows", WHOLE) + piece * (num_states * self._count)

    @cached_property
    def weight(self) -> Value:
        return self.read("weights", REAL)

    def read(self, name: str, kind: str) -> Value:
        return self._code.array(name, kind)[self.row]

    def unknown(self, column: int) -> Value:
        return self._code.array("table", REALS)[self.read(f"column {column}", WHOLE)]

    def shape(self, index: int, node: Value | int) -> Value:
        return self._shapes[index * self._count + node]

    def interpolated(self, name: str, in_time: int, state: int, index: int) -> Value:
        code, total = self._code, self._code.variable(0.0)
        vector = code.array(name, REALS) + in_time * code.argument("size")
        for node in code.range(self._count, unrolled=MOST_UNROLLED):
            total.value = total.value + vector[self._rows[state * self._count + node]] * self.shape(index, node)
        return total.value

    def scatter(self, name: str, amounts: Mapping[tuple[int, int, int], Value]) -> None:
        """The transpose of `interpolated`, for an amount under each of its sets of arguments."""
        code = self._code
        for in_time, state in sorted({key[:2] for key in amounts}):
            vector = code.array(name, REALS) + in_time * code.argument("size")
            own = {key[2]: amount for key, amount in amounts.items() if key[:2] == (in_time, state)}
            for node in code.range(self._count, unrolled=MOST_UNROLLED):
                row = self._rows[state * self._count + node]
                vector[row] = dot([self.shape(index, node) for index in own], [*own.values()], vector[row])
