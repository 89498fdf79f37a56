"""The log likelihood's gradient and Gauss-Newton Hessian in `z`, for a number of solves that no mesh changes."""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.compiled.kernel import Threads
from retrodict.engines.optimise.objective import Objective
from retrodict.inference.differentiation import Differentiable
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import in_batches
from retrodict.priors.prior import Prior, Values

MAX_RANK = 500
_STEP, _CURVATURE_STEP = 1e-6, 1e-3  # Of differences in `z`.
_BATCH = 4_000_000  # Numbers in the points or the derivatives of one call.


def has_gradient(target: Target) -> bool:
    """Whether its cost is within a few runs, or the solver's own sensitivities give it."""
    likelihood, predictor = target.likelihood, target.predictor
    if target.hidden and target.gradient and not (target.latent or predictor.has_correction):
        return True  # A network that the equations pin down, which brings its own.
    is_plain = not (target.prior.discrete or target.hidden or predictor.has_correction or likelihood.has_dense_noise)
    return is_plain and bool(predictor.linearised or not likelihood.probes)


class Derivatives:
    def __init__(self, target: Target) -> None:
        self.target, self._objective, predictor = target, Objective(target), target.predictor
        self._function = Differentiable(target.likelihood, lambda values, xp: [], predictor.linearised, Threads())
        self._has_adjoint = has_gradient(target) and (predictor.has_adjoint or not target.likelihood.probes)
        self.noise_axes = self._objective.noise

    @cached_property
    def _chain(self) -> "_PriorChain":
        return _PriorChain(self.target.prior)

    def gradient(self, z: Floats) -> tuple[Floats, Floats]:
        """The log likelihood (draw,) and its gradient (draw, axis). Where either fails, minus infinity and zero."""
        prior = self.target.prior
        if self.target.hidden and self.target.gradient:
            totals, gradients = map(np.array, zip(*map(self.target.gradient.function, z), strict=True))
            self.target.predictor.count(~np.isfinite(totals) & self.target.allowed(z))
            return totals, gradients
        values = prior.values(z)
        totals, in_values = self._function.gradient(values)
        gradients = self._chain.pull_back(z, values, in_values)
        is_solved = np.isfinite(totals + gradients.sum(1))
        self.target.predictor.count(~is_solved)
        is_possible = is_solved & prior.allowed(values)
        gradients[~is_solved] = 0.0
        return np.where(is_possible, totals - prior.log_allowed_mass, -np.inf), gradients

    def log_posterior(self, z: Floats) -> Floats:
        """(draw,), up to a constant."""
        return self.target.log_likelihood(z) - np.einsum("ij,ij->i", z, z) / 2

    def residuals(self, z: Floats) -> Floats:
        """(draw, reading). NaN where the model fails, or `require` forbids it."""
        return self.target.residuals(z, self._objective.predict(z))

    def linearised(self, z: Floats, rng: Generator) -> tuple[Floats, Floats]:
        """At one point, the log likelihood's gradient, and a root R (row, axis) of its Gauss-Newton Hessian RᵀR.

        R is the residuals' Jacobian, by an adjoint solve for each reading, or a run for each axis if that is fewer.
        Where both are many, it is their Jacobian within the span of `MAX_RANK` random adjoints (Halko et al. 2011).
        """
        target, signal, count = self.target, self._objective.signal, self.target.likelihood.num_readings
        if self._has_adjoint and count <= min(len(signal), MAX_RANK):
            gradient, root, predictions = self._adjoints(z, np.eye(count))
        elif self._has_adjoint and len(signal) > MAX_RANK:
            gradient, sketch, predictions = self._adjoints(z, rng.standard_normal((MAX_RANK, count)))
            sketch[:, self.noise_axes] = 0.0
            directions = np.linalg.qr(sketch.T)[0].T
            root = np.linalg.qr(self.differences(z, directions)[1].T, "r") @ directions
        else:
            directions = np.zeros((len(signal), len(z)))
            directions[np.arange(len(signal)), signal] = 1.0
            slopes, jacobian, predictions = self.differences(z, directions)
            gradient, root = slopes @ directions, np.linalg.qr(jacobian.T, "r") @ directions
        # Residuals miss the part of the noise's own curvature that comes from its normalising constant.
        root[:, self.noise_axes] = 0.0
        steps = np.zeros((len(self.noise_axes), len(z)))
        steps[np.arange(len(steps)), self.noise_axes] = _CURVATURE_STEP
        if len(steps):
            middle, ahead, behind = (target.score(x, predictions) for x in (z[None], z + steps, z - steps))
            gradient[self.noise_axes] = (ahead - behind) / (2 * _CURVATURE_STEP)
            root = np.vstack([root, steps * np.abs(2 * middle - ahead - behind)[:, None] ** 0.5 / _CURVATURE_STEP**2])
        return np.nan_to_num(gradient, posinf=0, neginf=0), np.nan_to_num(root, copy=False, posinf=0, neginf=0)

    def _adjoints(self, z: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """The gradient, the derivatives of weighted sums of the residuals, and the predictions."""
        target, function, values = self.target, self._function, self.target.prior.values(z[None])
        model = function.model_at(values)

        def rows(some: Floats) -> Floats:
            return self._chain.pull_back(z[None], values, function.residual_gradients(values, model, some))

        gradient = self._chain.pull_back(z[None], values, function.gradient(values, model)[1])[0]
        target.predictor.count(np.zeros(1, bool))
        predictions = target.likelihood.predictions(values, model.answers if model else [], 1)
        return gradient, in_batches(rows, 8 * max(1, _BATCH // (8 * len(z))), weights), predictions

    def differences(self, z: Floats, directions: Floats) -> tuple[Floats, Floats, Floats]:
        """Along each direction, the slopes of the log likelihood and of the residuals; and the predictions."""
        target, centre = self.target, self._objective.predict(z[None])

        def slopes(some: Floats) -> Floats:
            points = z + _STEP * np.vstack([0 * z, some])
            predictions = self._objective.predict_around(points[None])[0]
            table = np.column_stack([target.score(points, predictions), target.residuals(points, predictions)])
            return (table[1:] - table[0]) / _STEP

        with np.errstate(all="ignore"):
            table = np.nan_to_num(in_batches(slopes, _BATCH // len(z), directions), posinf=0, neginf=0)
        return table[:, 0], table[:, 1:], centre


class _PriorChain:
    """The chain rule through `Prior.values`, by differences. A field's terms are their own `z`.

    Most axes move one value each, so one difference serves them all. Each of the rest takes its own.
    """

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._axes = prior.axes_without_fields
        z = np.random.default_rng(0).normal(0, 0.5, prior.dimension)
        middle = self._table(z[None])

        def is_shared(places: np.ndarray) -> np.ndarray:
            points = np.tile(z, (len(places), 1))
            points[np.arange(len(places)), self._axes[places]] += 0.1
            moved = np.abs(self._table(points) - middle) > 1e-12 * np.abs(middle)
            moved[np.arange(len(places)), places] = False
            return np.asarray(moved.any(1))

        every = np.arange(len(self._axes))
        self._shared = every[in_batches(is_shared, _BATCH // prior.dimension, every)] if len(every) else every
        self._steps = np.zeros((1 + len(self._shared), prior.dimension))
        self._steps[0, np.delete(self._axes, self._shared)] = _STEP
        self._steps[1 + np.arange(len(self._shared)), self._axes[self._shared]] = _STEP

    def pull_back(self, z: Floats, values: Values, in_values: Values) -> Floats:
        """(draw, axis). One point may serve many rows of derivatives."""
        gradients = self._prior.as_table(in_values)
        if len(self._axes):
            moved = self._table((z + self._steps[:, None]).reshape(-1, z.shape[1])).reshape(-1, len(z), len(self._axes))
            with np.errstate(all="ignore"):
                terms = (moved - self._prior.as_table(values)[:, self._axes]) * gradients[:, self._axes] / _STEP
            terms[0][:, self._shared] = terms[1:].sum(2).T
            gradients[:, self._axes] = terms[0]
        return gradients

    def _table(self, z: Floats) -> Floats:
        return self._prior.as_table(self._prior.values(z))[:, self._axes]
