"""The posterior of the parameters and every weight, in coordinates that a sampler can cross.

With a the output weights, h the hidden ones, r the residuals and y the readings, the penalty form is

    p(parameters) p(h) p(a) N(r) p(y | a, h),

and the conditioned form multiplies it by Z(fitted parameters, h) / Z(parameters, h), where Z is p(a) N(r) integrated
over a.

Given the rest, a is close to normal, and very narrow. Where it is exactly normal it is integrated out. Otherwise the
sampler moves e in a = best + spread @ e, with `best` and `spread` from a fixed number of Gauss-Newton steps. That is a
change of variables, and so approximates nothing; only Z, for nonlinear equations, is taken at the last of those steps.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.core.likelihood import Likelihood
from retrodict.core.prior import Values
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.models.equations.all_weights import gaussian
from retrodict.models.equations.all_weights.rows import Linear, Raw, Rows
from retrodict.models.equations.jets import Jet


@dataclass(frozen=True, eq=False, kw_only=True)
class Density:
    """`z` is (draw, axis): the prior's axes, then e unless the output layer is integrated out, then h."""

    rows: Rows
    likelihood: Likelihood
    conditioned: bool
    fitted_z: Floats
    fitted_raw: Raw
    """The deterministic fit, at which the Gauss-Newton steps begin."""
    num_steps: int = 1

    @cached_property
    def integrated(self) -> bool:
        return all(block.is_affine and block.is_normal for block in self.rows.blocks)

    @property
    def num_normals(self) -> int:
        return 0 if self.integrated else self.rows.network.num_output_weights

    @cached_property
    def fitted_physics(self) -> list[Linear]:
        linears = self.rows.linearise(self.rows.prior.values(self.fitted_z[None]), self.fitted_raw)
        return linears[: len(self.rows.physics)]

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
            total = self._log_joint(values, rows.raw(units, weights, xp), len(z), xp) + gaussian.log_volume(factor, xp)
            total = total + ((normals * normals).sum(-1) - (weights * weights).sum(-1)) / 2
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

    def _log_joint(self, values: Values, raw: Raw, count: int, xp: Namespace) -> Array:
        """log N(r) p(y | a, h)."""
        rows, likelihood = self.rows, self.likelihood
        probed = [
            answer
            for index, block in enumerate(rows.readings, len(rows.physics))
            for answer in rows.evaluate(block.probe_program, index, values, raw, xp)
        ]
        for_derived = [np.zeros((1, 1))] * (len(likelihood.probes) - len(probed))
        total = likelihood.log_total(values, likelihood.predictions(values, probed + for_derived, count, xp), xp)
        return total - sum((r * r).sum(-1) for r in rows.residuals(values, raw, xp)[: len(rows.physics)]) / 2


def _factor(matrices: list[Array], xp: Namespace) -> Array:
    return gaussian.factorise(gaussian.gram(xp.concatenate(matrices, axis=1), xp), xp)
