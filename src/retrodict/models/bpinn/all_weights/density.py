"""The posterior of the parameters and every weight, in coordinates that a sampler can cross.

With a the output weights, h the hidden ones, r the residuals and y the readings, the penalty form is

    p(parameters) p(h) p(a) N(r) p(y | a, h),

and the conditioned form multiplies it by Z(fitted parameters, h) / Z(parameters, h), where Z is p(a) N(r) integrated
over a.

Given the rest, a is close to normal, and very narrow. Where it is exactly normal it is integrated out. Otherwise the
sampler moves e in a = best + spread @ e, with `best` and `spread` from a fixed number of Gauss-Newton steps. That is a
change of variables, and so approximates nothing.

For nonlinear equations Z is taken with r linearised at the last of those steps. Where that overrates how hard the
equations are, 1 / Z is too large, and chains are drawn to the error. So N(r) is linearised there too, which keeps the
ratio exactly normalised, unless the state is too uncertain for one linearisation to hold across its spread.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.rows import Linear, Raw, Rows
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.priors.prior import Values


@dataclass(frozen=True, eq=False, kw_only=True)
class Density:
    """`z` is (draw, axis): the prior's axes, then e unless the output layer is integrated out, then h."""

    rows: Rows
    likelihood: Likelihood
    conditioned: bool
    fitted_z: Floats
    fitted_raw: Raw
    """The deterministic fit, at which the Gauss-Newton steps begin."""
    linear_physics: bool
    """Whether N(r) is linearised as Z is."""
    num_steps: int = 1

    @cached_property
    def integrated(self) -> bool:
        blocks = self.rows.readings if self.linear_physics else self.rows.blocks
        return all(block.is_affine and block.is_normal for block in blocks)

    @property
    def num_normals(self) -> int:
        return 0 if self.integrated else self.rows.network.num_output_weights

    @cached_property
    def fitted_physics(self) -> list[Linear]:
        linears = self.rows.linearise(self.rows.prior.values(self.fitted_z[None]), self.fitted_raw)
        return linears[: len(self.rows.physics)]

    def in_batches(self, compute: Callable[..., Floats], *arrays: Floats) -> Floats:
        step = self.rows.batch_size
        with np.errstate(all="ignore"):
            return np.concatenate([compute(*(a[i : i + step] for a in arrays)) for i in range(0, len(arrays[0]), step)])

    def split(self, z: Array) -> tuple[Array, Array]:
        """e and h."""
        start = self.rows.prior.dimension
        return z[:, start : start + self.num_normals], z[:, start + self.num_normals :]

    def log_likelihood(self, z: Array, xp: Namespace = np) -> Array:
        """All but the standard normal prior on z. In JAX, for one draw."""
        rows, (normals, hidden) = self.rows, self.split(z)
        values, units = rows.prior.values(z, xp), rows.units(hidden, xp)
        matrices = self.matrices(values, units, xp)
        if self.integrated:
            total = gaussian.log_integral(xp.concatenate(matrices, axis=1), xp)
            total = total - rows.log_noise(values, self.fitted_raw, xp)
        else:
            factor = _factor(matrices, xp)
            weights = gaussian.weights(factor, normals, xp)
            raw = rows.raw(units, weights, xp)
            misses = _linear_residuals(matrices, weights) if self.linear_physics else rows.residuals(values, raw, xp)
            squares = sum((x * x).sum(-1) for x in [weights, *misses[: len(rows.physics)]])
            total = self._log_readings(values, raw, len(z), xp) + gaussian.log_volume(factor, xp)
            total = total + ((normals * normals).sum(-1) - squares) / 2
        if self.conditioned:
            total = total + self.log_conditioning(matrices, units, xp)
        return xp.where((total < np.inf) & rows.prior.allowed(values, xp), total, -np.inf)

    def matrices(self, values: Values, units: Jet, xp: Namespace = np) -> list[Array]:
        """Each block's [A b], linearised where the last Gauss-Newton step begins."""
        rows = self.rows
        matrices = rows.matrices(rows.linearise(values, self.fitted_raw, xp), units, xp)
        for _ in range(self.num_steps - 1):
            raw = rows.raw(units, gaussian.weights(_factor(matrices, xp), 0.0, xp), xp)
            matrices = rows.matrices(rows.linearise(values, raw, xp), units, xp)
        return matrices

    def log_conditioning(self, matrices: list[Array], units: Jet, xp: Namespace = np) -> Array:
        at_fit = self.rows.matrices(self.fitted_physics, units, xp)
        above, below = (xp.concatenate(parts[: len(at_fit)], axis=1) for parts in (at_fit, matrices))
        return gaussian.log_integral(above, xp) - gaussian.log_integral(below, xp)

    def output_weights(self, z: Floats, normals: Floats) -> Floats:
        matrices = self.matrices(self.rows.prior.values(z), self.rows.units(self.split(z)[1]))
        return gaussian.weights(_factor(matrices, np), normals)

    def linearisation_error(self, z: Floats, normals: Floats) -> Floats:
        """For each draw, the root mean square of the physics' residuals less their linearisation."""
        rows = self.rows
        values, units = rows.prior.values(z), rows.units(self.split(z)[1])
        matrices = self.matrices(values, units)
        weights = gaussian.weights(_factor(matrices, np), normals)
        pairs = zip(rows.residuals(values, rows.raw(units, weights)), _linear_residuals(matrices, weights), strict=True)
        errors = np.hstack([exact - linear for exact, linear in pairs])[:, : rows.num_physics_rows]
        return np.nan_to_num(np.sqrt(np.sum(errors**2, axis=1) / max(errors.shape[1], 1)), nan=np.inf)

    def _log_readings(self, values: Values, raw: Raw, count: int, xp: Namespace) -> Array:
        rows, likelihood = self.rows, self.likelihood
        probed = [
            answer
            for index, block in enumerate(rows.readings, len(rows.physics))
            for answer in rows.evaluate(block.probe_program, index, values, raw, xp)
        ]
        for_derived = [np.zeros((1, 1))] * (len(likelihood.probes) - len(probed))
        return likelihood.log_total(values, likelihood.predictions(values, probed + for_derived, count, xp), xp)


def _linear_residuals(matrices: list[Array], weights: Array) -> list[Array]:
    return [(matrix[..., :-1] * weights[:, None]).sum(-1) + matrix[..., -1] for matrix in matrices]


def _factor(matrices: list[Array], xp: Namespace) -> Array:
    return gaussian.factorise(gaussian.gram(xp.concatenate(matrices, axis=1), xp), xp)
