"""Which runs fit best, and which are worth keeping when there are too many."""

import numpy as np

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out

MAX_PARAMETERS = 15
MAX_KEPT = 400


def rank(target: Target, z: Floats, predictions: Floats) -> tuple[Floats, Floats]:
    """The runs with the noise that suits the best of them, and their log posterior densities."""
    z, others = z.copy(), np.setdiff1d(np.arange(target.dimension), target.model_axes)
    z[:, others] = 0

    def log_densities(points: Floats, predicted: Floats) -> Floats:
        return np.fmax(target.score(points, predicted) - (points**2).sum(-1) / 2, -np.inf)

    rng = np.random.default_rng(0)
    for _ in range(2 if len(others) else 0):
        best = int(log_densities(z, predictions).argmax())
        for step in np.geomspace(2, 0.01, 10 + 2 * min(len(others), 15)):
            trials = np.tile(z[best], (32, 1))
            trials[1:, others] += step * rng.standard_normal((31, len(others)))
            z[best] = trials[log_densities(trials, predictions[best]).argmax()]
        z[:, others] = z[best, others]
    return z, log_densities(z, predictions)


def thin(x: Floats, log_densities: Floats) -> np.ndarray:
    """Indices, in order, into runs that come best first: the best, and others spread over ever wider shells."""
    if len(x) <= MAX_KEPT:
        return np.arange(len(x))
    num_plausible = int((log_densities > log_densities[0] - 12 - x.shape[1]).sum())
    shells = np.geomspace(max(num_plausible, MAX_KEPT // 4), len(x), 4).astype(int)
    kept = [0]
    for size, share in zip(shells, (0.5, 0.7, 0.85, 1.0), strict=True):
        kept = spread_out(x[:size] / (x[:size].std(0) + 1e-12), kept, int(share * MAX_KEPT * 0.75))
    return np.sort(kept)
