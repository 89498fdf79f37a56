"""Which regions of the prior the runs leave open, in that a mode could lie there.

History matching (Craig et al. 1997): a point is ruled out when its predicted outputs lie farther from a good fit than
the error of that prediction can reach. The emulation cannot judge this, since it is free to miss remote runs and takes
its error from the near ones. So a second process follows all the runs alike, calibrated on those about each point.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE
from retrodict.surrogate.emulation import FAR_FROM_BEST, Emulation
from retrodict.surrogate.gaussian_process import GaussianProcess, fit_process, squared_distances
from retrodict.surrogate.interpolant import active_directions, lengths

RULED_OUT = 2.0
"""An implausibility. Where nothing is known it is about one. The error is a whole vector's length, and must also point
towards the readings, so this is stricter than the same number of sds of one output."""
SHORT_SCALES = (-1.5, 0.0, 1.5, 3.0, 4.5)
"""Log inverse length scales to start from. Without the short ones, a quick oscillation passes for scatter."""


@dataclass(frozen=True, eq=False)
class Survey:
    emulation: Emulation

    def implausibility(self, z: Floats) -> Floats:
        """(point,): the gap to a good fit over its sd. Infinite where the outputs are known, or the model fails."""
        emulation, x = self.emulation, self.emulation.transform.of_z(z)
        sds, squares = self._sd(x), squared_distances(self.process.scaled(x), self.process.scaled(self.process.x))
        misfits = lengths(emulation.residuals)
        beside_good_fit = misfits[squares.argmin(1)] < misfits[0] + FAR_FROM_BEST
        known = (sds <= 1) | (beside_good_fit & (emulation.predictive_sd(z) <= 1))
        barred = ~emulation.target.allowed(z) | (emulation.failures(z).mean(0) > 0.5)
        return np.where(known | barred, np.inf, self._gap(z, self.residuals(z)) / np.maximum(sds, 1))

    def residuals(self, z: Floats) -> Floats:
        """(point, pattern): the part of the residuals that the parameters can change."""
        return self._patterns[0] + self.process.basis(self.emulation.transform.of_z(z)) @ self._weights

    def is_refuted(self, z: Floats, predictions: Floats) -> bool:
        """Whether a fresh run that was ruled out has come more than half the way to a good fit."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        actual = lengths(emulation.target.residuals(emulation.z[:1], predictions)) ** 2 + (z[:, axes] ** 2).sum(1)
        actual -= lengths(emulation.residuals[0]) ** 2 + (emulation.z[0, axes] ** 2).sum()
        expected = np.minimum(self._gap(z, self.residuals(z)), emulation.output_range)
        closed = self.implausibility(z) >= RULED_OUT
        return bool((closed & (expected > 0) & (actual - 2 * NEGLIGIBLE < expected**2 / 4)).any())

    @cached_property
    def process(self) -> GaussianProcess:
        x, y = self.emulation.interpolant.process.x, self._patterns[1]
        alike = np.ones(len(x))
        return fit_process(x, y, x[0], active_directions(x, y, alike), 0 * alike, SHORT_SCALES)

    def _gap(self, z: Floats, residuals: Floats) -> Floats:
        """How far the outputs must move for the density to come within `NEGLIGIBLE` of the best run's."""
        axes, best = self.emulation.target.model_axes, self._patterns[0]
        excess = (residuals**2).sum(1) - best @ best + (z[:, axes] ** 2).sum(1) - (self.emulation.z[0, axes] ** 2).sum()
        return np.sqrt(np.maximum(excess - 2 * NEGLIGIBLE, 0))

    def _sd(self, x: Floats) -> Floats:
        """Scaled by the errors of leaving runs out: of those nearby, but no less than of all."""
        process = self.process
        squares, variances = lengths(process.loo_residuals(self._patterns[1])) ** 2, 1 / np.diag(process.precision)
        weights = (squared_distances(process.scaled(x), process.scaled(process.x)) + 1e-12) ** -2
        amplitudes = np.maximum((weights @ squares) / (weights @ variances), np.mean(squares / variances))
        return np.sqrt(amplitudes * (process.variance(x) + process.nuggets.min()))

    @cached_property
    def _patterns(self) -> tuple[Floats, Floats]:
        """The best run's residuals, and each run's change from them, in an orthonormal basis of those changes.

        Changes beyond the usual range are compressed, or one run that explodes would leave everything in doubt.
        """
        emulation = self.emulation
        changes, scale = emulation.changes, emulation.output_range + 1
        sizes = lengths(changes)[:, None] / scale + 1e-12
        basis, compressed = np.linalg.qr((changes * np.arcsinh(sizes) / sizes).T)
        return np.nan_to_num(emulation.residuals[0]) @ basis, compressed.T

    @cached_property
    def _weights(self) -> Floats:
        return self.process.coefficients(self._patterns[1])
