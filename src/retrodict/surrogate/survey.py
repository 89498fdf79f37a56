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
MAX_INFLATION = 5.0  # Of the typical change in the outputs, by taking logarithms.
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
        return self._fit.best + self.process.basis(self.emulation.transform.of_z(z)) @ self._fit.weights

    def is_refuted(self, z: Floats, predictions: Floats) -> bool:
        """Whether a fresh run that was ruled out has come more than half the way to a good fit."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        actual = lengths(emulation.target.residuals(emulation.z[:1], predictions)) ** 2 + (z[:, axes] ** 2).sum(1)
        actual -= lengths(emulation.residuals[0]) ** 2 + (emulation.z[0, axes] ** 2).sum()
        expected = np.minimum(self._gap(z, self.residuals(z)), emulation.output_range)
        closed = self.implausibility(z) >= RULED_OUT
        return bool((closed & (expected > 0) & (actual - 2 * NEGLIGIBLE < expected**2 / 4)).any())

    @property
    def process(self) -> GaussianProcess:
        return self._fit.process

    def _gap(self, z: Floats, residuals: Floats) -> Floats:
        """How far the outputs must move for the density to come within `NEGLIGIBLE` of the best run's."""
        axes, best = self.emulation.target.model_axes, self._fit.best
        excess = (residuals**2).sum(1) - best @ best + (z[:, axes] ** 2).sum(1) - (self.emulation.z[0, axes] ** 2).sum()
        return np.sqrt(np.maximum(excess - 2 * NEGLIGIBLE, 0))

    def _sd(self, x: Floats) -> Floats:
        """Scaled by the errors of leaving runs out: of those nearby, but no less than of all."""
        process = self.process
        squares, variances = self._fit.errors**2, 1 / np.diag(process.precision)
        weights = (squared_distances(process.scaled(x), process.scaled(process.x)) + 1e-12) ** -2
        amplitudes = np.maximum((weights @ squares) / (weights @ variances), np.mean(squares / variances))
        return np.sqrt(amplitudes * (process.variance(x) + process.nuggets.min()))

    @cached_property
    def _fit(self) -> "_Fit":
        """In logarithms if they predict better, unless they make much of outputs that are lost in the noise."""
        linear, logged = (self.emulation.changes(in_logs) for in_logs in (False, True))
        inflation = np.median(lengths(logged)) / (np.median(lengths(linear)) + 1e-300)
        scales = [linear] if inflation > MAX_INFLATION or np.allclose(linear, logged) else [linear, logged]
        return min((_Fit.of(self.emulation, changes) for changes in scales), key=lambda fit: fit.relative_error)


@dataclass(frozen=True, eq=False)
class _Fit:
    process: GaussianProcess
    best: Floats
    """The best run's residuals, in an orthonormal basis of the changes."""
    changes: Floats
    """(run, pattern): from the best run. Those beyond the usual range are compressed, or one run that explodes would
    leave everything in doubt."""

    @classmethod
    def of(cls, emulation: Emulation, changes: Floats) -> "_Fit":
        x, sizes = emulation.interpolant.process.x, lengths(changes)[:, None] / (emulation.output_range + 1) + 1e-12
        basis, compressed = np.linalg.qr((changes * np.arcsinh(sizes) / sizes).T)
        y, none = compressed.T, np.zeros(len(x))
        process = fit_process(x, y, x[0], active_directions(x, y, none), none, SHORT_SCALES)
        return cls(process, np.nan_to_num(emulation.residuals[0]) @ basis, y)

    @cached_property
    def weights(self) -> Floats:
        return self.process.coefficients(self.changes)

    @cached_property
    def errors(self) -> Floats:
        """(run,): of leaving each out."""
        return lengths(self.process.loo_residuals(self.changes))

    @property
    def relative_error(self) -> float:
        return float(np.mean((self.errors / (lengths(self.changes) + FAR_FROM_BEST)) ** 2))
