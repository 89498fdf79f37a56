"""Where random searches for modes begin: in the prior, at the user's hints, and at mutations of the best maxima."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import LocalMaxima
from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.survey import redrawn
from retrodict.language.arrays import Floats

NUM_PARENTS = 8  # The best maxima, whose mutations are starts.
NUM_HINTED = 8


def hinted_starts(objective: Objective, rng: Generator, count: int) -> Floats:
    """The user's `start`; and, if it leaves some parameters out, the same with good and with random draws of those."""
    prior = objective.target.prior
    z, others = prior.start()[None], np.setdiff1d(objective.signal, prior.axes(prior.starts))
    each = min(count // 4, NUM_HINTED // 2)
    tries = (affordable(objective.target, 0.01, 2, 64), 1) if each else ()
    return np.vstack([z, *(redrawn(objective, z.repeat(each, 0), others, rng, n) for n in tries)])


def random_starts(known: LocalMaxima, rugged: Sequence[int], rng: Generator, count: int, spare_runs: int) -> Floats:
    """Up to `count` points. Once maxima are known, half are mutations of the best."""
    if not known.hits.size or not known.objective.signal.size or count < 2:
        return _from_prior(known.objective, rng, count, spare_runs)
    mutations = _mutations(known, rugged, rng, count // 2)
    return np.concatenate([mutations, _from_prior(known.objective, rng, count - len(mutations), spare_runs)])


def _from_prior(objective: Objective, rng: Generator, count: int, spare_runs: int) -> Floats:
    """The best of many draws, and as many at random, for modes that look poor from afar."""
    target = objective.target
    size = max(min(count * affordable(target, 4e-6 * count, 8, 64), spare_runs // 8), 1)
    for attempt, spread in enumerate((1, 1, 3, 10)):  # Further out only if the model has failed everywhere so far.
        z = target.prior.sample(rng, size)
        wider = spread * z * np.where(np.arange(size) % 4 == 3, 2, 1)[:, None]
        if not attempt:  # The same noise for most, so that their fits can be compared.
            wider[count:, objective.noise] = 0
        z = np.where(target.allowed(wider)[:, None], wider, z)
        log_density = objective.log_density(z)
        usable = np.flatnonzero(np.isfinite(log_density))
        if usable.size >= (1 if attempt else min(count, size)):
            ranked = usable[np.argsort(-log_density[usable], kind="stable")]
            chosen = [*ranked[: (count + 1) // 2], *usable[:count]]
            return z[list(dict.fromkeys(chosen))[:count]]
    return z[:0]


def _mutations(known: LocalMaxima, rugged: Sequence[int], rng: Generator, count: int) -> Floats:
    """A false maximum is often right in most axes, and a twin of the true one often differs by a swap or a sign."""
    axes, parents = known.objective.signal, np.arange(count) % min(len(known.z), NUM_PARENTS)
    copies, rows = known.z[parents], np.arange(count)
    z, kind = copies[:, axes], rng.random(count)
    first, second = rng.permuted(np.tile(np.arange(len(axes)), (count, 1)), axis=1)[:, [0, -1]].T
    swapped, flipped = rows[kind < 0.2], rows[kind > 0.9]
    z[swapped, first[swapped]], z[swapped, second[swapped]] = z[swapped, second[swapped]], z[swapped, first[swapped]]
    z[flipped, first[flipped]] *= -1
    ignored = np.diagonal(known.hessian[parents], axis1=1, axis2=2)[:, axes] < 4
    changed = rng.random(z.shape) < np.where(ignored, 0.7, min(1 / len(axes), 0.25))
    changed[rows, first] = True
    # At one period or position, other phases and signs may fit as well.
    changed[(kind > 0.55) & bool(rugged)] = ~np.isin(axes, rugged)
    changed[swapped] = changed[flipped] = False
    copies[:, axes] = np.where(changed, rng.standard_normal(z.shape) * rng.choice([1, 2], (count, 1)), z)
    return copies[np.isfinite(known.objective.log_density(copies))]
