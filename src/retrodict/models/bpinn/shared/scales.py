"""Nondimensionalisation: a first guess at each raw output's offset and scale, so that units do not matter."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.likelihood.signature import RowSet
from retrodict.models.bpinn.shared.formulation import Formulas
from retrodict.models.bpinn.shared.task import Task, as_normal

NUM_POINTS = 32  # For each equation or condition; only an order of magnitude is needed.
LEAST_SPREAD = 1e-7  # Of the offset. Less may be the error of the bisection.
LEAST_SLOPE, FAR = 0.5, 1e35  # Of a row's slope in the state, over the median; and values that show it in any units.
LARGEST_LOG, NUM_BISECTIONS = 80.0, 36  # Roots from 1e-35 to 1e35, to nine digits.


class FirstGuess:
    """`offsets` and `spreads` are the mean and sd of the constant values that would meet each reading or condition."""

    def __init__(self, task: Task, z: Floats) -> None:
        self._task, self._values, formulation = task, task.prior.values(z[None]), task.formulation
        self._lines: list[tuple[Formulas, RowSet]] = [
            (residual, task.spread_over(statement, NUM_POINTS)) for statement, residual in formulation.residuals.items()
        ]
        for row_set, error, _ in map(as_normal, task.likelihood.observations):
            self._lines.append((formulation.formulas([error]), row_set))
        self.offsets, self.spreads = np.zeros((2, len(formulation.system.states)))
        for state in range(len(self.offsets)):
            if len(found := self._implied_values(state)):
                self.offsets[state] = found.mean()
                self.spreads[state] = found.std() if found.std() > LEAST_SPREAD * abs(found.mean()) else 0.0

    def scales(self, known: Floats, wavenumber: float = 1.0) -> Floats:
        """`known`, with each zero replaced by dominant balance: the size at which a state's terms match the rest."""
        scales = known.copy()
        for _ in scales:
            for state in np.flatnonzero(scales == 0).tolist():
                scales[state] = self._balancing_scale(state, scales, wavenumber)
        scales = np.where(scales == 0, np.abs(self.offsets), scales)
        return np.where(scales == 0, scales.max() or 1.0, scales)

    def _implied_values(self, state: int) -> Floats:
        def residuals(formulas: Formulas, row_set: RowSet, trial: Floats) -> Floats:
            given = [trial if index == state else self.offsets[index] for index, _ in formulas.channels]
            return self._residuals(formulas, row_set, given)

        def roots(formulas: Formulas, row_set: RowSet) -> Floats:
            """A row that barely sees the state, such as a velocity along a beam across it, implies a wild value."""
            own, gaps = partial(residuals, formulas, row_set), np.zeros(row_set.size)
            if formulas.is_affine:
                slopes = np.abs(own(np.full((1, row_set.size), FAR)) - own(np.full((1, row_set.size), -FAR))).ravel()
                gaps[slopes < LEAST_SLOPE * np.median(slopes)] = np.nan
            return _roots(lambda trial: own(trial) + gaps, row_set.size)

        found = [
            roots(formulas, row_set)
            for formulas, row_set in self._lines[len(self._task.formulation.system.equations) :]
            if state in dict(formulas.channels) and not any(any(orders) for _, orders in formulas.channels)
        ]
        return np.concatenate([np.empty(0), *found])

    def _balancing_scale(self, state: int, scales: Floats, wavenumber: float) -> float:
        """From the lines that differentiate the state, if any of them gives one. Zero if no line does."""
        estimates: dict[bool, list[float]] = {True: [], False: []}
        scales = np.where(np.arange(len(scales)) == state, 1, scales)
        for formulas, row_set in self._lines:
            if orders := [orders for index, orders in formulas.channels if index == state]:
                typical = self._task.typical(scales, formulas.channels, wavenumber)
                estimates[any(map(any, orders))] += self._balance(formulas, row_set, state, typical)
        return max(estimates[True], default=min(estimates[False], default=0.0))

    def _balance(self, formulas: Formulas, row_set: RowSet, state: int, typical: Floats) -> list[float]:
        """A term's size is what its channel alone does to the residual, starting from a constant state."""
        level = [0.0 if any(orders) else self.offsets[index] for index, orders in formulas.channels]
        residuals = self._residuals(formulas, row_set, level)

        def term(channel: int, factor: Array = 1.0) -> Floats:
            moved = [x + factor * typical[i] if i == channel else x for i, x in enumerate(level)]
            changes = np.atleast_1d(self._residuals(formulas, row_set, moved) - residuals)
            return np.mean(np.nan_to_num(np.abs(changes), nan=np.inf), axis=-1, keepdims=True)

        own = [i for i, channel in enumerate(formulas.channels) if channel.state == state]
        rest = np.mean(np.abs(residuals)) + sum(term(i).item() for i in range(len(level)) if i not in own)
        found = np.abs(_roots(lambda scale: sum(term(i, scale) for i in own) - rest, 1))
        return list(found[found > LEAST_SPREAD * abs(self.offsets[state])])

    def _residuals(self, formulas: Formulas, row_set: RowSet, channels: Sequence[Array]) -> Floats:
        return self._task.prior.evaluate(formulas.program, self._values, row_set.columns, channels)[0]


def _roots(function: Callable[[Floats], Floats], count: int) -> Floats:
    """Bisection in logs, on either side of zero: the roots of those of `count` monotone functions that have one."""
    signs = np.array([[1.0], [-1.0]])
    low, high = np.full((2, count), -LARGEST_LOG), np.full((2, count), LARGEST_LOG)
    first = np.sign(function(signs * np.exp(low)))
    crosses = first * np.sign(function(signs * np.exp(high))) < 0
    for _ in range(NUM_BISECTIONS if crosses.any() else 0):
        middle = (low + high) / 2
        before = np.sign(function(signs * np.exp(middle))) == first
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    found = np.where(crosses[0], np.exp(low[0]), np.where(crosses[1], -np.exp(low[1]), np.nan))
    found = np.where(function(np.zeros((2, count)))[0] == 0, 0, found)
    return found[np.isfinite(found)]
