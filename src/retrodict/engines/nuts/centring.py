"""Partial non-centring (Papaspiliopoulos, Roberts and Sköld 2007) of hierarchical priors, adapted to each draw.

`z` is non-centred: a group's value is centre + spread * z. Strong data pin the value, and z then bends as the centre
and spread move. So the sampler moves y instead, which is z standardised by what it would be, given the centre and
spread, if the group's likelihood were normal with a learnt precision. With precision zero y is z; with a large one y
is the centred value.
"""

from typing import NamedTuple

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.priors.earlier import EarlierCopula
from retrodict.priors.prior import Prior, Unknown

LEAST_INFORMATION = 0.05
"""Of the data, relative to the prior. With less, the estimates are mostly noise, and z is the right coordinate."""
_ON_LOGS = ("lognormal", "loguniform", "halfnormal", "halfcauchy", "exponential", "gamma")


class GaussianFactor(NamedTuple):
    """For each axis, the log likelihood taken as `linear * value - precision * value^2 / 2`."""

    precision: Floats
    linear: Floats


class Centring:
    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.members = [u for u in prior.unknowns.values() if u.needs and not isinstance(u.copula, EarlierCopula)]

    def blank(self) -> GaussianFactor:
        return GaussianFactor(np.zeros(self.prior.dimension), np.zeros(self.prior.dimension))

    def to_z(self, y: Array, factor: GaussianFactor, xp: Namespace = np) -> tuple[Array, Array]:
        """z, and the log Jacobian of the map."""
        z, log_jacobian = y, 0.0
        for member in self.members:
            mean, sd = self._conditional(member, z, factor, xp)
            start, stop = member.axes.start, member.axes.stop
            z = xp.concatenate([z[..., :start], mean + sd * y[..., start:stop], z[..., stop:]], axis=-1)
            log_jacobian = log_jacobian + xp.log(sd).sum(-1)
        return z, log_jacobian

    def from_z(self, z: Floats, factor: GaussianFactor) -> Floats:
        y = z.copy()
        for member in self.members:
            mean, sd = self._conditional(member, z, factor, np)
            y[..., member.axes] = (z[..., member.axes] - mean) / sd
        return y

    def at_mode(self, z: Floats, hessian_diagonal: Floats) -> GaussianFactor:
        """From the Laplace approximation. At a mode the data's gradient balances the prior's, which is -z."""
        factor = self.blank()
        for member in self.members:
            centre, spread = self._location_and_scale(member, z, np)
            own, information = z[member.axes], hessian_diagonal[member.axes] - 1
            precision = information / (spread**2 + 1e-200)
            found = precision, precision * (centre + spread * own) + own / (spread + 1e-200)
            is_informed = (information > LEAST_INFORMATION) & np.isfinite(found).all(0)
            factor.precision[member.axes], factor.linear[member.axes] = np.where(is_informed, found, 0)
        return factor

    def updated(self, y: Floats, gradients: Floats, factor: GaussianFactor) -> GaussianFactor:
        """A better factor, from draws (draw, axis) and the log density's gradients at them, by Stein's identity."""
        z, better = self.to_z(y, factor)[0], self.blank()
        for member in self.members:
            centre, spread = (x + np.zeros_like(z[:, member.axes]) for x in self._location_and_scale(member, z, np))
            whole = gradients[:, member.axes] / self._conditional(member, z, factor, np)[1]
            of_data = whole + z[:, member.axes]
            weight = np.mean(spread**2, axis=0) + 1e-200
            precision = np.maximum(np.mean(of_data * whole, axis=0), 0) / weight
            value = centre + spread * z[:, member.axes]
            linear = np.mean(spread * of_data + precision * spread**2 * value, axis=0) / weight
            is_informed = precision * weight > LEAST_INFORMATION
            better.precision[member.axes], better.linear[member.axes] = np.where(is_informed, [precision, linear], 0)
        return better

    def _conditional(self, member: Unknown, z: Array, factor: GaussianFactor, xp: Namespace) -> tuple[Array, Array]:
        centre, spread = self._location_and_scale(member, z, xp)
        precision, linear = factor.precision[member.axes], factor.linear[member.axes]
        variance = 1 / (1 + precision * spread**2)
        return variance * spread * (linear - precision * centre), xp.sqrt(variance)

    def _location_and_scale(self, member: Unknown, z: Array, xp: Namespace) -> tuple[Array, Array]:
        """The centre and spread of the member's prior, on the scale on which that prior is closest to normal."""
        values = self.prior.values(z, xp)
        if member.basis:
            _, sd, length = self.prior.evaluate(member.program, values, {}, xp=xp)
            return 0.0, member.basis.amplitudes(sd, length, xp)
        assert member.spec
        distribution = self.prior.distribution(member.name, values, xp)
        with np.errstate(all="ignore"):
            quantiles = [distribution.from_normal(np.array([sds])) for sds in (-1.0, 1.0)]
            low, high = (straightened(member.spec.name, quantile, xp) for quantile in quantiles)
            return (high + low) / 2, (high - low) / 2


def straightened(family: str, value: Array, xp: Namespace) -> Array:
    if family == "beta":
        value = xp.clip(value, 1e-300, 1 - 1e-16)
        return xp.log(value) - xp.log1p(-value)
    return xp.log(xp.maximum(value, 1e-300)) if family in _ON_LOGS else value
