"""Independence Metropolis moves from a flow that learns the posterior as they go (Gabrié et al. 2022).

The chains' states are too few to learn a thin ridge from, and would be learnt by heart. So the flow trains on its own
draws, weighted by a power of posterior over flow. Alone, that would shrink it to the part that is easiest to fit.
Guides draw it on: the chains, and the places where they began, wherever it covers them poorly. The flow could
still fit a guide alone, and so let it leave a part of the posterior that the draws never reach. So the last quarter
of the chains never guide, and stay stuck in such a part.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.coordinates import Coordinates
from retrodict.engines.population.flow import Flow
from retrodict.engines.population.moves import log_likelihood_if_plausible
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import joined, take
from retrodict.numerics.weights import log_mean, normalised, power_for, resample
from retrodict.runtime.serialisation import State

MOVES_PER_STEP = 3
POWERS, SHARES = (1.0, 0.55, 0.3), (0.5, 0.3, 0.2)
"""Of the likelihood, and of the training. Warmer posteriors are wider, and joined where this one has only necks."""
EFFICIENCY = 0.2  # The effective share of the draws that the power of their weights is chosen to leave.
GUIDING_CHAINS = 0.75  # Their share of all chains.
GUIDING = 1.5  # The log weight, over the evidence's, above which a point guides.
GUIDED_SHARE, MOST_REPEATS, MOST_EMPHASIS = 0.3, 4, 4.0
"""Limits on guides: their share of a lesson, their copies for each unit of emphasis, and the log of one's emphasis."""
NUM_SCOUTS = 500  # For each warmer power.
_DEPTH = 5.0  # Of a warmer posterior's cut-off, in units of the spread of the chains' log likelihoods.
_NUM_FIRST = 12_000  # The resampled states on which the flow first trains.
_UNBOUNDED = 40.0  # In `z`.


@dataclass(frozen=True, eq=False)
class Learner:
    """It adds to a population the `flow`, the `lesson` that it trains on next, the chains' `starts`, and `scouts`.

    Those are chains on the warmer posteriors, which cost no runs as they are offered the same draws.
    """

    target: Target
    chart: Coordinates
    workers: int

    def started(self, population: State, starts: State, rng: Generator) -> State:
        x = self.chart.of(population["z"][: int(GUIDING_CHAINS * len(population["z"]))])
        limits = np.where(np.isin(np.arange(x.shape[1]), self.chart.bounded), 0.5, _UNBOUNDED)
        flow = Flow.about(x, limits, rng).trained(rng.choice(x, _NUM_FIRST))
        scouts = take(_particles(population), rng.integers(len(x), size=NUM_SCOUTS * (len(POWERS) - 1)))
        return population | {"flow": flow.plain(), "lesson": x, "starts": starts, "scouts": scouts}

    def stepped(self, population: State, rng: Generator) -> State:
        """Every chain is offered some draws, while the flow trains on the last step's."""
        flow = Flow(**population["flow"])
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(np.errstate(all="ignore")(flow.trained), population["lesson"])
            if self.workers == 1:
                training.result()
            changes = self._moved(flow, population, rng)
        return population | changes | {"flow": training.result().plain()}

    def _moved(self, flow: Flow, population: State, rng: Generator) -> State:
        """The points are the draws, the chains, the scouts and some starts, in that order."""
        chart, count = self.chart, len(population["z"])
        drawn, log_density = flow.sample_with_density(rng, num_drawn := MOVES_PER_STEP * count)
        z = chart.to_z(drawn)
        fresh = {"z": z, "log_likelihood": log_likelihood_if_plausible(self.target, z, population["z"])}
        starts = take(population["starts"], rng.integers(num_guiding := int(GUIDING_CHAINS * count), size=count // 6))
        points = joined([fresh, _particles(population), population["scouts"], starts])
        x = np.r_[drawn, chart.of(points["z"][num_drawn:])]
        log_ratio = chart.log_prior(x) - np.r_[log_density, flow.log_density(x[num_drawn:])]
        *places, of_starts = np.split(np.arange(num_drawn, len(x)), count + NUM_SCOUTS * np.arange(len(POWERS)))
        lessons = []
        for index, (power, share) in enumerate(zip(POWERS, SHARES, strict=True)):
            warmed = _warmed(points["log_likelihood"], power, population["log_likelihood"])
            log_weights = np.fmax(warmed + log_ratio, -np.inf)
            places[index] = guides = _after_offers(places[index], log_weights, num_drawn, rng)
            excess = log_weights - _rough_log_evidence(log_weights[:num_drawn])
            if not index:
                guides = np.r_[guides[:num_guiding], of_starts]
            lessons.append(_lesson(excess[:num_drawn], guides, excess[guides], int(share * num_drawn), rng))
        return take(points, places[0]) | {
            "scouts": take(points, np.concatenate(places[1:])),
            "lesson": x[rng.permutation(np.concatenate(lessons))],
            "spent": population["spent"] + num_drawn,
        }


def _particles(population: State) -> State:
    return {name: population[name] for name in ("z", "log_likelihood")}


def _warmed(log_likelihood: Floats, power: float, of_chains: Floats) -> Floats:
    """Cut off well below the chains. Otherwise the vast parts of the prior that fit nothing would take all its mass."""
    if power == 1:
        return log_likelihood
    middle, high = np.quantile(of_chains, [0.6, 0.9])
    heights = log_likelihood - (middle - _DEPTH * (high - middle) - 2)
    return np.minimum(power * heights, 2 * heights)


@np.errstate(invalid="ignore")  # Where neither has any weight, the chain stays.
def _after_offers(places: np.ndarray, log_weights: Floats, num_drawn: int, rng: Generator) -> np.ndarray:
    """Where chains are once they have shared out the draws, and taken or refused each in turn."""
    for offered in np.arange(num_drawn // len(places) * len(places)).reshape(-1, len(places)):
        is_taken = -rng.exponential(size=len(places)) < log_weights[offered] - log_weights[places]
        places = np.where(is_taken, offered, places)
    return places


def _rough_log_evidence(log_weights: Floats) -> float:
    """With the largest weights cut, so that it is steady from step to step."""
    return max(log_mean(np.minimum(log_weights, np.partition(log_weights, -10)[-10])), -1e300)


def _lesson(of_draws: Floats, guides: np.ndarray, of_guides: Floats, count: int, rng: Generator) -> np.ndarray:
    """The indices of so many draws and guides, from their log weights over the evidence's."""
    emphasis = np.where(of_guides > GUIDING, np.exp(np.minimum(of_guides - GUIDING, MOST_EMPHASIS)), 0)
    num_guides, num_usable = int(min(GUIDED_SHARE * count, MOST_REPEATS * emphasis.sum())), np.isfinite(of_draws).sum()
    chosen = guides[resample(emphasis, num_guides, rng)]
    if not num_usable:
        return chosen
    power = power_for(of_draws, EFFICIENCY * num_usable)
    return np.r_[chosen, resample(normalised(power * of_draws), count - num_guides, rng)]
