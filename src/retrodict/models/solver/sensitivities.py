"""Derivatives of a solver's answers, by differences between lanes that take the same steps.

A solve sees one group of a per-group unknown, so one direction along all its groups gives the derivative in each.
Unknowns that no experiment uses together share a direction likewise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Threads
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.tree import Name, applications
from retrodict.likelihood.signature import moving_unknowns
from retrodict.models.solver.activity import coloured, used_in
from retrodict.models.solver.bound import BoundSolver
from retrodict.priors.distributions.continuous import Logarithmic
from retrodict.priors.prior import Unknown, Values
from retrodict.problem.series import find_labels

_STEP = 1e-7  # Relative. It balances rounding, which a solve amplifies, against curvature.
_PRIOR_REACH = 100  # A step is sized by the value, but by no more or less than this factor from the prior's width.
_LEAST_QUANTA = 256  # A step moves a jump or a switch by at least so many units of its rounding.


class Directions:
    """The lanes that give all the derivatives of a solver's answers, in the columns of its `table`."""

    def __init__(self, solver: BoundSolver) -> None:
        self.solver, request, prior = solver, solver.request, solver.prior
        self.plain = np.zeros(0, int)
        """The columns that have a direction each."""
        self.grouped: list[np.ndarray] = []
        """For each further direction, the column that it means at each point."""
        moved, reach, numbers = [], [], dict[int, str]()
        ends = solver.table(prior.values(np.outer([-1, 1], np.ones(prior.dimension))))
        for name, place in solver.places.items():
            unknown, columns = prior.unknowns[name], np.arange(ends.shape[1])[place].reshape(-1)
            is_relative = unknown.spec and issubclass(unknown.spec.family, Logarithmic)
            reach += [
                [0, np.inf] if is_relative else np.ptp(ends[:, c]) / 2 * _PRIOR_REACH ** np.array([-1.0, 1])
                for c in columns
            ]
            if unknown.per and unknown.groups is not None and self._sees_own_group(unknown):
                self.grouped.append(
                    columns[find_labels(unknown.groups, request.columns[unknown.per], name)][request.solve_at]
                )
                moved.append(columns)
            elif unknown.is_number and request.num_solves > 1:
                numbers[int(columns[0])] = name
            else:
                self.plain = np.append(self.plain, columns)
        places, used = np.array(list(numbers), int), self._used(list(numbers.values()))
        for colour in coloured(used):
            if len(colour) == 1:
                self.plain = np.append(self.plain, places[colour])
            else:
                self.grouped.append(places[colour][used[:, colour].argmax(1)][request.solve_at])
                moved.append(places[colour])
        self._least, self._most = np.reshape(reach, (-1, 2)).T
        self._widths = np.ptp(ends, axis=0) / 2
        self.count = len(self.plain) + len(self.grouped)
        self.tied = min(WIDTH, 1 << self.count.bit_length())
        num_groups = -(-self.count // (self.tied - 1)) if self.count else 1
        self._lanes = np.flatnonzero(np.arange(num_groups * self.tied) % self.tied)[: self.count]
        self._moves = np.zeros((num_groups * self.tied, ends.shape[1]))
        for lane, columns in zip(self._lanes, [*self.plain, *moved], strict=True):
            self._moves[lane, columns] = 1

    @property
    def num_lanes(self) -> int:
        return len(self._moves)

    def at(self, table: Floats, refinement: float, threads: Threads | None = None) -> tuple[Floats, Floats]:
        """The answers (draw, point), and their derivatives (draw, direction, point)."""
        steps = self._steps(table)
        lanes = (table[:, None] + self._moves * steps[:, None]).reshape(len(table) * self.num_lanes, -1)
        found = self.solver.solve(self.solver.values(lanes), refinement, threads, self.tied)[0]
        found = found.reshape(len(table), self.num_lanes, -1)
        slopes = found[:, self._lanes] - found[:, :1]
        slopes[:, : len(self.plain)] /= steps[:, self.plain, None]
        for direction, columns in enumerate(self.grouped, len(self.plain)):
            slopes[:, direction] /= steps[:, columns]
        return found[:, 0], slopes

    def change(self, slopes: Array, shifts: Array) -> Array:
        """Of the answers (draw, neighbour, point), for shifts of the table (draw, neighbour, column)."""
        total = shifts[..., self.plain] @ slopes[:, : len(self.plain)]
        for direction, columns in enumerate(self.grouped, len(self.plain)):
            total = total + shifts[..., columns] * slopes[:, None, direction]
        return total

    def _steps(self, table: Floats) -> Floats:
        steps = self._relative_step * np.clip(np.abs(table), self._least, self._most)
        if (timed := self._quanta > 0).any():
            quanta = self._quanta[timed]
            least = np.minimum(_LEAST_QUANTA * quanta, self._widths[timed] / _PRIOR_REACH)
            steps[:, timed] = np.ceil(np.maximum(steps[:, timed], least) / quanta) * quanta
        return table + steps - table

    @cached_property
    def _relative_step(self) -> float:
        return _STEP * self.solver.backend.cancellation() ** 0.5

    @cached_property
    def _quanta(self) -> Floats:
        """For each column, the change that moves a jump or a switch by one unit of rounding; zero if it moves none.

        With a whole number of these as the step, both lanes' times are rounded alike.
        """
        solver, quanta = self.solver, np.zeros(len(self._widths))
        middle = solver.table(solver.request.middle)
        for place in solver.places.values():
            table = np.repeat(middle, 2, axis=0)
            table[1, place] += self._widths[place]
            before, after = solver.backend.moving_stops(solver.values(table))
            moves, units = np.nan_to_num(np.abs(after - before), posinf=0), np.spacing(np.abs(before))
            if (is_moved := (moves > 1e-3 * moves.max(initial=0)) & (moves > 4 * units)).any():
                quanta[place] = self._widths[place] * (units / moves)[is_moved].max()
        return np.where(quanta > 1e-100, quanta, 0)

    def _used(self, names: Sequence[str]) -> np.ndarray:
        """(solve, name). One that a field's prior or a reading's time uses counts everywhere."""
        solver, request = self.solver, self.solver.request
        found = used_in(solver.system.nodes, solver.prior, request.columns, request.num_solves) if names else {}
        everywhere = moving_unknowns(probe for _, probe in request.timed).union(
            *(solver.prior.unknowns[name].needs for name in solver.places if solver.prior.unknowns[name].basis)
        )
        rows = [np.ones(request.num_solves, bool) if name in everywhere else found[name] for name in names]
        return np.reshape(rows, (len(names), request.num_solves)).T

    def _sees_own_group(self, unknown: Unknown) -> bool:
        """Not if the equations also name some group outright."""
        system = self.solver.system
        uses = applications(system.nodes, [unknown.name])
        return (
            unknown.per in self.solver.request.columns
            and unknown.name not in moving_unknowns(probe for _, probe in self.solver.request.timed)
            and all(use.args == (Name(str(unknown.per)),) for use in uses)
        )


@dataclass(frozen=True, eq=False)
class Sensitivities:
    """A solver's answers at some draws, with their Jacobian."""

    directions: Directions
    table: Floats
    found: Floats
    slopes: Floats

    @classmethod
    def of(cls, directions: Directions, refinement: float, values: Values) -> "Sensitivities":
        table = directions.solver.table(values)
        with np.errstate(all="ignore"):
            return cls(directions, table, *directions.at(table, refinement))

    @cached_property
    def answers(self) -> list[Floats]:
        return self.directions.solver.by_probe(self.found)

    def near(self, values: Values) -> list[Floats]:
        solver = self.directions.solver
        shifts = solver.table(values) - self.table[:, None]
        return solver.by_probe(self.found[:, None] + self.directions.change(self.slopes, shifts))

    def pull_back(self, cotangents: Sequence[Floats]) -> Values:
        directions, weights, total = self.directions, np.hstack(list(cotangents)), np.zeros(self.table.shape)
        total[:, directions.plain] = (self.slopes[:, : len(directions.plain)] @ weights[..., None])[..., 0]
        for direction, columns in enumerate(directions.grouped, len(directions.plain)):
            np.add.at(total.T, columns, (self.slopes[:, direction] * weights).T)
        return directions.solver.values(total)


def traced(directions: Directions, refinement: float, values: Values, xp: Namespace) -> list[Array]:
    """The answers as JAX can differentiate them. It calls the solver back, in the thread that runs its program."""
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    solver = directions.solver
    table, threads = solver.table(values, xp), Threads(1, solver.threads.stop)

    def fill(_: object, out: Array, table: Array) -> None:
        out = np.asarray(out)
        try:
            with np.errstate(all="ignore"):
                out[:, 0], out[:, 1:] = directions.at(np.asarray(table), refinement, threads)
        except KeyboardInterrupt:  # The main thread has it too, and does not wait for the answer.
            out[...] = np.nan

    shape = jax.ShapeDtypeStruct((len(table), 1 + directions.count, len(solver.request.points)), table.dtype)
    both = buffer_callback(fill, shape, vmap_method="sequential")
    function = jax.custom_jvp(lambda table: both(table)[:, 0])

    @function.defjvp
    def jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        found = both(primals[0])
        return found[:, 0], directions.change(found[:, 1:], tangents[0][:, None])[:, 0]

    return solver.by_probe(function(table))
