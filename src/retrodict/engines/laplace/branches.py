"""Starts for modes that differ from a known one in only part of a field.

A reading such as f(x)² takes the same value on another branch. Each reading is followed along its own gradient, which
is the least change under the prior that moves it, until its value recurs. Some readings then change branch together,
and kriging gives both the start and the prior's cost of it, with no further run. A monotone model has no branches.
"""

import numpy as np

from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.engines.optimise.objective import affordable
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out

_LINE = np.linspace(-4, 4, 8)  # In prior sds.
_LEAST_FOLLOWED, _MOST_FOLLOWED, _SECONDS = 24, 96, 0.5  # Readings, and the time that decides between these.
_NUM_REFINEMENTS = 4
_ERROR = 0.1  # Of the distance to a branch, since a reading may depend on more than the field at one place.
_SAME_MODE = 6.0  # In sds of the peak. With a square, the valley halfway is then about one nat deep.
_SAME_START = 0.3  # As a share of the distance from the peak.


def other_branches(
    derivatives: Derivatives, peak: LowRankNormal, known: Floats, held: np.ndarray, margin: float, most_runs: int
) -> Floats:
    """(start, axis), likeliest first: those that cost under `margin` nats, and are not beside a `known` mode."""
    z, runs_each = peak.mean, len(_LINE) + 2 * _NUM_REFINEMENTS
    count = affordable(derivatives.target, _SECONDS / len(_LINE), _LEAST_FOLLOWED, _MOST_FOLLOWED)
    count = int(min(count, (most_runs - len(peak.sds) - 2) / runs_each))
    if count < 1 or not len(peak.sds):
        return known[:0]
    readings, gradients, share = _followed(derivatives, peak, held, count)
    slopes = np.linalg.norm(gradients, axis=1)
    if not len(slopes):
        return known[:0]
    directions = gradients / slopes[:, None]
    correlations, moves = directions @ directions.T, list[tuple[float, Floats]]()
    for shifts in _recurrences(derivatives, z, readings, directions, slopes):
        precision = np.linalg.inv(correlations + np.diag(share / slopes**2 + (_ERROR * shifts) ** 2 + 1e-8))
        changes, costs = _changes(shifts, directions @ z, precision, correlations)
        moves += zip(costs[costs < margin], changes[costs < margin] @ precision, strict=True)
    starts = known
    for _, weights in sorted(moves, key=lambda move: move[0])[: 4 * _MOST_FOLLOWED]:
        step = weights @ directions
        is_new = np.linalg.norm(starts - (z + step), axis=1).min() > _SAME_START * np.linalg.norm(step)
        if is_new and len(starts) < len(known) + _LEAST_FOLLOWED and np.linalg.norm(peak.scaled(step, -1)) > _SAME_MODE:
            starts = np.vstack([starts, z + step])
    return starts[len(known) :]


def _followed(
    derivatives: Derivatives, peak: LowRankNormal, held: np.ndarray, count: int
) -> tuple[np.ndarray, Floats, float]:
    """Readings that are as unlike as may be, their residuals' gradients, and the share of all that they make up."""
    free = peak.directions.copy()
    free[:, np.union1d(held, derivatives.noise_axes).astype(int)] = 0.0
    jacobian = derivatives.differences(peak.mean, peak.directions)[1].T
    lengths = np.sqrt(np.abs(np.vecdot(jacobian @ (free @ free.T), jacobian)))
    informed = np.flatnonzero(lengths > 1e-3)
    if not len(informed):
        return informed, free[:0], 1.0
    readings = informed[
        spread_out(jacobian[informed] / lengths[informed, None], [int(lengths[informed].argmax())], count)
    ]
    return readings, jacobian[readings] @ free, len(readings) / len(informed)


def _recurrences(
    derivatives: Derivatives, z: Floats, readings: np.ndarray, directions: Floats, slopes: Floats
) -> list[Floats]:
    """For each way along the `directions` in which any recurs, how far each reading's value does, or else zero.

    They are roots of the secant slope (r(t) - r(0)) / t, which is a straight line for a square. By false position.
    """
    level = derivatives.residuals(z[None])[0, readings]

    def secants(own: np.ndarray, steps: Floats) -> Floats:
        residuals = derivatives.residuals(z + steps[:, None] * directions[own])
        return (residuals[np.arange(len(own)), readings[own]] - level[own]) / steps

    every = np.arange(len(readings))
    steps = _LINE - (directions @ z)[:, None]
    with np.errstate(all="ignore"):
        found = np.column_stack([secants(every, column) for column in steps.T])
    recurrences = []
    for side in (-1, 1):
        is_past = (side * steps > 0) & (found < 0)
        own = np.flatnonzero(is_past.any(1))
        if not len(own):
            continue
        nearest = np.where(is_past, np.abs(steps), np.inf).argmin(1)[own]
        near, near_slope, far, far_slope = np.zeros(len(own)), slopes[own], steps[own, nearest], found[own, nearest]
        for turn in range(_NUM_REFINEMENTS):
            # Every other step bisects, since false position alone crawls where the secant slope is far from straight.
            trial = near + (far - near) * (near_slope / (near_slope - far_slope) if turn % 2 else 0.5)
            with np.errstate(all="ignore"):
                slope = secants(own, trial)
            near, near_slope = np.where(slope > 0, [trial, slope], [near, near_slope])
            far, far_slope = np.where(slope <= 0, [trial, slope], [far, far_slope])
        shifts = np.zeros(len(readings))
        shifts[own] = np.nan_to_num(near + (far - near) * near_slope / (near_slope - far_slope))
        recurrences.append(shifts)
    return recurrences


def _changes(shifts: Floats, values: Floats, precision: Floats, correlations: Floats) -> tuple[Floats, Floats]:
    """Sets of `shifts` to make together (set, reading), and what each adds to half of `values` P `values`.

    They are the balls about one reading that cost less than the next smaller and larger, and what each becomes if it
    takes or drops other readings singly while that helps.
    """

    def costs(changes: Floats) -> Floats:
        return np.vecdot(changes @ precision, changes / 2 + values)

    seeds = np.flatnonzero(shifts)
    ranks = np.argsort(np.argsort(-np.abs(correlations[seeds]), axis=1), axis=1)
    balls = shifts * (ranks[:, None] <= np.arange(len(shifts))[:, None])
    each = np.pad(costs(balls), ((0, 0), (1, 1)), constant_values=np.inf)
    rows, sizes = np.nonzero((each[:, 1:-1] < each[:, :-2]) & (each[:, 1:-1] <= each[:, 2:]))
    balls, seeds = balls[rows, sizes], seeds[rows]
    changes = balls.copy()
    for _ in shifts:
        toggles = shifts - 2 * changes
        gains = -toggles * ((changes + values) @ precision + toggles * np.diag(precision) / 2)
        gains[np.arange(len(seeds)), seeds] = 0.0
        rows = np.flatnonzero(gains.max(1) > 0)
        if not len(rows):
            break
        best = gains[rows].argmax(1)
        changes[rows, best] += toggles[rows, best]
    changes = np.unique(np.vstack([balls, changes]), axis=0)
    return changes, costs(changes)
