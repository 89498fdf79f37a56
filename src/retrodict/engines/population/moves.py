"""Metropolis moves of a population, of whichever kinds have lately carried its slowest axes furthest.

Each half of the population takes its proposals from the other. One that was fitted to a particle's own past would pull
it towards the middle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.clusters import Clusters
from retrodict.engines.population.coordinates import Coordinates
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.runtime.serialisation import State

FRESH, WITHIN, BLOCK, DIFFERENCE, SPARSE = range(5)
"""A draw of the mixture; a step within a cluster, in all axes or in a few; differential evolution, likewise."""
ACCEPTANCE = 0.25  # What the step sizes aim at.
_LEAST_USE = 0.25  # Shared evenly among the kinds, since a few particles may move by one kind alone.
_WHOLE_DIFFERENCES = 0.1  # The share of them that is not scaled down, and so can cross between modes.
_BLOCKS = (1, 2, 3, 4, 6, 8)
_MODES_SHARE, _MOST_MODES = 0.05, 16
HOPELESS = 40.0  # In nats: the margin by which the prior alone must rule a proposal out, for it not to be run.


@dataclass(frozen=True, eq=False)
class Mover:
    """A population is plain data: `z`, `log_likelihood`, what its moves have learnt, and the draws `spent`."""

    target: Target
    modes: Sequence[Mode] = ()
    """Their Laplace approximations are proposed too."""
    peaks: Sequence[State] = ()
    """Of separate blocks of axes, between which chains leap."""

    @cached_property
    def charts(self) -> list[Coordinates]:
        return Coordinates.for_prior(self.target.prior)

    @property
    def flat(self) -> int:
        """Which of the charts makes uniform and loguniform priors flat."""
        return min(len(self.charts) - 1, 1)

    @cached_property
    def _kinds(self) -> list[tuple[int, int]]:
        """Each with its coordinates."""
        by_clusters = [(kind, index) for index in range(len(self.charts)) for kind in (FRESH, WITHIN, BLOCK)]
        return [*by_clusters, (DIFFERENCE, self.flat), (SPARSE, self.flat)]

    def population(self, z: Floats, log_likelihood: Floats) -> State:
        clusters = [[Clusters.of_points(chart.of(half)).plain() for half in _halves(z)] for chart in self.charts]
        learnt = {
            "steps": np.full((len(self._kinds), z.shape[1]), 0.5),
            "jumps": np.ones((len(self._kinds), z.shape[1])),
        }
        return {
            "z": z,
            "log_likelihood": log_likelihood,
            "clusters": clusters,
            "past": [],
            "spent": len(z),
            "turn": 0,
        } | learnt

    def refitted(self, population: State, power: float, num_kept: int, rng: Generator, turns: int = 1) -> State:
        """With the clusters moved towards the last `num_kept` states. Each turn takes the next set of coordinates."""
        past = [*population["past"], {name: population[name] for name in ("z", "log_likelihood")}][-num_kept:]
        clusters, first = [list(pair) for pair in population["clusters"]], population["turn"]
        for half in range(2):
            z, log_likelihood = (np.concatenate([_halves(each[name])[half] for each in past]) for name in past[0])
            for index in np.arange(first, first + turns) % len(self.charts):
                x = (chart := self.charts[index]).of(z)
                old = Clusters(**clusters[index][half])
                clusters[index][half] = old.refitted(x, power * log_likelihood + chart.log_prior(x), rng).plain()
        return population | {"past": past, "clusters": clusters, "turn": first + turns}

    def proposals(self, population: State, index: int) -> list[Clusters]:
        """For each half, in one of the `charts`."""
        found = [Clusters(**each) for each in reversed(population["clusters"][index])]
        if index or not (modes := self.modes[:_MOST_MODES]):
            return found
        centres, roots = np.array([mode.z for mode in modes]), np.array([mode.root for mode in modes])
        return [
            each.joined(Clusters(np.full(len(modes), 1 / len(modes)), centres, roots), _MODES_SHARE) for each in found
        ]

    def moved(self, population: State, power: float, count: int, rng: Generator) -> State:
        """`count` times, under prior × likelihood^power."""
        state = {name: population[name].copy() for name in ("z", "log_likelihood", "steps", "jumps")}
        z, log_likelihood, steps, jumps = state.values()
        # A few particles that are stuck far away would swamp an sd.
        sds = np.ptp(np.quantile(z, [0.16, 0.84], axis=0), axis=0) / 2 + 1e-300
        proposals = [self.proposals(population, index) for index in range(len(self.charts))]
        for _ in range(count):
            slowness = 1 / jumps.mean(0) ** 2
            merits = (jumps @ slowness) ** 2
            number = rng.choice(len(merits), p=_LEAST_USE / len(merits) + (1 - _LEAST_USE) * merits / merits.sum())
            kind, index = self._kinds[number]
            axes = _block(proposals[index][0], slowness, rng) if kind == BLOCK else None
            # Blocks about different axes need different steps.
            place, x = (number, 0 if axes is None else axes[0]), (chart := self.charts[index]).of(z)
            sizes = _halves(steps[place] * rng.lognormal(0, 1, len(z)))
            parts = zip(_halves(x), _halves(x)[::-1], sizes, proposals[index], strict=True)
            new, rise = map(np.concatenate, zip(*(_propose(kind, *part, axes, rng) for part in parts), strict=True))
            rise = rise + (log_prior := chart.log_prior(new)) - chart.log_prior(x)
            new = chart.to_z(new[worth := np.flatnonzero(np.isfinite(log_prior))])
            is_hopeful = log_standard_normal(new) > 2 * log_standard_normal(z[worth]) - HOPELESS
            worth, new = worth[is_hopeful], new[is_hopeful]
            gain = (found := self.target.log_likelihood(new)) - log_likelihood[worth]
            is_taken = -rng.exponential(size=len(worth)) < power * gain + rise[worth]
            taken, new = worth[is_taken], new[is_taken]
            jumps[number] = (
                0.7 * jumps[number] + 0.3 * (np.minimum(np.abs(new - z[taken]) / sds, 2) ** 2).sum(0) / len(z) + 1e-12
            )
            steps[place] = np.clip(steps[place] * np.clip(len(taken) / len(z) / ACCEPTANCE, 0.2, 2) ** 0.5, 1e-6, 2)
            z[taken], log_likelihood[taken] = new, found[is_taken]
        return population | state | {"spent": population["spent"] + count * len(z)}


def log_likelihood_if_plausible(target: Target, z: Floats, particles: Floats) -> Floats:
    """Far out in the tails a model is slow or fails. Draws that the prior alone rules out are not run."""
    found = np.full(len(z), -np.inf)
    is_plausible = log_standard_normal(z) > 2 * log_standard_normal(particles).min() - HOPELESS
    found[is_plausible] = target.log_likelihood(z[is_plausible])
    return found


def _halves(x: Floats) -> list[Floats]:
    return [x[: len(x) // 2], x[len(x) // 2 :]]


def _block(clusters: Clusters, slowness: Floats, rng: Generator) -> np.ndarray:
    """A slow axis, first, and some that go with it."""
    weights = np.sqrt(slowness)
    ties = np.abs(clusters.correlations(rng)[rng.choice(len(weights), p=weights / weights.sum())])
    order = np.argsort(-np.where(ties > 1 - 1e-12, 2, (ties + 0.1) * rng.random(len(ties))))
    return order[: min(rng.choice(_BLOCKS), max(len(order) // 2, 1))]


def _propose(
    kind: int, x: Floats, others: Floats, sizes: Floats, clusters: Clusters, axes: np.ndarray | None, rng: Generator
) -> tuple[Floats, Floats]:
    """The proposals, and their Hastings terms."""
    if kind in (DIFFERENCE, SPARSE):
        return _by_differences(x, others, sizes, kind == SPARSE, rng), np.zeros(len(x))
    if kind == FRESH:
        new, before = clusters.sample(rng, len(x)), clusters.log_density(x)
    else:
        new, before = clusters.crank_nicolson(x, np.minimum(sizes, 1), axes, rng)
    return new, before - clusters.log_density(new)


def _by_differences(x: Floats, others: Floats, sizes: Floats, is_sparse: bool, rng: Generator) -> Floats:
    """Differential evolution (ter Braak 2006); if sparse, along a few axes at a time (Vrugt et al. 2009)."""
    differences = others[rng.integers(len(others), size=len(x))] - others[rng.integers(len(others), size=len(x))]
    if is_sparse:
        chosen = rng.random(x.shape) < rng.choice([0, 1, 3], (len(x), 1)) / x.shape[1]
        chosen[np.arange(len(x)), rng.integers(x.shape[1], size=len(x))] = True
        differences *= chosen
    scales = np.where(rng.random(len(x)) < _WHOLE_DIFFERENCES, 1.0, sizes / (1 if is_sparse else x.shape[1] ** 0.5))
    return x + (scales * (1 + 1e-3 * rng.standard_normal(len(x))))[:, None] * differences
