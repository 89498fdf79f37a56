"""A population's proposals beside the posterior: the weights of points under them, and the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.clusters import Clusters
from retrodict.engines.population.coordinates import Coordinates
from retrodict.engines.population.flow import Flow
from retrodict.engines.population.moves import Mover, log_likelihood_if_plausible
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import log_sum_exp
from retrodict.runtime.serialisation import State


@dataclass(frozen=True)
class Proposal:
    chart: Coordinates
    halves: Sequence[Clusters | Flow]
    """The density that each half of the population draws from."""

    @classmethod
    def all_of(cls, mover: Mover, population: State) -> "list[Proposal]":
        """The flow alone if there is one, and otherwise the clusters in each chart."""
        if "flow" in population:
            return [cls(mover.charts[mover.flat], 2 * [Flow(**population["flow"])])]
        return [cls(chart, mover.proposals(population, index)) for index, chart in enumerate(mover.charts)]

    def log_weights(self, z: Floats, log_likelihood: Floats) -> Floats:
        """(half, draw): the log posterior over each half's density."""
        x = self.chart.of(z)
        return np.array([log_likelihood + self.chart.log_prior(x) - each.log_density(x) for each in self.halves])

    def own_log_weights(self, population: State) -> Floats:
        """Of each particle, under the density that was not fitted to it."""
        both, half = self.log_weights(population["z"], population["log_likelihood"]), len(population["z"]) // 2
        return np.r_[both[0, :half], both[1, half:]]


def bridged(mover: Mover, population: State, draws_each: int, rng: Generator) -> tuple[float, float]:
    """The log evidence and its error, by whichever proposal gives the least, in so many runs for each particle."""
    proposals, found = Proposal.all_of(mover, population), []
    count = draws_each // len(proposals) * len(population["z"]) // 2
    for proposal in proposals:
        halves = [each.sample(rng, count) for each in proposal.halves]
        log_density = np.concatenate([each.log_density(x) for each, x in zip(proposal.halves, halves, strict=True)])
        x = np.concatenate(halves)
        of_fresh = proposal.chart.log_prior(x) - log_density
        is_inside = np.isfinite(of_fresh)
        z = proposal.chart.to_z(x[is_inside])
        of_fresh[~is_inside] = -np.inf
        of_fresh[is_inside] += log_likelihood_if_plausible(mover.target, z, population["z"])
        found.append(_bridge(proposal.own_log_weights(population), of_fresh))
    return min(found, key=lambda pair: pair[1])


def _bridge(of_posterior: Floats, of_fresh: Floats) -> tuple[float, float]:
    """Bridge sampling (Meng and Wong 1996) from both samples' log weights. Its error: Frühwirth-Schnatter (2004)."""

    def log_overlaps(log_evidence: float) -> tuple[Floats, Floats]:
        shift = log_evidence + np.log(len(of_fresh) / len(of_posterior))
        return -np.logaddexp(0, shift - of_fresh), -np.logaddexp(0, of_posterior - shift)

    log_evidence = float(np.median(of_posterior))
    for _ in range(100):
        first, second = log_overlaps(log_evidence)
        log_evidence += float(np.clip(log_sum_exp(first) - log_sum_exp(second), -5, 5))
    overlaps = [np.exp(each) + 1e-300 for each in log_overlaps(log_evidence)]
    return log_evidence, float(np.sqrt(sum((each / each.mean()).var() / len(each) for each in overlaps)))
