"""Profiles along a mode's longest direction, as far as it holds mass. Draws alone creep along a ridge too slowly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.transport import TransportMap, draws_needed, fit_map
from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.optimiser import Optimiser, runs_per_step, searches_from
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.linalg import inverse_root
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE, Mode
from retrodict.numerics.weights import log_sum_exp, normalised

NUM_COARSE, NUM_FINE = 32, 192  # Points of a profile.
COARSE_STEPS, FINE_STEPS = 30, 10  # The fine points start near their maxima.
NUM_SEGMENTS = (10, 20, 48)  # Tried in turn, since each component needs draws of its own.
MAX_RIDGES = 3
NOTABLE_SHARE = 0.003  # Of the posterior. A proposal may miss less, which moves no reported quantile by much.
TOLERANCE = 0.01  # In nats. A profile only shapes a proposal.


@dataclass(frozen=True, eq=False)
class Profile:
    """The maxima with one axis held at each of a row of values, and Laplace's estimate of the mass around each."""

    axis: int
    z: Floats
    log_density: Floats
    roots: Floats
    """Of the covariance of the other axes."""

    @property
    def log_marginal(self) -> Floats:
        return self.log_density + np.linalg.slogdet(self.roots)[1] + (self.z.shape[1] - 1) * np.log(2 * np.pi) / 2

    @property
    def log_mass(self) -> Floats:
        return self.log_marginal + np.log(np.gradient(self.z[:, self.axis]))

    def passes(self, z: Floats) -> bool:
        """Whether `z` lies between two neighbouring maxima."""
        distances = np.linalg.norm(self.z - z, axis=1)
        return bool((distances[1:] + distances[:-1] < 1.1 * np.linalg.norm(np.diff(self.z, axis=0), axis=1)).any())


def most_runs(target: Target) -> int:
    return MAX_RIDGES * (2 * NUM_COARSE * COARSE_STEPS + NUM_FINE * FINE_STEPS) * runs_per_step(Objective(target))


def follow_ridges(target: Target, modes: Sequence[Mode], thin: bool) -> list[Profile]:
    """The ridges through the heaviest modes that have a long tail or, if `thin`, through any of them."""
    ridges: list[Profile] = []
    signal = Objective(target).signal
    for mode in modes[:MAX_RIDGES] if len(signal) > 1 else ():
        if mode.log_mass < modes[0].log_mass - NEGLIGIBLE or any(ridge.passes(mode.z) for ridge in ridges):
            continue
        # Where a ridge doubles back along one axis, a profile along another follows more of it.
        axes = signal[np.argsort(-np.diagonal(mode.covariance)[signal], kind="stable")][: 2 if thin else 1]
        profiles = [profile for axis in axes if (profile := _coarse(target, mode, int(axis)))]
        if not profiles:
            continue
        coarse = min(profiles, key=lambda profile: 0.2 * profiles.index(profile) - log_sum_exp(profile.log_mass))
        far = np.abs(coarse.z - mode.z)[:, coarse.axis] > 5 * mode.covariance[coarse.axis, coarse.axis] ** 0.5
        if (thin or normalised(coarse.log_mass)[far].sum() > NOTABLE_SHARE) and (fine := _fine(target, coarse)):
            ridges.append(fine)
    return ridges


def _coarse(target: Target, mode: Mode, axis: int) -> Profile | None:
    """From within one sd of the mode to the far side of the prior."""
    covariance = mode.covariance
    sd, here = covariance[axis, axis] ** 0.5, mode.z[axis]
    below, above = (np.geomspace(sd / 3, max(4 + side * here, 5 * sd, 1), NUM_COARSE // 2) for side in (1, -1))
    offsets = np.concatenate([-below[::-1], above])
    z = mode.z + np.clip(offsets / sd, -4, 4)[:, None] * covariance[axis] / sd
    z[:, axis] = here + offsets
    return _profile(target, axis, z, COARSE_STEPS)


def _fine(target: Target, coarse: Profile) -> Profile | None:
    """Closer where there is more mass, though far less than in proportion."""
    along, relative = coarse.z[:, coarse.axis], coarse.log_marginal - coarse.log_marginal.max()
    relative = np.maximum(relative[1:], relative[:-1])
    lengths = np.cumsum([0, *(np.diff(along) * np.exp(relative / 3) * (relative > -14) + 1e-12 * np.diff(along))])
    places = np.interp((np.arange(NUM_FINE) + 0.5) / NUM_FINE * lengths[-1], lengths, along)
    z = np.column_stack([np.interp(places, along, column) for column in coarse.z.T])
    return _profile(target, coarse.axis, z, FINE_STEPS)


def _profile(target: Target, axis: int, z: Floats, max_steps: int) -> Profile | None:
    ends = Optimiser(Objective(target, held=axis), TOLERANCE, max_steps, _is_promising).run(searches_from(z, 4.0))
    found = np.isfinite(ends["log_density"])
    if found.sum() < len(z) / 4:
        return None
    others = np.delete(np.arange(z.shape[1]), axis)
    roots = inverse_root(ends["hessian"][found][:, others[:, None], others])
    return Profile(axis, ends["z"][found], ends["log_density"][found], roots)


def _is_promising(searches: Searches) -> np.ndarray:
    hoped = searches["log_density"] + 20 * searches["mean_gain"]
    return (searches["num_steps"] <= 5) | (hoped > searches["log_density"].max(initial=-1e300) - NEGLIGIBLE_ESTIMATE)


def segments(profile: Profile, most: int, rng: Generator) -> Mixture:
    """As few components as follow the ridge to within its width."""
    for number in NUM_SEGMENTS:
        mixture = _segments(profile, min(number, most), rng)
        log_weights = profile.log_density - mixture.log_density(profile.z) - log_sum_exp(profile.log_mass)
        if normalised(profile.log_mass / 2) @ log_weights < 0.7 or number >= most:
            break
    return mixture


def _segments(profile: Profile, number: int, rng: Generator) -> Mixture:
    """Overlapping components, fitted to draws from the normal approximation across the ridge."""
    (count, size), masses = profile.z.shape, normalised(profile.log_mass)
    each = max(draws_needed(size) // 6, 8)
    across = rng.standard_normal((count, each, size - 1)) @ profile.roots.mT
    z = (profile.z[:, None] + np.insert(across, profile.axis, 0.0, axis=2)).reshape(-1, size)
    places = np.linspace(0, number, count)
    windows = np.exp(-0.5 * ((places - np.arange(number)[:, None] - 0.5) / 0.6) ** 2)
    components = []
    for window in windows:
        weights = np.repeat(window, each)
        near = weights > 1e-3
        rough = TransportMap(centre=z[0], whiten=np.diag(1 / z[near].std(0)))
        components.append(fit_map(z[near], weights[near] / weights[near].sum(), rough, first=profile.axis))
    shares = windows @ masses
    return Mixture(components, 0.7 * shares / shares.sum() + 0.3 / number)
