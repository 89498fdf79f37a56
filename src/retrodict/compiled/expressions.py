"""Trees to code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from retrodict.compiled.code import REALS, Code, Memory, Value
from retrodict.compiled.declared import field_arguments, series_arguments, write_element, write_field, write_series
from retrodict.compiled.functions import whole_power, write_call
from retrodict.compiled.routines import write_routine
from retrodict.language.tree import VARIABLE, Apply, Call, Node, Number, Routine, placeholders, walk
from retrodict.priors.prior import Prior

_LARGEST_PRODUCT = 16  # Whole powers up to this are multiplied out, which is quicker and differentiable at zero.


@dataclass(frozen=True, eq=False)
class Writer:
    """Writes the code of trees that `Leaves` has rewritten, each shared part once."""

    code: Code
    prior: Prior
    fields: Mapping[str, Memory]
    """The mean of each, and then its coefficients; or the elements of an array."""
    sources: Mapping[Node, Callable[[], Value]]
    """What loads each leaf, if it is needed."""
    written: dict[Node, Value] = field(default_factory=dict)

    def within(self, sources: Mapping[Node, Callable[[], Value]]) -> "Writer":
        """For the body of a loop or a branch, whose values do not outlast it."""
        return replace(self, sources={**self.sources, **sources}, written=dict(self.written))

    def __call__(self, root: Node) -> Value:
        for node in walk(root, stop=lambda node: node in self.written or node in self.sources):
            if node not in self.written:
                self.written[node] = self.code.cast(self._write(node), REALS)
        return self.written[root]

    def _write(self, node: Node) -> Value | float:
        if node in self.sources:
            return self.sources[node]()
        args = [self.written[child] for child in node.children]
        match node:
            case Number(value):
                return value
            case Call(Routine() as routine):
                return write_routine(routine, args[0], args[1], partial(self._body, args[2:]), self.prior.inputs)
            case Call("^", (_, Number(power))) if power % 1 == 0 and 0 < abs(power) <= _LARGEST_PRODUCT:
                return whole_power(args[0], int(power))
            case Call("^", (_, Number(0.5))):
                return args[0].apply("sqrt")
            case Call(function):
                return write_call(function, *args)
            case Apply(name, _, orders) if name in self.prior.inputs:
                return write_series(self.prior.inputs[name], args, orders)
            case Apply(name, _, orders) if shape := self.prior.unknowns[name].shape:
                return write_element(shape, self.fields[name], args, orders)
            case Apply(name, _, orders) if basis := self.prior.unknowns[name].basis:
                return write_field(name, basis, self.fields[name], args, orders)
        raise KeyError(node)

    def _body(self, args: Sequence[Value], tree: Node, variable: Value) -> Value:
        known = {VARIABLE: variable, **dict(zip(placeholders(len(args)), args, strict=True))}
        return replace(self, sources={}, written=known)(tree)


def declared_arguments(prior: Prior) -> dict[str, Any]:
    """The tables that the code of inputs and fields reads."""
    arguments: dict[str, Any] = {}
    for series in prior.inputs.values():
        arguments |= series_arguments(series)
    for name, unknown in prior.unknowns.items():
        arguments |= field_arguments(name, unknown.basis) if unknown.basis else {}
    return arguments
