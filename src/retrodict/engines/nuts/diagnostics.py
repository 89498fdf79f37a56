"""Rank-normalised effective size and R-hat (Vehtari, Gelman, Simpson, Carpenter and Bürkner, 2021)."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from retrodict.language.arrays import Floats


class Mixing(NamedTuple):
    ess: float
    """The least of the effective sizes for the bulk and for the 5% and 95% quantiles."""
    r_hat: float


def mixing(chains: Floats) -> Mixing:
    """Of one quantity, as (chain, draw). What never varies has nothing left to estimate."""
    half = chains.shape[1] // 2
    halves = np.concatenate([chains[:, :half], chains[:, -half:]], dtype=float)
    # Where a reported quantity has no value, that is one more value for the chains to agree on.
    halves = np.nan_to_num(halves, nan=-2e300, posinf=1e300, neginf=-1e300)
    low, middle, high = np.quantile(halves, [0.05, 0.5, 0.95])
    bulk = _normal_scores(halves)
    if not np.ptp(bulk):
        return Mixing(float(chains.size), 1.0)
    with np.errstate(all="ignore"):
        sizes = [effective_sample_size(x) for x in (bulk, 1.0 * (halves <= low), 1.0 * (halves <= high)) if np.ptp(x)]
        r_hats = [gelman_rubin(x) for x in (bulk, _normal_scores(np.abs(halves - middle))) if np.ptp(x)]
    # Strongly antithetic chains can give a negative estimate of the autocorrelation time.
    most = halves.size * np.log10(halves.size)
    return Mixing(float(min(most, *(size if size > 0 else most for size in sizes))), float(max(r_hats)))


def _normal_scores(x: Floats) -> Floats:
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return ndtri((ranks - 3 / 8) / (x.size + 1 / 4))[inverse].reshape(x.shape)
