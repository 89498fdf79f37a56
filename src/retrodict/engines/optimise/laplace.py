"""The full Hessian at a mode, by second differences about its Gauss-Newton part."""

import numpy as np

from retrodict.engines.optimise.surface import Surface
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import gradient_and_hessian, stencil
from retrodict.numerics.linalg import inverse_root

STEP = 0.2
"""Of the second differences, in sds."""


def runs_per_root(surface: Surface) -> int:
    return len(surface.signal) * (len(surface.signal) + 1) + 2


def full_root(surface: Surface, z: Floats, precision: Floats) -> Floats:
    """The inverse root of the Gauss-Newton `precision`, with the curvature that it leaves out added."""
    axes, size = surface.signal, len(surface.signal)
    root = np.eye(len(z))
    for block in (axes, surface.scatter):
        root[block[:, None], block] = inverse_root(precision[block[:, None], block])
    if not size:
        return root
    steps = STEP * stencil(size) @ root[:, axes].T
    centre = surface.target.residuals(z[None], surface.predict(z[None]))

    def unexplained(index: np.ndarray) -> Floats:
        # Taking the whole change of the residuals out, not its linear part, keeps a valley's bend from counting.
        points = z + steps[index]
        predictions = surface.predict(points)
        change = surface.target.residuals(points, predictions) - centre
        return surface.height(points, predictions) + ((change**2).sum(1) + (steps[index] ** 2).sum(1)) / 2

    with np.errstate(all="ignore"):
        heights = np.concatenate([unexplained(index) for index in surface.groups(np.arange(len(steps)), 1)])
        curvature = np.eye(size) - gradient_and_hessian(heights, size, STEP)[1]
    if np.isfinite(curvature).all():
        values, vectors = np.linalg.eigh(curvature)
        root[:, axes] = root[:, axes] @ (vectors / np.sqrt(np.where(values > 0, np.maximum(values, 0.25), 1.0)))
    return root
