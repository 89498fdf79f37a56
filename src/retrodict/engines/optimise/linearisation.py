"""The objective as a least-squares problem about some points: by differences, or from sums that the model offers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retrodict.engines.optimise.objective import Objective
from retrodict.inference.parts import LeastSquares
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import central_jacobian, forward_points, stencil
from retrodict.numerics.least_squares import FAR_RESIDUAL, NormalEquations
from retrodict.numerics.linalg import finite, matvec
from retrodict.numerics.rows import take

_PRIOR_DIFFERENCE = 1e-4


@dataclass(frozen=True)
class Linearisation:
    """About each search's point, along the signal axes."""

    predictions: Floats
    sums: NormalEquations
    blocked: np.ndarray
    """Where a difference ran into a wall or a failed run."""
    pull: Callable[[np.ndarray, Floats, Floats], Floats]
    """For some of the searches, J r with the residuals at other points, given with their predictions."""


@dataclass(frozen=True)
class ByDifferences:
    objective: Objective

    def run(self, z: Floats) -> tuple[Floats, Floats]:
        """The predictions and the log density."""
        predictions = self.objective.predict(z)
        return predictions, self.objective.score(z, predictions)

    def rescore(self, z: Floats, predictions: Floats) -> Floats:
        """The log density at other values of the noise."""
        return self.objective.score(z, predictions)

    def batch_size(self, points_each: int) -> int:
        return self.objective.batch_size(points_each)

    def linearise(self, z: Floats, difference: Floats) -> Linearisation:
        objective = self.objective
        points = forward_points(z, difference, objective.signal)
        difference = (points[:, 1:] - points[:, :1]).sum(-1)  # As rounding left it.
        runs = np.concatenate([[True], objective.costly])
        predictions = objective.predict_around(points[:, runs])
        if not runs.all():
            predictions = predictions[:, np.where(runs, np.cumsum(runs) - 1, 0)]
        residuals = objective.target.residuals(points, predictions)
        # Mirrored predictions make the difference central in the likelihood, where the curvature is, at no further run.
        ahead = objective.score(points, predictions)
        behind = objective.score(2 * points[:, :1] - points[:, 1:], 2 * predictions[:, :1] - predictions[:, 1:])
        change = np.where(np.isfinite(behind), (ahead[:, 1:] - behind) / 2, ahead[:, 1:] - ahead[:, :1])
        jacobian, r = finite((residuals[:, 1:] - residuals[:, :1]) / difference[..., None]), finite(residuals[:, 0])

        def pull(index: np.ndarray, z: Floats, predictions: Floats) -> Floats:
            other = objective.target.residuals(z, predictions)
            return matvec(jacobian[index], r[index] + finite(other - r[index]))

        squares, num_far = np.vecdot(r, r), (np.abs(r) > FAR_RESIDUAL).sum(1)
        gradient, gauss_newton = finite(change / difference), jacobian @ jacobian.mT
        sums = NormalEquations(ahead[:, 0], gradient, gauss_newton, matvec(jacobian, r), squares, num_far)
        return Linearisation(predictions[:, 0].copy(), sums, ~np.isfinite(ahead[:, 1:]), pull)


@dataclass(frozen=True)
class FromSums:
    """The same methods. No predictions are kept, since scoring them would cost more than making them again."""

    objective: Objective
    model: LeastSquares

    def run(self, z: Floats) -> tuple[Floats, Floats]:
        return z[..., :0].copy(), self.objective.log_density(z.reshape(-1, z.shape[-1])).reshape(z.shape[:-1])

    def rescore(self, z: Floats, predictions: Floats) -> Floats:
        flat = z.reshape(-1, z.shape[-1])
        log_total = self.model.log_total(self.objective.target.prior.values(flat))
        return self._log_density(flat, log_total).reshape(z.shape[:-1])

    def batch_size(self, points_each: int) -> int:
        return 0

    def linearise(self, z: Floats, difference: Floats) -> Linearisation:
        target, axes = self.objective.target, self.objective.signal
        prior, around = target.prior, z[:, None] + _PRIOR_DIFFERENCE * stencil(z.shape[1], False)
        table = prior.as_table(prior.values(around.reshape(-1, z.shape[1]))).reshape(around.shape)
        chain = finite(central_jacobian(table, _PRIOR_DIFFERENCE)[:, axes])
        of_prior = finite(central_jacobian(self.objective.log_prior(around)[..., None], _PRIOR_DIFFERENCE)[:, axes, 0])
        own = self.model.normal_equations(values := prior.values(z))
        target.predictor.count(np.isnan(own.log_density))
        sums = own._replace(
            log_density=self._log_density(z, own.log_density),
            gradient=matvec(chain, finite(own.gradient)) + of_prior,
            gauss_newton=chain @ own.gauss_newton @ chain.mT,
            pull=matvec(chain, own.pull),
        )

        def pull(index: np.ndarray, z: Floats, predictions: Floats) -> Floats:
            return matvec(chain[index], self.model.pull(take(values, index), prior.values(z)))

        return Linearisation(z[:, :0].copy(), sums, np.zeros(difference.shape, bool), pull)

    def _log_density(self, z: Floats, log_total: Floats) -> Floats:
        total = log_total - self.objective.target.prior.log_allowed_mass + self.objective.log_prior(z)
        return np.where(self.objective.target.allowed(z) & (total < np.inf), total, -np.inf)


def linearising(objective: Objective) -> ByDifferences | FromSums:
    model = None if objective.target.widening else objective.target.predictor.least_squares
    return FromSums(objective, model) if model else ByDifferences(objective)
