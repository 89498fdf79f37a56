"""A likelihood that is a product over groups, so that one run of the model tries a point for every group."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.inference.costs import MANY_GROUPS
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import in_batches
from retrodict.problem.series import find_labels

_MOST_IN_GROUP, _MOST_SHARED = 8, 4  # With more, a fixed proposal is seldom accepted.
_READINGS_EACH = 3  # For each unknown. With fewer, the noise at the mode is too low to weigh rivals by.


@dataclass(frozen=True, eq=False)
class Groups:
    target: Target
    own: np.ndarray
    """The axes (group, unknown)."""
    shared: np.ndarray
    """The others, (1, unknown), which only the noise uses."""
    order: np.ndarray
    """Puts the readings group by group."""
    starts: np.ndarray

    @classmethod
    def of(cls, target: Target) -> "Groups | None":
        """For a formula with many `per` unknowns of one column, no pooling, and independent noise."""
        prior, likelihood = target.prior, target.likelihood
        grouped = [unknown for unknown in prior.unknowns.values() if unknown.groups is not None]
        kinds = {(unknown.per, len(unknown.labels)) for unknown in grouped}
        if len(kinds) != 1 or likelihood.probes or prior.requirements or prior.discrete or prior.is_pooled:
            return None
        own, labels = np.column_stack([np.r_[unknown.axes] for unknown in grouped]), grouped[0].groups
        shared = np.setdiff1d(np.arange(target.dimension), own)
        columns = [o.row_set.columns.get(str(grouped[0].per)) for o in likelihood.observations]
        if own.size <= MANY_GROUPS or own.shape[1] > _MOST_IN_GROUP or len(shared) > _MOST_SHARED or labels is None:
            return None
        if np.isin(shared, target.model_axes).any() or any(
            o.correlation or o.covariance for o in likelihood.observations
        ):
            return None
        if not columns or any(column is None or not np.isin(column, labels).all() for column in columns):
            return None
        if likelihood.num_readings < _READINGS_EACH * own.size:
            return None
        members = np.concatenate([find_labels(labels, column, "") for column in columns])
        order = np.argsort(members, kind="stable")
        present, starts = np.unique(members[order], return_index=True)
        return cls(target, own, shared[None], order, starts) if len(present) == len(own) else None

    def sums(self, x: Floats) -> Floats:
        """From (..., reading) to (..., group)."""
        return np.add.reduceat(np.take(x, self.order, -1), self.starts, axis=-1)

    def residuals(self, z: Floats) -> Floats:
        """(draw, reading)"""
        return self.target.residuals(z, self.target.predict(z))

    def log_likelihoods(self, z: Floats) -> Floats:
        """(..., group), for any leading axes."""
        target, likelihood = self.target, self.target.likelihood

        def scored(z: Floats) -> Floats:
            return self.sums(likelihood.each("log_density", target.prior.values(z), target.predict(z)))

        found = in_batches(scored, max(target.predictor.batch_size // likelihood.size, 1), z.reshape(-1, z.shape[-1]))
        return np.where(found < np.inf, found, -np.inf).reshape(*z.shape[:-1], -1)

    def log_densities(self, z: Floats, axes: np.ndarray, log_likelihoods: Floats | None = None) -> Floats:
        """(..., block): the conditional density of each row of `axes`, which are some of `own` or else `shared`."""
        each = self.log_likelihoods(z) if log_likelihoods is None else log_likelihoods
        return (each.sum(-1, keepdims=True) if axes is self.shared else each) - (z[..., axes] ** 2).sum(-1) / 2

    def are_apart(self, z: Floats, rng: Generator) -> bool:
        """Whether no group's readings use another's unknowns. Each pair of groups is split both ways by some bit."""
        bits = np.arange(len(self.own)) >> np.arange(len(self.own).bit_length())[:, None] & 1
        is_moved = np.concatenate([bits, 1 - bits]).astype(bool)
        moved = np.tile(z, (len(is_moved), 1))
        moved[:, self.own] += is_moved[..., None] * rng.standard_normal((len(moved), *self.own.shape))
        return bool(np.isclose(self.log_likelihoods(moved), self.log_likelihoods(z), rtol=1e-12)[~is_moved].all())
