"""What the likelihood knows of a model: named outputs as functions of conditions and parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.language.arrays import Array, Namespace
from retrodict.language.indexing import check_indices, just_inside
from retrodict.language.printer import show
from retrodict.language.program import Program, refuse_text
from retrodict.language.tree import Apply, Name, Node, applications, is_call, names_in, symbols_in, transform, walk
from retrodict.numerics.rows import Columns, distinct_rows
from retrodict.priors.prior import Prior, Values

Forward: TypeAlias = Callable[[Values, Namespace], list[Array]]
"""From values with one leading axis of draws to one (draw, point) array per probe. A failed run is NaN throughout."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    outputs: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    """What an output is a function of: coordinates first, then any other columns that the model needs."""
    parameters: frozenset[str] = frozenset()
    """The parameters that a run depends on. Any other is applied afterwards, at no cost."""
    text_conditions: frozenset[str] = frozenset()
    domain: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    experiments: str | None = None
    time: str | None = None
    """A coordinate along which outputs may be asked for at unknown places, or at infinity."""

    def with_every_condition(self, root: Node) -> Node:
        """From a tree of the equations, in which a state is a function of the coordinates alone."""

        def change(node: Node) -> Node:
            if not isinstance(node, Apply) or node.name not in self.outputs:
                return node
            more = self.conditions[len(node.args) :]
            return Apply(node.name, (*node.args, *map(Name, more)), (*node.orders, *[0] * len(more)))

        return transform(root, change)


@dataclass(frozen=True, eq=False)
class Timing:
    """The times of a probe that is shifted from its rows' own, as by a delay, which may be unknown."""

    program: Program
    columns: Columns
    unknowns: frozenset[str]


@dataclass(frozen=True, eq=False)
class Probe:
    """A request for one output, or a derivative of it, at some points."""

    output: str
    orders: tuple[int, ...]
    """How often it is differentiated in each of the model's conditions."""
    points: Columns
    """A column for each of the model's conditions."""
    size: int
    place: str
    """Who asks, for messages."""
    rows: np.ndarray | None = None
    """The row of the user's table that each point comes from, for messages."""
    beside: Columns = field(default_factory=dict)
    """The other columns of the table that asks, if it asks at its own rows."""
    timing: Timing | None = None
    """With it, `points` has the times at the middle of the prior."""

    def locate(self, index: int) -> str:
        return self.place if self.rows is None else f"{self.place}, row {self.rows[index]}"


def moving_unknowns(probes: Iterable[Probe]) -> frozenset[str]:
    """Those that move the probes' times, and so cost a run as the model's own parameters do."""
    return frozenset(name for probe in probes if probe.timing for name in probe.timing.unknowns)


def distinct_points(probes: Sequence[Probe], conditions: Sequence[str]) -> tuple[Columns, list[np.ndarray]]:
    """The probes' points without repeats, in order of first appearance, and where each probe's points lie in them."""
    return distinct_rows([(probe.points, probe.size) for probe in probes], conditions)


@dataclass(frozen=True, eq=False)
class RowSet:
    """Rows at which expressions are computed, and what those ask of the model."""

    place: str
    columns: Columns
    size: int
    rows: np.ndarray | None = None
    """As the user numbers them."""
    index: np.ndarray | None = None
    """Where they lie in their dataset."""

    def row_number(self, index: int) -> int | str:
        return index + 1 if self.rows is None else self.rows[index].item()

    def probes(self, nodes: Sequence[Node], signature: Signature, prior: Prior) -> dict[Apply, Probe]:
        """A probe for each use of a model output, or of a derivative of one, in the expressions."""
        self._check_indices(nodes, signature, prior)
        found = {}
        for use in applications(nodes, signature.outputs):
            args = dict(zip(signature.conditions, use.args, strict=True))
            time = args.pop(signature.time, Name(""))  # type: ignore[arg-type]
            fixed = symbols_in(*args.values()) | (symbols_in(time) & set(signature.outputs))
            if unknown := sorted(fixed & {*prior.unknowns, *signature.outputs}):
                raise ProblemError(
                    f"{self.place}: {show(use)} is taken at a place that depends on the unknown {unknown[0]}. "
                    "Move that shift or stretch into the model itself."
                )
            moving, timing = frozenset(symbols_in(time) & set(prior.unknowns)), None
            if moving or (time.children and signature.time in names_in(time)):
                timing = Timing(Program([time]), self.columns, moving)
            places = prior.evaluate(Program(use.args), prior.values(prior.start()) if moving else {}, self.columns)
            with located(self.place):  # Coordinates come first among the conditions.
                refuse_text(use.args[: len(signature.domain)], places[: len(signature.domain)])
            points = {name: np.broadcast_to(x, self.size) for name, x in zip(signature.conditions, places, strict=True)}
            beside = self.columns if use.args == tuple(map(Name, signature.conditions)) else {}
            found[use] = Probe(use.name, use.orders, points, self.size, self.place, self.rows, beside, timing)
        return found

    def _check_indices(self, nodes: Sequence[Node], signature: Signature, prior: Prior) -> None:
        if not (uses := applications(nodes, prior.shapes)):
            return
        rounded = names_in(*(node for node in walk(*uses) if is_call(node, "floor", "ceil")))
        edged = set(rounded) & set(signature.domain) & set(self.columns)
        columns = {**self.columns, **{name: just_inside(self.columns[name], *signature.domain[name]) for name in edged}}
        with located(self.place):
            check_indices(uses, prior.shapes, columns, lambda index: f" in row {self.row_number(index)}")
