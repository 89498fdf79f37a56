"""Exact posteriors of separable models, y = X(theta) beta + normal noise, with no use of retrodict.

The coefficients beta have normal priors and are integrated in closed form. The few theta, and the noise's sd if it is
unknown, are integrated by the midpoint rule on a product of adaptive axes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp, ndtr

CELL_ERROR, CELL_MASS = 2e-3, 0.025
"""A cell is split while its mass times the change of log density across it, or its mass alone, could exceed these."""
NUM_COMPONENTS = 8000
"""Of the mixture of normals that is a coefficient's marginal."""


@dataclass(frozen=True)
class Axis:
    prior: str
    distribution: stats.rv_continuous
    edges: np.ndarray
    """Of the first cells, as the prior's probabilities. Every mode must show at their middles."""

    @classmethod
    def of(cls, prior, distribution, cells):
        """`cells` is a count, or values at which to cut."""
        inner = np.linspace(0, 1, cells + 1) if np.isscalar(cells) else distribution.cdf(cells)
        return cls(prior, distribution, np.unique(np.r_[0, inner.round(12), 1]))


def uniform(low, high, cells=48):
    return Axis.of(f"uniform({low}, {high})", stats.uniform(low, high - low), cells)


def loguniform(low, high, cells=32):
    return Axis.of(f"loguniform({low}, {high})", stats.loguniform(low, high), cells)


def halfcauchy(scale, cells=64):
    return Axis.of(f"halfcauchy({scale})", stats.halfcauchy(scale=scale), cells)


@dataclass(frozen=True)
class Exact:
    cdfs: dict[str, Callable[[np.ndarray], np.ndarray]]
    log_evidence: float
    draws: dict[str, np.ndarray]
    """A stratified sample, for display and for wrong twins."""


@dataclass(frozen=True)
class Separable:
    axes: dict[str, Axis]
    coefficients: dict[str, tuple[float, float]]
    """The mean and sd of each one's prior. A name that starts with `_` is no parameter of the problem."""
    columns: Callable[..., list]
    """From each theta (point, 1), by name, to a column of X for each coefficient."""
    observed: np.ndarray
    noise: float | Axis
    """A known sd, or the prior of `sigma`."""

    @property
    def integrated(self):
        return self.axes | ({"sigma": self.noise} if isinstance(self.noise, Axis) else {})

    @property
    def priors(self):
        normals = {name: f"normal({mean}, {sd})" for name, (mean, sd) in self.coefficients.items() if name[0] != "_"}
        return normals | {name: axis.prior for name, axis in self.integrated.items()}

    def exact(self, fineness=1):
        """A `fineness` of 2 halves every cell, from the first on."""
        axes = self.integrated
        edges = [_split(axis.edges, np.full(len(axis.edges) - 1, fineness)) for axis in axes.values()]
        while True:
            nodes = [axis.distribution.ppf((e[1:] + e[:-1]) / 2) for axis, e in zip(axes.values(), edges, strict=True)]
            conditional = _Conditional(self, nodes)
            log_mass = conditional.log_likelihood.reshape([len(each) for each in nodes])
            log_mass = log_mass + sum(np.ix_(*[np.log(np.diff(e)) for e in edges]))
            others = [tuple(j for j in range(len(edges)) if j != i) for i in range(len(edges))]
            marginals = [logsumexp(log_mass, axis=other) if other else log_mass for other in others]
            log_evidence = logsumexp(marginals[0])
            parts = [_num_parts(e, m - log_evidence, fineness) for e, m in zip(edges, marginals, strict=True)]
            if all((each == 1).all() for each in parts):
                break
            edges = [_split(e, each) for e, each in zip(edges, parts, strict=True)]

        count, rng = NUM_COMPONENTS * fineness, np.random.default_rng(0)
        cells = np.searchsorted(np.cumsum(np.exp(log_mass - log_evidence)), (np.arange(count) + 0.5) / count)
        cdfs, draws = {}, {}
        for (name, axis), e, marginal, at in zip(
            axes.items(), edges, marginals, np.unravel_index(cells, log_mass.shape), strict=True
        ):
            below = np.r_[0, np.cumsum(np.exp(marginal - log_evidence))]
            cdfs[name] = lambda x, axis=axis, e=e, below=below: np.interp(axis.distribution.cdf(x), e, below)
            draws[name] = axis.distribution.ppf(rng.uniform(e[at], e[at + 1]))
        for name, mean, sd in zip(self.coefficients, *conditional.coefficients(cells), strict=True):
            if name[0] != "_":
                cdfs[name] = lambda x, mean=mean, sd=sd: ndtr((x[:, None] - mean) / sd).mean(axis=1)
                draws[name] = rng.normal(mean, sd)
        return Exact(cdfs, float(log_evidence), draws)


class _Conditional:
    """The linear model at every node. In the eigenvectors of X'X each level of noise costs only a sum."""

    def __init__(self, model, nodes):
        theta = [grid.reshape(-1, 1) for grid in np.meshgrid(*nodes[: len(model.axes)], indexing="ij")]
        shape = len(theta[0]), len(model.observed)
        columns = model.columns(**dict(zip(model.axes, theta, strict=True)))
        design = np.stack([np.broadcast_to(column, shape) for column in columns], axis=1)
        self.mean, self.sd = np.array(list(model.coefficients.values()), float).T
        residual = model.observed - self.mean @ design
        design = design * self.sd[:, None]
        eigenvalues, self.vectors = np.linalg.eigh(design @ design.mT)
        self.eigenvalues = np.maximum(eigenvalues, 0)
        self.pull = (self.vectors.mT @ (design @ residual[..., None]))[..., 0]
        self.variance = v = (nodes[-1] if isinstance(model.noise, Axis) else np.array([model.noise])) ** 2
        twice = (residual**2).sum(axis=1)[:, None] / v + shape[1] * np.log(2 * np.pi * v)
        for eigenvalue, pull in zip(self.eigenvalues.T[..., None], self.pull.T[..., None], strict=True):
            twice += np.log1p(eigenvalue / v) - pull**2 / (v * (eigenvalue + v))
        self.log_likelihood = -twice / 2

    def coefficients(self, cells):
        """Their means and sds, each (coefficient, cell)."""
        at, level = np.divmod(cells, len(self.variance))
        variance, vectors = self.variance[level, None], self.vectors[at]
        total = self.eigenvalues[at] + variance
        mean = np.einsum("cij,cj->ci", vectors, self.pull[at] / total)
        sd = np.sqrt(np.einsum("cij,cj->ci", vectors**2, variance / total))
        return (self.mean + self.sd * mean).T, (self.sd * sd).T


def _num_parts(edges, log_mass, fineness):
    log_density = log_mass - np.log(np.diff(edges))
    steps = np.abs(np.diff(log_density))
    change = np.maximum(np.r_[0, steps], np.r_[steps, 0])
    # A peak between two middles exceeds them by less than they differ from their neighbours.
    most = np.exp(np.minimum(log_mass + change, 0))
    excess = np.maximum(np.sqrt(most * np.minimum(change, 1) / CELL_ERROR), np.exp(log_mass) / CELL_MASS) * fineness
    return np.where(np.diff(edges) > 1e-10, np.clip(np.ceil(excess), 1, 3), 1).astype(int)


def _split(edges, parts):
    position = np.r_[0, np.cumsum(parts)]
    return np.interp(np.arange(position[-1] + 1), position, edges)
