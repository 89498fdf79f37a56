"""Dividing draws and experiments into batches of solves, and putting their answers together."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.tree import Name, applications
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.equations.system import System
from retrodict.models.solver.choice import BackendFactory
from retrodict.models.solver.shared.batch import SolveBatch, StateQuery
from retrodict.numerics.rows import size_of
from retrodict.priors.prior import Unknown, Values
from retrodict.problem.series import find_labels

_SOLVES_AT_ONCE = 16  # Experiments in one batch stop at each other's times, so there should not be many.
_MAX_FORWARD_DIRECTIONS = 32  # Up to so many, forward-mode derivatives compile and run faster than reverse-mode ones.


class BoundSolver:
    """A solver bound to some probes, ready to answer them for any draws at any refinement."""

    def __init__(self, system: System, probes: Sequence[Probe], scope: Scope, make_backend: BackendFactory) -> None:
        self.system, self.prior, unknowns = system, scope.prior, scope.prior.unknowns
        fields = [unknowns[name] for name in system.parameters if unknowns[name].basis]
        self.parameters = sorted(system.parameters.union(*(field.needs for field in fields)))
        self.columns, self._solves = distinct_points(probes, system.columns)
        self.num_solves = 1 + max((int(solves.max(initial=0)) for solves in self._solves), default=0)
        uses = [system.state(probe.output, probe.orders[: len(system.coordinates)]) for probe in probes]
        self.queries = list(map(StateQuery, uses, map(system.points, probes)))
        solves = np.unique(np.linspace(0, self.num_solves - 1, _SOLVES_AT_ONCE).astype(int))
        middle = self.prior.values(self.prior.start()[None])
        self.backend = make_backend(scope, SolveBatch(self.prior, middle, self.columns, np.zeros_like(solves), solves))
        self._per = {name: per for name in self.parameters if (per := _own_group(system, unknowns[name]))}
        self.directions = {name: 1 if name in self._per else len(unknowns[name].labels) for name in self.parameters}
        """How many tangents of each unknown give all the derivatives in it."""
        self._batch_size = cache(self.backend.batch_size)

    def table(self, values: Values) -> Floats:
        """(draw, number): the values that the equations use."""
        count = size_of(values)
        return np.column_stack([np.empty((count, 0)), *(values[name] for name in self.parameters)])

    def groups_at(self, name: str, probe: int) -> np.ndarray | None:
        """The one group of an unknown that each of a probe's points depends on, if that is so."""
        if name not in self._per:
            return None
        groups = np.asarray(self.prior.unknowns[name].groups)
        return find_labels(groups, self.columns[self._per[name]], name)[self._solves[probe]]

    def answer(self, values: Values, refinement: float, xp: Namespace = np) -> list[Array]:
        """(draw, point) for each probe. A draw that fails in any experiment is NaN throughout."""
        if xp is np:
            return self.solve(values, refinement)[0]
        with np.errstate(all="ignore"):
            return self._traced(values, refinement, xp) if self.queries else []

    def solve(self, values: Values, refinement: float) -> tuple[list[Floats], np.ndarray]:
        """The answers, and which draws the solver gave up on, as opposed to finding them impossible."""
        count = size_of(values)
        if not any(len(query.points) for query in self.queries) or not count:
            return [np.empty((count, len(query.points))) for query in self.queries], np.zeros(count, bool)
        with np.errstate(all="ignore"):
            batch = SolveBatch(self.prior, values, self.columns, np.arange(count), np.zeros(count, int))
            answers = [np.empty((count, len(query.points))) for query in self.queries]
            gave_up = np.zeros(count, bool)
            for draws, solves in self._batches(values, count, self._batch_size(refinement)):
                parts, stopped = self._batch(batch, draws, solves, refinement)
                gave_up[draws] |= stopped
                for answer, part, owner in zip(answers, parts, self._solves, strict=True):
                    answer[np.ix_(draws, np.isin(owner, solves))] = part
        failed = ~np.all([np.isfinite(answer).all(1) for answer in answers], axis=0)
        for answer in answers:
            answer[failed] = np.nan
        return answers, gave_up

    def _traced(self, values: Values, refinement: float, xp: Namespace) -> list[Array]:
        from retrodict.models.solver.sensitivities import with_forward_sensitivities

        first, forward = np.zeros(1, int), sum(self.directions.values()) <= _MAX_FORWARD_DIRECTIONS

        def solve(values: Values) -> list[Array]:
            batch = SolveBatch(self.prior, values, self.columns, first, first, xp, forward_mode=forward)
            return self._batch(batch, first, np.arange(self.num_solves), refinement)[0]

        return with_forward_sensitivities(solve, values, self.directions, self.groups_at) if forward else solve(values)

    def _batches(self, values: Values, count: int, most: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Unusual draws go together, since each lane of a batch takes the steps that the hardest needs."""
        order = np.arange(count)
        if count > most and self.parameters:
            table = self.table(values)
            distance = np.abs(table - np.median(table, axis=0))
            order = np.argsort((distance / (np.median(distance, axis=0) + 1e-300)).max(1), kind="stable")
        num_draws = min(count, most)
        num_solves = int(np.clip(most // num_draws, 1, _SOLVES_AT_ONCE))
        draws = np.array_split(order, -(-count // num_draws))
        solves = np.array_split(np.arange(self.num_solves), -(-self.num_solves // num_solves))
        return list(itertools.product(draws, solves))

    def _batch(
        self, every: SolveBatch, draws: np.ndarray, solves: np.ndarray, refinement: float
    ) -> tuple[list[Array], np.ndarray]:
        """The answers at the points of some consecutive solves, and which draws were given up."""
        batch = every.pair(draws, solves)
        owned = [np.flatnonzero(np.isin(owner, solves)) for owner in self._solves]
        queries = list(map(StateQuery.select, self.queries, owned))
        parts, gave_up = self.backend.solve(batch, queries, refinement)
        if self.backend.extrapolated:
            coarse, stopped = self.backend.solve(batch, queries, refinement / 2)
            parts = [part + (part - rough) / 3 for part, rough in zip(parts, coarse, strict=True)]
            gave_up = gave_up | stopped
        picked = [
            part.reshape(len(draws), len(solves), len(index))[:, owner[index] - solves[0], np.arange(len(index))]
            for part, owner, index in zip(parts, self._solves, owned, strict=True)
        ]
        return picked, np.any(gave_up.reshape(len(draws), -1), axis=1)


def _own_group(system: System, unknown: Unknown) -> str | None:
    """The column of a per-group unknown, unless the equations also name some group outright."""
    name, per = unknown.name, unknown.per
    is_own = per in system.columns and all(use.args == (Name(per),) for use in applications(system.roots, [name]))
    return per if is_own else None
