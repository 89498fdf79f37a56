"""The search for modes among many unknowns, where each climb is too costly for the many starts of `find_modes`."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.branches import other_branches
from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.engines.laplace.gauss_newton import STEPS_BETWEEN, Peak, climb
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.engines.laplace.starts import hills, mirrored
from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.search import find_modes
from retrodict.errors import ProblemError
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE, Mode, valley_between
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

_LEAST_STARTS, _MOST_STARTS, _SEARCH_SECONDS = 3, 8, 3.0
_MOST_MISSES, _MOST_CLIMBS = 3, 32  # Climbs in a row that find nothing new, and climbs of any kind.
_IMPASSABLE = 30.0  # In nats. A straight line overstates the valley where a ridge bends.
_RUGGED = "The posterior has many separate modes, and some may have been missed. Narrow the priors, or give a `start`."


def find_peaks(
    derivatives: Derivatives, context: Context, most_searched: int, held: Sequence[int] = ()
) -> tuple[list[Peak], str | None]:
    """Heaviest first, with the reason for any doubt that they are all.

    Up to `most_searched` unknowns get the full search for modes. More get climbs, in which the `held` axes do not move.
    """
    target = derivatives.target
    if target.dimension > most_searched and not target.start:
        return _Climbs(derivatives, context, np.array(held, int)).run()
    search = find_modes(target, context)
    is_listed = not search.lines and len(search.every_mode) == len(search.modes) * len(search.group)
    return list(map(_as_peak, search.every_mode)), search.doubt or (None if is_listed else _RUGGED)


def are_apart(derivatives: Derivatives, one: Peak, other: Peak) -> bool:
    """Whether the valley between them is too deep for a chain to cross."""
    level = min(one.log_density, other.log_density) - _IMPASSABLE
    ends = one.normal.mean[None], other.normal.mean[None]
    return bool(valley_between(derivatives.log_posterior, *ends, level, [0.25, 0.5, 0.75])[0])


class _Climbs:
    """From the start, its peak's mirror image, hills in sight of the best peak, other branches, and the prior.

    Peaks that are not `are_apart` share a basin.
    """

    def __init__(self, derivatives: Derivatives, context: Context, held: np.ndarray) -> None:
        self.derivatives, self.target, self.context, self.held = derivatives, derivatives.target, context, held
        earlier = self.target.refinable.earlier if self.target.refinable else None
        self.first = self.target.prior.start() if earlier is None else earlier[0]
        self.peaks: list[Peak] = []
        self.basins: list[int] = []
        """That of each peak."""
        self.arrivals: list[int] = []
        """The basin that each climb came to."""
        self.is_cut_short = False

    def run(self) -> tuple[list[Peak], str | None]:
        runs = 10 * (min(self.target.likelihood.num_readings, self.target.dimension) + 8 * STEPS_BETWEEN)
        least = affordable(self.target, _SEARCH_SECONDS / runs, _LEAST_STARTS, _MOST_STARTS)
        self._climb_from(self.first)
        self._climb_from(mirrored(self.target.prior, self.peaks[0].normal.mean))
        scanned, branched, num_starts = set[int](), set[int](), 2
        while not self.is_cut_short:
            unbranched = [index for index in self._within(NEGLIGIBLE) if index not in branched]
            if self.basins[self._best] not in scanned:
                scanned.add(self.basins[self._best])
                self._climb_hills(self._best)
            elif unbranched:
                branched.add(unbranched[0])
                self._climb_branches(unbranched[0])
            elif num_starts < least or (self._is_in_doubt and num_starts < 4 * least):
                self._climb_from(None)
                num_starts += 1
            else:
                break
        doubt = _RUGGED if self._is_in_doubt or self.is_cut_short else None
        return [self.peaks[index] for index in self._within(NEGLIGIBLE_ESTIMATE)], doubt

    def _within(self, nats: float) -> list[int]:
        """The peaks whose mass is so near that of the heaviest, which comes first."""
        masses = np.array([peak.log_mass for peak in self.peaks])
        return [index for index in np.argsort(-masses, kind="stable").tolist() if masses[index] >= masses.max() - nats]

    @property
    def _best(self) -> int:
        return self._within(0.0)[0]

    @property
    def _is_in_doubt(self) -> bool:
        """A best peak that only one climb came to may not be the best there is."""
        return len(set(self.basins)) > 1 and self.arrivals.count(self.basins[self._best]) < 2

    def _climb_hills(self, index: int) -> None:
        def scan(_: Generator) -> State:
            return {"starts": hills(self.derivatives, self.peaks[index].normal, self.held, self.context.runs_left)}

        self._climb_each(self.context.once(f"hills {index}", scan)["starts"])

    def _climb_branches(self, index: int) -> None:
        peak = self.peaks[index]

        def scan(_: Generator) -> State:
            margin = NEGLIGIBLE + peak.log_mass - self.peaks[self._best].log_mass
            known = np.array([other.normal.mean for other in self.peaks])
            starts = other_branches(self.derivatives, peak.normal, known, self.held, margin, self.context.runs_left)
            return {"starts": starts[:_MOST_CLIMBS]}

        self._climb_each(self.context.once(f"branches {index}", scan)["starts"])

    def _climb_each(self, starts: Floats) -> None:
        """Until they cease to lead anywhere."""
        misses = 0
        for start in starts:
            if len(self.arrivals) >= _MOST_CLIMBS:
                self.is_cut_short = True
                return
            misses = 0 if self._climb_from(start) else misses + 1
            if misses == _MOST_MISSES:
                return

    def _climb_from(self, start: Floats | None) -> bool:
        """Or from a draw of the prior. Returns whether it came to a new peak of any weight."""

        def climbed(rng: Generator) -> State:
            z = self.target.prior.sample(rng, 1)[0] if start is None else start.copy()
            z[self.held] = self.first[self.held]
            peak = climb(self.derivatives, _possible(self.target, z, rng), self.held, self.peaks, self.context, rng)
            return {"known": peak} if isinstance(peak, int) else {**vars(peak), "normal": dict(vars(peak.normal))}

        state = self.context.once(f"climb {len(self.arrivals)}", climbed)
        if "known" in state:
            self.arrivals.append(self.basins[state["known"]])
            return False
        new = Peak(LowRankNormal(**state["normal"]), state["log_density"], state["is_reached"])
        joined = (
            b for b, peak in zip(self.basins, self.peaks, strict=True) if not are_apart(self.derivatives, peak, new)
        )
        basin = next(joined, len(self.basins))
        self.peaks.append(new)
        self.basins.append(basin)
        self.arrivals.append(basin)
        return len(self.peaks) - 1 in self._within(NEGLIGIBLE_ESTIMATE)


def _as_peak(mode: Mode) -> Peak:
    axes, sds, _ = np.linalg.svd(mode.root)
    return Peak(LowRankNormal(mode.z, axes.T, sds), mode.log_density + len(mode.z) * np.log(2 * np.pi) / 2)


def _possible(target: Target, z: Floats, rng: Generator) -> Floats:
    for _ in range(64):
        if target.log_likelihood(z[None])[0] > -np.inf:
            return z
        z = target.prior.sample(rng, 1)[0]
    raise ProblemError("The model fails at each of 64 draws from the priors. Give a `start` at which it works.")
