"""Whole numbers in the search for modes. No climb moves along one, so its values are tried in turn.

The other unknowns may fit each value at a narrow peak of their own, which sampling would not find from the next.
"""

from collections.abc import Iterator

import numpy as np

from retrodict.engines.optimise.maxima import LocalMaxima
from retrodict.engines.optimise.objective import Objective
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.modes import log_standard_normal
from retrodict.priors.prior import Prior

_STEPS = np.outer([1, 2, 3, *4 ** np.arange(1, 8)], [1, -1]).ravel()


def neighbours(known: LocalMaxima, tried: Floats) -> tuple[Floats, Floats]:
    """The maxima of weight with one count changed; and their counts, which are not among those `tried`."""
    prior, parents = known.objective.target.prior, known.z[known.heavy()]
    z = np.vstack([moved for step in _STEPS for _, moved, _ in _stepped(prior, parents, step)])
    z, is_count = z[np.isfinite(z).all(1)], np.zeros(prior.dimension, bool)
    for unknown in prior.unknowns.values():
        is_count[unknown.axes] = unknown.is_count
    counts = np.where(is_count, prior.as_table(prior.values(z)), 0.0)
    first = np.sort(np.unique(np.vstack([tried, counts]), axis=0, return_index=True)[1]) - len(tried)
    return z[first[first >= 0]], counts[first[first >= 0]]


def with_widths(objective: Objective, ends: Searches) -> Searches:
    """Each at the middle of its step along every count, and as narrow as that step if the next values fit far worse."""
    target, z, hessian = objective.target, ends["z"].copy(), ends["hessian"].copy()
    if not target.prior.discrete or not len(z):
        return ends
    heights = ends["log_density"] - log_standard_normal(z)
    for (axis, middle, log_share), *sides in zip(
        *(_stepped(target.prior, z, step) for step in (0, 1, -1)), strict=True
    ):
        change = np.zeros(len(z))
        for _, moved, _ in sides:
            exists = np.isfinite(moved).all(1)
            change[exists] += np.abs(target.log_likelihood(moved[exists]) - heights[exists])
        widths = np.exp(log_share - log_standard_normal(middle[:, [axis]]))
        # At 2π the normal approximation has the mass of the step.
        z[:, axis], hessian[:, axis, axis] = middle[:, axis], np.fmax(np.fmin(change, 2 * np.pi) / widths**2, 1)
    return ends | {"z": z, "hessian": hessian, "log_density": heights + log_standard_normal(z)}


def _stepped(prior: Prior, z: Floats, step: int) -> Iterator[tuple[int, Floats, Floats]]:
    """For each count's axis, the points with that count changed, NaN beyond its prior; and its log probability."""
    values, start = prior.values(z), z.copy()
    for name, unknown in prior.unknowns.items():
        if unknown.is_count:
            with np.errstate(all="ignore"):
                own, x = prior.distribution(name, values), values[name].reshape(len(z), -1) + step
                scores, log_shares = np.where(own.contains(x), own.to_normal(x), np.nan), own.log_density(x)
            for axis, column, log_share in zip(np.r_[unknown.axes], scores.T, log_shares.T, strict=True):
                yield axis, np.where(np.arange(z.shape[1]) == axis, column[:, None], start), log_share
