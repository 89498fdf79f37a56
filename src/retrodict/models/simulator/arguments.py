"""What a simulator is given for each name that it asks for, and the runs that a set of probes needs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.arrays import Array, Namespace
from retrodict.language.indexing import Shape, check_indices, element_labels, index_columns, index_names
from retrodict.language.program import Program
from retrodict.language.tree import Name, Node, is_call, names_in, symbols_in
from retrodict.likelihood.signature import Probe, Signature
from retrodict.models.simulator.workers.job import RunSpec
from retrodict.numerics.rows import Columns, size_of
from retrodict.priors.prior import Prior, Values
from retrodict.problem.problem import Problem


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
        self.shapes: dict[str, Shape] = {}
        """Those of the `numbers` that are arrays."""
        resolver = problem.reaching([*columns, *single]).resolver(outputs)
        unknowns = set(problem.parameters)
        groups = {parameter.per for parameter in problem.parameters.values() if parameter.per}
        for name in dict.fromkeys([*columns, *single]):
            with located(f"[model] {name}"):
                shape = resolver.shape_named(name)
                node = expand_derivatives(resolver.elementwise(shape).resolve(Name(name)))
                symbols, needed = symbols_in(node), set(names_in(node)) - unknowns - set(index_names(shape))
                if shape:
                    self.shapes[name] = shape
                if symbols & set(outputs):
                    raise ProblemError("This is, or uses, an output of the model. Give the input another name.")
                if not symbols & unknowns:
                    if needed and name in columns:
                        self.columns[name] = node
                    if not needed or name in single:
                        self.constants[name] = node
                elif needed <= groups or name in single:
                    self.numbers[name] = node
                else:
                    raise ProblemError(
                        f"This depends both on an unknown and on the column {min(needed - groups)}, but a simulator "
                        "takes unknowns as single numbers. Pass them separately and combine them inside it."
                    )
        self.numbers = dict(sorted(self.numbers.items()))
        parameters = frozenset(symbols_in(*self.numbers.values()) & unknowns)
        indices = {name for shape in self.shapes.values() for name in index_names(shape)}
        self.splitting = _columns_in([*self.numbers.values(), *self.constants.values()], unknowns | indices)
        self._wholes = [
            name for name in self.numbers if name in unknowns and is_call(problem.prior_of(name), "integer")
        ]
        self.conditions = tuple(dict.fromkeys([*_columns_in(self.columns.values(), unknowns), *self.splitting]))
        self.signature = Signature(outputs=self.outputs, conditions=self.conditions, parameters=parameters)
        self._programs = [Program(list(nodes.values())) for nodes in (self.numbers, self.constants, self.columns)]

    def spec(self, table: Columns, prior: Prior) -> tuple[RunSpec, Columns]:
        """What a run at a table's rows is given besides its numbers, and the table's value of each splitting column."""
        labels = {name: table[name][:1] for name in self.splitting}
        fixed = zip(self.constants, prior.evaluate(self._programs[1], {}, labels), strict=True)
        constants = {name: np.ravel(x)[0].item() for name, x in fixed}
        # A whole number in [define] stays one, so that it can count steps or cells.
        constants |= {name: x for name, x in self.problem.define.items() if name in constants and type(x) is int}
        varying = zip(self.columns, prior.evaluate(self._programs[2], {}, table), strict=True)
        columns = {name: np.array(np.broadcast_to(x, size_of(table))) for name, x in varying}
        check_indices(list(self.numbers.values()), prior.shapes, labels)
        each = [element_labels(name, self.shapes[name]) if name in self.shapes else [name] for name in self.numbers]
        names = tuple(label for some in each for label in some)
        return RunSpec(names, constants, columns, self.outputs, self.shapes, self._wholes), labels

    def rows(self, values: Values, labels: Columns, prior: Prior, xp: Namespace = np) -> Array:
        """(draw, number)."""
        count = size_of(values)
        indices = {name: x for shape in self.shapes.values() for name, x in index_columns(shape).items()}
        numbers = prior.evaluate(self._programs[0], values, {**labels, **indices}, xp=xp)
        sizes = [math.prod(self.shapes.get(name, ())) for name in self.numbers]
        parts = [xp.broadcast_to(x, (count, size)) for x, size in zip(numbers, sizes, strict=True)]
        return xp.concatenate([xp.zeros((count, 0)), *parts], axis=1)


def _columns_in(nodes: Collection[Node], unknowns: Collection[str]) -> list[str]:
    return [name for name in dict.fromkeys(name for node in nodes for name in names_in(node)) if name not in unknowns]


@dataclass(frozen=True, eq=False)
class RunLayout:
    """The tables of conditions that a simulator is given, each in a run of its own."""

    tables: Sequence[Columns]
    places: Sequence[np.ndarray]
    """For each probe, where its points lie among the rows of all the tables."""
    is_compact: bool
    """Whether it holds the probes' distinct points and no more."""


@dataclass(frozen=True, eq=False)
class RunGroup:
    """The conditions that one run covers."""

    spec: RunSpec
    labels: Columns
    """Its one value of each splitting column."""
    needed: np.ndarray
    """(output, condition). A run is free to give NaN elsewhere."""

    def failed(self, outputs: np.ndarray) -> np.ndarray:
        """Whether runs (..., output, condition) lack a number that is needed."""
        return ~(np.isfinite(outputs) | ~self.needed).all((-2, -1))


class RunPlan:
    """From values to rows of arguments for each group, and from the groups' outputs to the probes."""

    def __init__(self, arguments: Arguments, probes: Sequence[Probe], prior: Prior, layout: RunLayout) -> None:
        self.arguments, self.prior, self.layout = arguments, prior, layout
        ends = np.cumsum([size_of(table) for table in layout.tables])
        self._wanted = [(arguments.outputs.index(p.output), at) for p, at in zip(probes, layout.places, strict=True)]
        self.needed = np.zeros((len(arguments.outputs), ends[-1]), bool)
        for output, place in self._wanted:
            self.needed[output, place] = True
        parts = zip(layout.tables, np.split(self.needed, ends[:-1], axis=1), strict=True)
        self.groups = [RunGroup(*arguments.spec(table, prior), needed) for table, needed in parts]

    def rows(self, values: Values, group: RunGroup, xp: Namespace = np) -> Array:
        return self.arguments.rows(values, group.labels, self.prior, xp)

    def answers(self, outputs: Sequence[Array], xp: Namespace = np) -> list[Array]:
        """Each probe's (draw, point), NaN throughout for a draw of which any part failed."""
        whole = outputs[0] if len(outputs) == 1 else xp.concatenate(outputs, axis=-1)
        good = (xp.isfinite(whole) | ~self.needed).all((1, 2))[:, None]
        return [xp.where(good, whole[:, output][:, place], np.nan) for output, place in self._wanted]
