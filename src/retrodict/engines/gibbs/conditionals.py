"""A normal approximation of each group's posterior given what is shared, which costs no run of the model.

It linearises the model in each group's effects, as first-order conditional estimation does (Lindstrom and Bates 1990).
Here it only chooses coordinates, so its error can slow the sampler but cannot bias it.
"""

from typing import NamedTuple

import numpy as np

from retrodict.engines.gibbs.groups import Groups
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import finite, substitute, times
from retrodict.numerics.rows import in_batches

STEP = 0.02
"""Of a difference, in posterior sds. That is far above a solver's error."""
_TANGENT = 0.01  # The step for the slopes of effects, in prior sds.
_BATCH = 2**20  # Entries of Jacobians at once.


class Normal(NamedTuple):
    """For each group: own = `mean` (..., unknown, group) + `root` (..., unknown, unknown, group) times a deviation."""

    mean: Floats
    root: Floats

    def at(self, deviations: Floats) -> Floats:
        return self.mean + times(self.root, deviations)

    def deviations(self, own: Floats) -> Floats:
        return substitute(self.root.swapaxes(-1, -3), (own - self.mean).mT, transposed=True).mT

    @property
    def log_volumes(self) -> Floats:
        return np.log(np.einsum("...iig->...ig", self.root)).sum(-2)


class Linearisation(NamedTuple):
    """Of each group's log likelihood at some points, along its own axes and then those of `Groups.signal`."""

    gradient: Floats
    gauss_newton: Floats
    weighting: Floats
    """(point, axis, group): how the log of the readings' precision changes along each axis of `Groups.noise`."""
    slopes: Floats
    """(point, unknown, axis, group): how the effects change."""

    @classmethod
    def at(cls, groups: Groups, shared: Floats, own: Floats, steps: Floats, shared_steps: Floats) -> "Linearisation":
        """By forward differences. With no `shared_steps` (point, 0), only along the groups' own axes."""
        size, moved = len(groups.own), np.r_[groups.signal, groups.noise][: shared_steps.shape[1]]
        count = size + len(moved) - np.isin(moved, groups.noise).sum()

        def differences(shared: Floats, own: Floats, steps: Floats, shared_steps: Floats) -> Linearisation:
            shared, own = (np.repeat(x[:, None], 1 + size + len(moved), 1) for x in (shared, own))
            own[:, 1 + np.arange(size), range(size)] += steps
            shared[:, 1 + size + np.arange(len(moved)), moved] += shared_steps[:, moved]
            steps = np.hstack([steps, np.repeat(shared_steps[:, moved, None], len(groups), 2)])
            (each, residuals), effects = groups.run(shared, own, True), groups.effects(shared, own)
            jacobian = finite(np.clip((residuals[:, 1:] - residuals[:, :1]) / steps[..., groups.members], -1e60, 1e60))
            gauss_newton = groups.sums(jacobian[:, :size, None] * jacobian[:, None, :count])
            # Less the bias of a forward difference.
            bias = np.einsum("niig,nig->nig", gauss_newton[:, :, :size], steps[:, :size]) / 2
            gradient = finite((each[:, 1 : size + 1] - each[:, :1]) / steps[:, :size] + bias)
            weights = (jacobian[:, :size] ** 2).sum(1, keepdims=True)
            weighting = groups.sums(weights * finite(2 * jacobian[:, count:] / residuals[:, :1])) / groups.sums(weights)
            slopes = (effects[:, 1 : count + 1] - effects[:, :1]) / steps[:, :count, None]
            return cls(gradient, gauss_newton, finite(weighting), slopes.swapaxes(1, 2))

        batch = _BATCH // (len(groups.members) * size * (1 + size + len(moved)))
        return in_batches(differences, batch, shared, own, steps, shared_steps)

    @property
    def precision(self) -> Floats:
        """Of the groups' own axes, with the prior's."""
        size = self.gradient.shape[1]
        return self.gauss_newton[:, :, :size] + np.eye(size)[..., None]


class Sites(NamedTuple):
    """Each group's log likelihood as w (gradient · x - x · precision x / 2 - x · coupling s), about a point.

    x is the change in its effects, s that in the shared signal, and log w is `weighting` times that in the noise.
    """

    shared: Floats
    own: Floats
    effects: Floats
    gradient: Floats
    precision: Floats
    coupling: Floats
    weighting: Floats

    @classmethod
    def of(cls, groups: Groups, shared: Floats, own: Floats, found: Linearisation) -> "Sites":
        size = len(groups.own)
        # A prior uses only the unknowns before it, so the slopes are lower triangular.
        lower = np.moveaxis(found.slopes[:, :, :size], -1, 1)[:, :, None]
        back = finite(np.moveaxis(substitute(lower, np.eye(size)), 1, -1))  # The inverse, transposed.
        both = product(back, found.gauss_newton)
        precision = product(both[:, :, :size], back.swapaxes(1, 2))
        coupling = both[:, :, size:] - product(precision, found.slopes[:, :, size:])
        parts = groups.effects(shared, own), times(back, found.gradient), precision, coupling, found.weighting
        # With the groups last in memory too, each product of small matrices is several times quicker.
        return cls(shared, own, *(np.ascontiguousarray(finite(part)) for part in parts))

    def conditional(self, groups: Groups, shared: Floats) -> Normal:
        """At `shared` (..., axis), whose leading axes broadcast with those of the sites."""
        unit, change = np.eye(len(groups.own))[..., None], (shared - self.shared)[..., None]
        around = self.own[..., None, :, :] + np.concatenate([0 * unit[:1], _TANGENT * unit])
        effects = groups.effects(shared[..., None, :], around)
        offset = effects[..., 0, :, :] - self.effects
        slopes = (effects[..., 1:, :, :] - effects[..., :1, :, :]) / _TANGENT
        weight = np.exp(np.clip((self.weighting * change[..., groups.noise, :]).sum(-2), -30, 30))
        pull = self.gradient - times(self.precision, offset) - times(self.coupling, change[..., groups.signal, :])
        weighted = weight[..., None, None, :] * slopes
        root = inverse_root(unit + finite(product(product(weighted, self.precision), slopes.swapaxes(-2, -3))))
        return Normal(self.own + finite(newton_step(root, times(weighted, pull) - self.own)), root)


def product(first: Floats, second: Floats) -> Floats:
    return np.einsum("...ijg,...jkg->...ikg", first, second)


def newton_step(root: Floats, gradient: Floats) -> Floats:
    return times(root, times(root.swapaxes(-2, -3), gradient))


def inverse_root(precision: Floats) -> Floats:
    """The upper triangular R with R Rᵀ the inverse of a `precision` that is at least the prior's.

    By elimination in all groups at once, since LAPACK's cost for each small matrix would exceed that of the model.
    """
    size, left = precision.shape[-2], precision.copy()
    root = np.eye(size)[..., None] + np.zeros_like(left)
    for j in range(size):
        pivot = np.sqrt(np.fmax(left[..., j, j, None, :], 1))
        row = (left[..., j, j + 1 :, :] / pivot)[..., None, :, :]
        root[..., j, :] /= pivot
        root[..., j + 1 :, :] -= root[..., j, None, :] * row
        left[..., j + 1 :, j + 1 :, :] -= row.swapaxes(-2, -3) * row
    return root
