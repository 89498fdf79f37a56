"""Where a second mode is likeliest, given a first, for models too costly to climb from many draws of the prior."""

import numpy as np

from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.language.arrays import Floats
from retrodict.priors.prior import Prior

_LINE = np.linspace(-3.5, 3.5, 64)  # In prior sds.
_LARGEST_SCANNED = 16  # Elements of one unknown. A larger array stands for a field.
_MOST_AXES, _NUM_INFORMED = 32, 2


def mirrored(prior: Prior, z: Floats) -> Floats:
    """With the fields reflected about their means; or everything, if there are none."""
    image, kept = -z, prior.axes_without_fields
    if prior.num_terms:
        image[kept] = z[kept]
    return image


def hills(derivatives: Derivatives, peak: LowRankNormal, held: np.ndarray, most_runs: int) -> Floats:
    """(hill, axis), highest first: the other local maxima on some lines through a peak.

    A frequency or a stiffness has one on each side of a resonance, which no climb crosses.
    """
    z = peak.mean
    points, heights = [np.empty((0, len(z)))], [np.empty(0)]
    for direction in _directions(derivatives, peak, held)[: most_runs // (len(_LINE) + 1)]:
        steps = np.sort([*_LINE - direction @ z, 0.0])
        line = z + steps[:, None] * direction
        levels = derivatives.log_posterior(line)
        around = np.pad(levels, 1, constant_values=-np.inf)
        is_hill = (levels > around[:-2]) & (levels > around[2:]) & (steps != 0)
        points.append(line[is_hill])
        heights.append(levels[is_hill])
    return np.concatenate(points)[np.argsort(-np.concatenate(heights), kind="stable")]


def _directions(derivatives: Derivatives, peak: LowRankNormal, held: np.ndarray) -> Floats:
    """Unit vectors: each small unknown's axes, and the directions that the readings inform most."""
    prior, still = derivatives.target.prior, np.union1d(held, derivatives.noise_axes).astype(int)
    names = [name for name, x in prior.unknowns.items() if not x.basis and len(x.labels) <= _LARGEST_SCANNED]
    axes = np.setdiff1d(prior.axes(names), still)[:_MOST_AXES]
    informed = peak.directions[np.argsort(peak.sds)[: _NUM_INFORMED + len(still)]]
    informed[:, still] = 0.0
    lengths = np.linalg.norm(informed, axis=1)
    informed = informed[lengths > 0.5] / lengths[lengths > 0.5, None]
    return np.vstack([axes[:, None] == np.arange(len(peak.mean)), informed[:_NUM_INFORMED]])
