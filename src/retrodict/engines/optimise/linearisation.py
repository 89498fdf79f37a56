"""The objective as a least-squares problem about some points: by differences, or from sums that the model offers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retrodict.engines.optimise.colouring import Colouring
from retrodict.engines.optimise.objective import Objective
from retrodict.inference.parts import LeastSquares
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import central_jacobian, forward_points, stencil
from retrodict.numerics.least_squares import FAR_RESIDUAL, NormalEquations
from retrodict.numerics.linalg import LARGEST_FACTOR, finite, matvec
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.rows import joined, take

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
    blocks: np.ndarray | None = None
    """(block, axis), if the Gauss-Newton Hessian is zero between different blocks."""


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
        behind = objective.score(_mirrored(points)[:, 1:], _mirrored(predictions)[:, 1:])
        change = np.where(np.isfinite(behind), (ahead[:, 1:] - behind) / 2, ahead[:, 1:] - ahead[:, :1])
        jacobian, r = finite((residuals[:, 1:] - residuals[:, :1]) / difference[..., None]), finite(residuals[:, 0])

        def pull(index: np.ndarray, z: Floats, predictions: Floats) -> Floats:
            other = objective.target.residuals(z, predictions)
            return matvec(jacobian[index], r[index] + finite(other - r[index]))

        gradient, gauss_newton = finite(change / difference), jacobian @ jacobian.mT
        sums = NormalEquations(ahead[:, 0], gradient, gauss_newton, matvec(jacobian, r), *_misfit(r))
        return Linearisation(predictions[:, 0].copy(), sums, ~np.isfinite(ahead[:, 1:]), pull)


@dataclass(frozen=True)
class ByColours(ByDifferences):
    """With as many runs for a hundred groups as for one. At a wall, or if groups interact, each axis gets its own."""

    colouring: Colouring

    def batch_size(self, points_each: int) -> int:
        return self.objective.batch_size(max(points_each, len(self.colouring.moves()) * self.colouring.blocks.shape[1]))

    def linearise(self, z: Floats, difference: Floats) -> Linearisation:
        if here := self._by_colours(z, difference):
            return here
        size = self.objective.batch_size(difference.shape[1] + 1)
        parts = [
            ByDifferences.linearise(self, z[i : i + size], difference[i : i + size]) for i in range(0, len(z), size)
        ]

        def pull(index: np.ndarray, z: Floats, predictions: Floats) -> Floats:
            own = [parts[i // size].pull(np.array([i % size]), z[[k]], predictions[[k]]) for k, i in enumerate(index)]
            return np.concatenate(own)

        predictions, blocked = joined([part.predictions, part.blocked] for part in parts)
        return Linearisation(predictions, joined(part.sums for part in parts), blocked, pull)

    def _by_colours(self, z: Floats, difference: Floats) -> Linearisation | None:
        objective, colouring, target = self.objective, self.colouring, self.objective.target
        points = np.repeat(z[:, None], len(moves := colouring.moves()), 1)
        points[..., objective.signal] += moves * difference[:, None]
        difference = (points[:, 1:-2] - z[:, None]).sum(1)[:, objective.signal]  # As rounding left it.
        predictions = objective.predict_around(points)
        residuals = target.residuals(points, predictions)
        ahead, behind = (
            target.likelihood.each("log_density", target.prior.values(at[:, 1:-2]), predicted[:, 1:-2])
            for at, predicted in [(points, predictions), (_mirrored(points), _mirrored(predictions))]
        )
        r, changes = residuals[:, 0], residuals[:, 1:] - residuals[:, :1]
        is_bounded = (np.abs(residuals) < LARGEST_FACTOR * np.abs(difference).min()).all()
        if not (is_bounded and np.isfinite(ahead - behind).all()) or not colouring.keeps_groups_apart(changes[:, -2:]):
            return None

        def times(other: Floats, index: np.ndarray | slice = slice(None)) -> Floats:
            return finite(colouring.sums(changes[index, :-2] * other[:, None]) / difference[index])

        def pull(index: np.ndarray, z: Floats, predictions: Floats) -> Floats:
            return times(r[index] + finite(target.residuals(z, predictions) - r[index]), index)

        gradient = finite(colouring.sums(ahead - behind) / 2 / difference) + _prior_gradient(objective, z)
        gauss_newton = colouring.gram(changes[:, :-2])
        gauss_newton /= difference[:, None] * difference[..., None]
        sums = NormalEquations(objective.score(z, predictions[:, 0]), gradient, gauss_newton, times(r), *_misfit(r))
        return Linearisation(predictions[:, 0].copy(), sums, np.zeros(difference.shape, bool), pull, colouring.blocks)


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
        own = self.model.normal_equations(values := prior.values(z))
        target.predictor.count(np.isnan(own.log_density))
        sums = own._replace(
            log_density=self._log_density(z, own.log_density),
            gradient=matvec(chain, finite(own.gradient)) + _prior_gradient(self.objective, z),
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
    if (model := objective.target.predictor.least_squares) and not objective.target.widening:
        return FromSums(objective, model)
    return ByColours(objective, colouring) if (colouring := Colouring.of(objective)) else ByDifferences(objective)


def _mirrored(around: Floats) -> Floats:
    """(search, point, ...), reflected in each search's first point."""
    return 2 * around[:, :1] - around


def _misfit(residuals: Floats) -> tuple[Floats, np.ndarray]:
    return np.vecdot(residuals, residuals), (np.abs(residuals) > FAR_RESIDUAL).sum(1)


def _prior_gradient(objective: Objective, z: Floats) -> Floats:
    if objective.log_prior is log_standard_normal:
        return -z[:, objective.signal]
    steps = _PRIOR_DIFFERENCE * stencil(z.shape[1], False)
    around = np.array([objective.log_prior(point + steps) for point in z])
    return finite(central_jacobian(around[..., None], _PRIOR_DIFFERENCE)[:, objective.signal, 0])
