"""The root of the inverse mass matrix, which whitens the posterior, learnt from draws and their gradients.

The estimate is that of Seyboldt, Carlson and Carpenter (nutpie): the geometric mean of the draws' covariance and the
inverse of the gradients'. It is exact for a normal posterior as soon as the draws span it.
"""

from typing import NamedTuple

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace

MAX_DENSE = 300  # A dense metric costs the square of its axes in every leapfrog step.
_RIDGE = 1e-4


class Metric(NamedTuple):
    """A step in z is `factor @ x` along the leading axes and `scales * x` along the rest, for a whitened step x."""

    factor: Floats
    scales: Floats

    @classmethod
    def of(cls, covariance: Floats, num_dense: int) -> "Metric":
        sds = np.sqrt(np.diag(covariance))
        correlation = (covariance / np.outer(sds, sds))[:num_dense, :num_dense]
        return cls(sds[:num_dense, None] * _power(correlation, 0.5), sds[num_dense:])

    @classmethod
    def diagonal(cls, sds: Floats, num_dense: int) -> "Metric":
        return cls(np.diag(sds[:num_dense]), sds[num_dense:])

    def unwhiten(self, x: Array, xp: Namespace = np) -> Array:
        num_dense = len(self.factor)
        return xp.concatenate([x[..., :num_dense] @ self.factor.T, x[..., num_dense:] * self.scales], axis=-1)

    def unwhiten_gradients(self, gradients: Floats) -> Floats:
        """From gradients in x to gradients in z."""
        num_dense = len(self.factor)
        leading = gradients[..., :num_dense] @ np.linalg.inv(self.factor)
        return np.concatenate([leading, gradients[..., num_dense:] / self.scales], axis=-1)

    def updated(self, draws: Floats, gradients: Floats) -> "Metric":
        """From (chain, draw, axis) arrays in z."""
        num_dense = len(self.factor)
        # Chains that have not met yet must not make the posterior look wide.
        draws, gradients = (_centred(array) for array in (draws, gradients))
        if not np.isfinite(gradients).all() or not draws.any():
            return self
        whitened = np.linalg.solve(self.factor, draws[:, :num_dense].T).T
        factor = self.factor @ _dense_factor(whitened, gradients[:, :num_dense] @ self.factor)
        of_draws, of_gradients = (np.sum(a[:, num_dense:] ** 2, axis=0) for a in (draws, gradients))
        return Metric(factor, _balance(of_draws, of_gradients, self.scales))


def _centred(chains: Floats) -> Floats:
    return np.concatenate(chains - chains.mean(axis=1, keepdims=True))


def _balance(of_draws: Floats, of_gradients: Floats, otherwise: Floats | float) -> Floats:
    known = (of_draws > 0) & (of_gradients > 0)
    return np.where(known, (of_draws / np.where(known, of_gradients, 1)) ** 0.25, otherwise)


def _dense_factor(draws: Array, gradients: Floats) -> Array:
    scales = _balance(np.sum(draws**2, axis=0), np.sum(gradients**2, axis=0), 1.0)
    # The same ridge on both leaves alone the directions that the draws do not span, so few draws give a low rank.
    of_draws, of_gradients = (a.T @ a for a in (draws / scales, gradients * scales))
    ridge = _RIDGE * np.diag(np.diag(of_draws) + 1e-12)
    root = _power(of_gradients + ridge, 0.5)
    return scales[:, None] * np.linalg.solve(root, _power(root @ (of_draws + ridge) @ root, 0.25))


def _power(symmetric: Floats, exponent: float) -> Floats:
    values, vectors = np.linalg.eigh(symmetric)
    return (vectors * np.maximum(values, 1e-16 * values.max(initial=0)) ** exponent) @ vectors.T
