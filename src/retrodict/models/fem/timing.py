"""The steps in time, and how a reading at any time is interpolated between their ends."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats

_STENCIL = 6  # Ends of steps. With fewer, a time derivative would be less accurate than the steps.
_GRADING, _MOST_GRADES = 4, 8
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Zone:
    """Steps of one length, which share a factorisation."""

    start: float
    end: float
    count: int

    @property
    def length(self) -> float:
        return (self.end - self.start) / self.count


def zones(breaks: Floats, times: Floats, num_steps: int, refinement: float, least: int) -> list[Zone]:
    """Up to the last of the `times`, with `num_steps` over all the `breaks` and at `least` so many in each zone.

    A start or a switch sets off fast transients, so zones shrink towards it as far as the next reading needs.
    """
    found, span = [], breaks[-1] - breaks[0]
    if times.max() <= breaks[0] + _ROUNDING * span:  # A derivative at the start needs some steps too.
        times = np.array([min(breaks[0] + span / num_steps, breaks[1])])
    for start, end in itertools.pairwise(breaks):
        later = times[times > start + _ROUNDING * span]
        if not len(later):
            break
        end = min(end, later.max())
        grades = np.ceil(np.log((end - start) / (later.min() - start)) / np.log(_GRADING) - 0.5).clip(0, _MOST_GRADES)
        edges = [start, *(start + (end - start) / _GRADING ** np.arange(grades, -1, -1))]
        for a, b in itertools.pairwise(edges):
            found.append(Zone(a, b, int(np.ceil(refinement * max(least, num_steps * (b - a) / span)))))
    return found


def interpolation(steps: list[Zone], times: Floats, orders: np.ndarray, is_given: np.ndarray) -> sparse.csc_array:
    """(reading, end of a step): the weights for derivatives of those `orders`. Column 0 is the start.

    The start of a zone is used only for a value that `is_given` there, since a state may jump just after it.
    """
    firsts, span = np.cumsum([0, *(zone.count for zone in steps)]), steps[-1].end - steps[0].start
    which = np.searchsorted([zone.end + _ROUNDING * span for zone in steps[:-1]], times)
    is_start = is_given & (times <= steps[0].start + _ROUNDING * span)
    entries = [(np.ones(is_start.sum()), np.flatnonzero(is_start), np.zeros(is_start.sum(), int))]
    for index, zone in enumerate(steps):
        own = np.flatnonzero((which == index) & ~is_start)
        size, position = min(_STENCIL, zone.count), (times[own] - zone.start) / zone.length
        first = np.clip(np.round(position - (size - 1) / 2), 1, zone.count + 1 - size).astype(int)
        powers = np.tile(np.arange(size), (len(own), 1))
        factors = np.ones(powers.shape)
        for order in range(orders.max(initial=0)):
            is_taken = orders[own] > order
            factors[is_taken] *= powers[is_taken] / zone.length
            powers[is_taken] = np.maximum(powers[is_taken] - 1, 0)
        weights = (
            factors * (position - first)[:, None] ** powers @ np.linalg.inv(np.vander(range(size), increasing=True))
        )
        ends = firsts[index] + first[:, None] + np.arange(size)
        entries.append((weights.ravel(), np.repeat(own, size), ends.ravel()))
    weights, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csc_array((weights, (rows, columns)), (len(times), firsts[-1] + 1))
