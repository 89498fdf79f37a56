"""The climb to a mode, by Gauss-Newton steps, in a number of solves that does not grow with the unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import Derivatives, has_gradient
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.engines.laplace.starts import hills, mirrored
from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.search import find_modes
from retrodict.errors import ProblemError
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE_ESTIMATE, Mode, valley_between
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

TOLERANCE = 5e-3  # In nats: what a full step may still promise, which puts the mode within a tenth of an sd.
_MOST_HESSIANS, _STEPS_BETWEEN, _MOST_HALVINGS = 40, 12, 20
_LONGEST_STEP = 3.0  # In prior sds along any one informed direction. Further, a linear model says little.
_LEAST_STARTS, _MOST_STARTS, _SEARCH_SECONDS = 3, 8, 3.0
_MOST_MISSES, _MOST_CLIMBS = 3, 32  # For hills: climbs in a row that find nothing new, and climbs of any kind.
_IMPASSABLE = 30.0  # In nats. A straight line overstates the valley where a ridge bends.
_SAME_MODE = 1.0  # In sds of the approximation.
_RUGGED = "The posterior has many separate modes, and some may have been missed. Narrow the priors, or give a `start`."


@dataclass(frozen=True)
class Peak:
    normal: LowRankNormal
    """The Laplace approximation."""
    log_density: float
    """The log likelihood, less half the squared length of `z`."""
    is_reached: bool = True

    @property
    def log_mass(self) -> float:
        return self.log_density + self.normal.log_determinant


def find_peaks(
    derivatives: Derivatives, context: Context, most_searched: int, held: Sequence[int] = ()
) -> tuple[list[Peak], str | None]:
    """Heaviest first, with the reason for any doubt that they are all.

    Up to `most_searched` unknowns get the full search for modes. More get climbs, in which the `held` axes do not
    move: from the start, from its peak's mirror image, from hills in sight of the best peak, and from the prior.
    """
    target = derivatives.target
    if target.dimension <= most_searched or target.start:
        search = find_modes(target, context)
        is_listed = not search.lines and len(search.every_mode) == len(search.modes) * len(search.group)
        return list(map(_as_peak, search.every_mode)), search.doubt or (None if is_listed else _RUGGED)
    earlier, fixed = target.refinable.earlier if target.refinable else None, np.array(held, int)
    first = target.prior.start() if earlier is None else earlier[0]
    runs = 10 * (min(target.likelihood.num_readings, target.dimension) + 8 * _STEPS_BETWEEN)
    least, found = affordable(target, _SEARCH_SECONDS / runs, _LEAST_STARTS, _MOST_STARTS), list[Peak]()
    basins, arrivals = list[int](), list[int]()  # The basin of each peak, and that which each climb came to.

    def best() -> int:
        return int(np.argmax([peak.log_mass for peak in found]))

    def climb_from(start: Floats | None) -> bool:
        """Or from a draw of the prior. Returns whether it came to a new peak of any weight."""

        def climbed(rng: Generator) -> State:
            z = target.prior.sample(rng, 1)[0] if start is None else start.copy()
            z[fixed] = first[fixed]
            peak = _climb(derivatives, _possible(target, z, rng), fixed, found, context, rng)
            return {"known": peak} if isinstance(peak, int) else {**vars(peak), "normal": dict(vars(peak.normal))}

        state = context.once(f"climb {len(arrivals)}", climbed)
        if "known" in state:
            arrivals.append(basins[state["known"]])
            return False
        found.append(Peak(LowRankNormal(**state["normal"]), state["log_density"], state["is_reached"]))
        kin = (basin for basin, peak in zip(basins, found, strict=False) if not are_apart(derivatives, peak, found[-1]))
        basins.append(next(kin, len(basins)))
        arrivals.append(basins[-1])
        return found[-1].log_mass > found[best()].log_mass - NEGLIGIBLE_ESTIMATE

    def climb_hills(index: int) -> bool:
        """Those in sight of a peak, highest first. Returns whether they ran out, or ceased to lead anywhere."""
        peak, misses = found[index].normal, 0
        scan = context.once(f"scan {index}", lambda _: {"hills": hills(derivatives, peak, fixed, context.runs_left)})
        for hill in scan["hills"]:
            if len(arrivals) >= _MOST_CLIMBS:
                return False
            if (misses := 0 if climb_from(hill) else misses + 1) == _MOST_MISSES:
                break
        return True

    def is_in_doubt() -> bool:
        """A best peak that only one climb came to may not be the best there is."""
        return len(set(basins)) > 1 and arrivals.count(basins[best()]) < 2

    climb_from(first)
    climb_from(mirrored(target.prior, found[0].normal.mean))
    scanned, num_starts = dict[int, bool](), 2
    while True:
        if (basin := basins[best()]) not in scanned:
            scanned[basin] = climb_hills(best())
        elif num_starts < least or (is_in_doubt() and num_starts < 4 * least):
            climb_from(None)
            num_starts += 1
        else:
            break
    doubt, heaviest = _RUGGED if is_in_doubt() or not all(scanned.values()) else None, found[best()].log_mass
    return sorted((p for p in found if p.log_mass > heaviest - NEGLIGIBLE_ESTIMATE), key=lambda p: -p.log_mass), doubt


def are_apart(derivatives: Derivatives, one: Peak, other: Peak) -> bool:
    """Whether the valley between them is too deep for a chain to cross."""
    level, ends = (
        min(one.log_density, other.log_density) - _IMPASSABLE,
        (one.normal.mean[None], other.normal.mean[None]),
    )
    return bool(valley_between(derivatives.log_posterior, *ends, level, [0.25, 0.5, 0.75])[0])


def _as_peak(mode: Mode) -> Peak:
    axes, sds, _ = np.linalg.svd(mode.root)
    return Peak(LowRankNormal(mode.z, axes.T, sds), mode.log_density + len(mode.z) * np.log(2 * np.pi) / 2)


def _possible(target: Target, z: Floats, rng: Generator) -> Floats:
    for _ in range(64):
        if target.log_likelihood(z[None])[0] > -np.inf:
            return z
        z = target.prior.sample(rng, 1)[0]
    raise ProblemError("The model fails at each of 64 draws from the priors. Give a `start` at which it works.")


def _climb(
    derivatives: Derivatives, z: Floats, held: np.ndarray, known: list[Peak], context: Context, rng: Generator
) -> Peak | int:
    """Or the index of a known peak. A Hessian costs many gradients, so each preconditions some L-BFGS steps."""
    target, level = derivatives.target, float(derivatives.log_posterior(z[None])[0])
    for count in range(_MOST_HESSIANS + 1):
        context.progress("Climbing to the mode", count, None)
        for index, peak in enumerate(known):
            if np.linalg.norm(peak.normal.whitened(z)) < _SAME_MODE:
                return index
        gradient, root = derivatives.linearised(z, rng)
        gradient -= z
        gradient[held] = 0.0
        whole = LowRankNormal.of(z, root) if len(held) else None
        root[:, held] = 0.0
        normal, pairs = LowRankNormal.of(z, root), list[tuple[Floats, Floats]]()
        del root
        is_reached = gradient @ normal.scaled(gradient, 2) < 2 * TOLERANCE
        before = level
        for _ in range(0 if is_reached or count == _MOST_HESSIANS else _STEPS_BETWEEN if has_gradient(target) else 1):
            step = _lbfgs(normal, gradient, pairs)
            if gradient @ step < TOLERANCE / 4 or not context.runs_left:
                break
            step /= max(1.0, np.abs(normal.directions @ step).max(initial=0) / _LONGEST_STEP)
            for halvings in range(_MOST_HALVINGS):  # noqa: B007
                trial, slope = _level_and_gradient(derivatives, z + step)
                if trial > level + 0.1 * gradient @ step:
                    break
                step /= 2
            else:
                break
            slope[held] = 0.0
            pairs += [(step, gradient - slope)] * bool(step @ (gradient - slope) > 0)
            z, level, gradient = z + step, trial, slope
            context.best.offer(z[None], np.array([level - len(z) * np.log(2 * np.pi) / 2]))
            if halvings > 1:  # The Hessian no longer describes this place.
                break
        if level == before:
            return Peak(whole or normal, level, bool(is_reached))
    raise AssertionError("The last round takes no step.")


def _level_and_gradient(derivatives: Derivatives, z: Floats) -> tuple[float, Floats]:
    if not has_gradient(derivatives.target):
        return float(derivatives.log_posterior(z[None])[0]), 0 * z
    totals, gradients = derivatives.gradient(z[None])
    return float(totals[0] - z @ z / 2), gradients[0] - z


def _lbfgs(normal: LowRankNormal, gradient: Floats, pairs: list[tuple[Floats, Floats]]) -> Floats:
    """The two-loop recursion (Nocedal 1980), from the Gauss-Newton covariance."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    direction = normal.scaled(gradient, 2)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - change @ direction / (step @ change)) * step
    return direction
