"""What a simulator is given for each name that it asks for, and the runs that a set of probes needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.core.model import Columns, Probe, distinct_points
from retrodict.core.prior import Prior, Values
from retrodict.core.problem import Problem
from retrodict.core.rows import distinct_rows
from retrodict.errors import ProblemError, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.arrays import Array, Namespace
from retrodict.language.program import Program
from retrodict.language.tree import Name, Node, names_in, symbols_in
from retrodict.models.simulation.job import Request


class Arguments:
    """Sorts names into numbers that change from run to run, constants, and columns.

    A run gets one value of each unknown. So per-group parameters, and any column in `single`, split the conditions
    into groups, each with a run of its own.
    """

    def __init__(
        self, problem: Problem, outputs: Sequence[str], columns: Sequence[str], single: Sequence[str] = ()
    ) -> None:
        """Names in `columns` are passed as arrays, unless they are unknowns or constants."""
        self.problem, self.outputs = problem, tuple(outputs)
        self.numbers: dict[str, Node] = {}
        self.constants: dict[str, Node] = {}
        self.columns: dict[str, Node] = {}
        resolver = problem.resolver(outputs)
        unknowns = set(problem.parameters)
        groups = {parameter.per for parameter in problem.parameters.values() if parameter.per}
        for name in dict.fromkeys([*columns, *single]):
            with located(f"[model] {name}"):
                node = expand_derivatives(resolver.resolve(Name(name)))
                symbols, needed = symbols_in(node), set(names_in(node)) - unknowns
                if symbols & set(outputs):
                    raise ProblemError("This is, or uses, an output of the model. Give the input another name.")
                if not symbols & unknowns:
                    self.columns |= {name: node} if needed and name in columns else {}
                    self.constants |= {name: node} if not needed or name in single else {}
                elif needed <= groups or name in single:
                    self.numbers[name] = node
                else:
                    raise ProblemError(
                        f"This depends both on an unknown and on the column {min(needed - groups)}, but a simulator "
                        "takes unknowns as single numbers. Pass them separately and combine them inside it."
                    )
        self.numbers = dict(sorted(self.numbers.items()))
        self.parameters = frozenset(symbols_in(*self.numbers.values()) & unknowns)
        self.splitting = _columns_in([*self.numbers.values(), *self.constants.values()], unknowns)
        self.conditions = tuple(dict.fromkeys([*_columns_in(self.columns.values(), unknowns), *self.splitting]))


def _columns_in(nodes: Collection[Node], unknowns: Collection[str]) -> list[str]:
    return [name for name in dict.fromkeys(name for node in nodes for name in names_in(node)) if name not in unknowns]


@dataclass(frozen=True, eq=False)
class Group:
    """The conditions that one run covers."""

    request: Request
    labels: Columns
    """Its one value of each splitting column."""
    members: np.ndarray
    """Where its conditions lie among all."""


class Plan:
    """From values to rows of arguments for each group, and from the groups' outputs to the probes."""

    def __init__(self, arguments: Arguments, probes: Sequence[Probe], prior: Prior) -> None:
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: {probe.output} comes from a simulator, so d(...) cannot differentiate it. "
                    "Have the simulator give the derivative as another output."
                )
        self.arguments, self.prior = arguments, prior
        self._program = Program(list(arguments.numbers.values()))
        points, places = distinct_points(probes, arguments.conditions)
        self.size = max(map(len, points.values()), default=1)
        self._wanted = [(arguments.outputs.index(p.output), place) for p, place in zip(probes, places, strict=False)]
        self.needed = np.zeros((len(arguments.outputs), self.size), bool)
        """(output, condition). A run is free to give NaN elsewhere."""
        for output, place in self._wanted:
            self.needed[output, place] = True
        _, (group_of,) = distinct_rows([(points, self.size)], arguments.splitting)
        self.groups = [self._group(points, np.flatnonzero(group_of == group)) for group in range(group_of.max() + 1)]
        self._order = np.argsort(np.concatenate([group.members for group in self.groups]))

    def _group(self, points: Columns, members: np.ndarray) -> Group:
        arguments, own = self.arguments, {name: column[members] for name, column in points.items()}
        labels = {name: own[name][:1] for name in arguments.splitting}
        columns = {name: np.array(np.broadcast_to(x, len(members))) for name, x in self._of(arguments.columns, own)}
        constants = {name: np.ravel(x)[0].item() for name, x in self._of(arguments.constants, labels)}
        # A whole number in [define] stays one, so that it can count steps or cells.
        constants |= {name: x for name, x in arguments.problem.define.items() if name in constants and type(x) is int}
        return Group(Request(tuple(arguments.numbers), constants, columns, arguments.outputs), labels, members)

    def _of(self, nodes: dict[str, Node], columns: Columns) -> list[tuple[str, Any]]:
        return list(zip(nodes, self.prior.evaluate(Program(list(nodes.values())), {}, columns), strict=True))

    def rows(self, values: Values, group: Group, xp: Namespace = np) -> Array:
        """(draw, number)."""
        count = max(map(len, values.values()), default=1)
        numbers = self.prior.evaluate(self._program, values, group.labels, xp=xp)
        return xp.concatenate([xp.zeros((count, 0)), *(xp.broadcast_to(x, (count, 1)) for x in numbers)], axis=1)

    def failed(self, group: Group, outputs: np.ndarray) -> np.ndarray:
        """(run,), for one group's (run, output, condition)."""
        return ~(np.isfinite(outputs) | ~self.needed[:, group.members]).all((1, 2))

    def answers(self, outputs: Sequence[Array], xp: Namespace = np) -> list[Array]:
        """Each probe's (draw, point), NaN throughout for a draw of which any part failed."""
        whole = outputs[0] if len(outputs) == 1 else xp.concatenate(outputs, axis=-1)[..., self._order]
        good = (xp.isfinite(whole) | ~self.needed).all((1, 2))[:, None]
        return [xp.where(good, whole[:, output][:, place], np.nan) for output, place in self._wanted]
