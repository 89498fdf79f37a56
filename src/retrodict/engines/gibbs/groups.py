"""A likelihood that is a product over groups, so that one run of the model tries a point for every group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import straightened
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in
from retrodict.numerics.rows import in_batches
from retrodict.problem.series import find_labels

_LEAST_GROUPS = 8  # With fewer, a population's spread has tails that are too long for the proposals.
_MOST_IN_GROUP, _MOST_SHARED = 8, 32  # With more, proposals are seldom accepted.
_BATCH = 2**17  # Readings at once. They stay in the cache.


@dataclass(frozen=True, eq=False)
class Groups:
    """A point is `shared` (..., axis) and `own` (..., unknown, group). Groups come last, as the longest axis."""

    target: Target
    own: np.ndarray
    """The axes of `z`, (unknown, group)."""
    shared: np.ndarray
    """The others."""
    members: np.ndarray
    """The group of each reading."""

    @classmethod
    def of(cls, target: Target) -> "Groups | None":
        """For a cheap model with `per` unknowns of one column and independent noise."""
        prior, likelihood, predictor = target.prior, target.likelihood, target.predictor
        if target.latent or target.hidden or target.runs or predictor.is_slow or predictor.has_correction:
            return None
        grouped = [unknown for unknown in prior.unknowns.values() if unknown.groups is not None]
        if len({(unknown.per, len(unknown.labels)) for unknown in grouped}) != 1 or prior.discrete or prior.num_terms:
            return None
        own, labels = np.array([np.r_[unknown.axes] for unknown in grouped]), grouped[0].groups
        shared = np.setdiff1d(np.arange(target.dimension), own)
        if labels is None or len(labels) < _LEAST_GROUPS or len(own) > _MOST_IN_GROUP or len(shared) > _MOST_SHARED:
            return None
        if any(program.calls_declared for program, _ in prior.requirements):  # It may tie groups together.
            return None
        if any(o.correlation or o.covariance for o in likelihood.observations):
            return None
        columns = [o.row_set.columns.get(str(grouped[0].per)) for o in likelihood.observations]
        if not columns or any(column is None or not np.isin(column, labels).all() for column in columns):
            return None
        return cls(target, own, shared, np.concatenate([find_labels(labels, column, "") for column in columns]))

    def __len__(self) -> int:
        return self.own.shape[1]

    @cached_property
    def signal(self) -> np.ndarray:
        """The places in `shared` of the unknowns that the curve uses."""
        likelihood = self.target.likelihood
        used = symbols_in(*(node for o in likelihood.observations for node in o.spec.signal))
        return self._places(used | likelihood.model_parameters)

    @cached_property
    def noise(self) -> np.ndarray:
        """And of those that only the noise uses. The rest describe the population."""
        used = symbols_in(*(node for o in self.target.likelihood.observations for node in o.spec.nodes))
        return np.setdiff1d(self._places(used), self.signal)

    def _places(self, names: set[str] | frozenset[str]) -> np.ndarray:
        direct = [name for name, u in self.target.prior.unknowns.items() if name in names and u.groups is None]
        return np.flatnonzero(np.isin(self.shared, self.target.prior.axes(direct)))

    def z(self, shared: Floats, own: Floats) -> Floats:
        z = np.empty((*np.broadcast_shapes(shared.shape[:-1], own.shape[:-2]), self.target.dimension))
        z[..., self.shared], z[..., self.own] = shared, own
        return z

    def effects(self, shared: Floats, own: Floats) -> Floats:
        """Like `own`, but centred: pooled values on the scale on which their prior is closest to normal."""
        prior, z = self.target.prior, self.z(shared, own)
        effects, values = np.take(z, self.own, -1), prior.values(z) if prior.is_pooled else {}
        for index, unknown in enumerate(u for u in prior.unknowns.values() if u.groups is not None):
            if unknown.spec and (unknown.needs or unknown.copula):
                effects[..., index, :] = straightened(unknown.spec.name, values[unknown.name], np)
        return effects

    @cached_property
    def _sorted_members(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        order = np.argsort(self.members, kind="stable")
        return order, *np.unique(self.members[order], return_index=True)

    def sums(self, x: Floats) -> Floats:
        """From (..., reading) to (..., group)."""
        (order, present, starts), total = self._sorted_members, np.zeros((*x.shape[:-1], len(self)))
        total[..., present] = np.add.reduceat(np.take(x, order, -1), starts, axis=-1)
        return total

    def run(self, shared: Floats, own: Floats, with_residuals: bool = False) -> list[Floats]:
        """The log likelihoods (..., group), and perhaps the residuals (..., reading). A failed run fails each group."""
        target, likelihood, z = self.target, self.target.likelihood, self.z(shared, own)

        def scored(z: Floats) -> list[Floats]:
            values, allowed = target.prior.values(z), target.allowed(z)
            predictions = np.full((len(z), likelihood.num_terms), np.nan)
            if allowed.any():
                predictions[allowed] = target.predict(z[allowed], values if allowed.all() else None)
            each = self.sums(likelihood.each("log_density", values, predictions))
            found = [np.where((each < np.inf) & allowed[:, None], each, -np.inf)]
            return [*found, likelihood.each("residual", values, predictions)] if with_residuals else found

        size = min(target.predictor.batch_size, _BATCH) // likelihood.size
        return [x.reshape(*z.shape[:-1], -1) for x in in_batches(scored, size, z.reshape(-1, z.shape[-1]))]

    def log_densities(self, shared: Floats, own: Floats) -> Floats:
        """(..., group), each given what is shared."""
        return self.run(shared, own)[0] - (own**2).sum(-2) / 2

    def are_independent(self, shared: Floats, own: Floats, rng: Generator) -> bool:
        """Whether no group's readings use another's unknowns. Each pair of groups is split both ways by some bit."""
        bits = np.arange(len(self)) >> np.arange(len(self).bit_length())[:, None] & 1
        is_moved = np.concatenate([bits, 1 - bits]).astype(bool)
        moved = own + is_moved[:, None] * 0.1 * rng.standard_normal((len(is_moved), *own.shape))
        return bool(np.isclose(self.run(shared, moved)[0], self.run(shared, own)[0], rtol=1e-11)[~is_moved].all())
