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
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.assembly import Assembly, Linear, Raw
from retrodict.models.bpinn.all_weights.rotation import Rotation
from retrodict.models.bpinn.all_weights.training import Estimate
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.rows import Rows, in_batches
from retrodict.priors.prior import Values

MAX_STEPS = 6  # Of Gauss-Newton, each of which adds to the cost of every gradient.
NUM_TRIED = 40  # Draws at which the linearisation is judged.
SMALL_ERROR = 0.5  # Of the linearisation, in residual sds.
SMALL_CHANGE, SMALL_CHANGE_IN_PENALTY = 0.15, 0.5
"""In the log density, from one more step. The conditioned form's answer depends on it; only the other's speed does."""
SETTLED_SHARE = 0.85  # Of the draws tried, which reach beyond the posterior.
MAX_SHIFT = 0.1  # The sd of that change over posterior draws, which bounds the shift of any mean in sds.


@dataclass(frozen=True, eq=False)
class JointDensity:
    """`z` is (draw, axis): the prior's axes, then e unless the output layer is integrated out, then h's `rotation`."""

    assembly: Assembly
    rotation: Rotation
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
        blocks = self.assembly.readings if self.linear_physics else self.assembly.blocks
        return all(block.residual.is_affine and block.is_normal for block in blocks)

    @property
    def num_normals(self) -> int:
        return 0 if self.integrated else self.assembly.network.num_output_weights

    @cached_property
    def fitted_physics(self) -> list[Linear]:
        linears = self.assembly.linearise(self.assembly.prior.values(self.fitted_z[None]), self.fitted_raw)
        return linears[: len(self.assembly.physics)]

    @np.errstate(all="ignore")
    def in_batches(self, compute: Callable[..., Rows], *arrays: Floats) -> Rows:
        return in_batches(compute, self.assembly.batch_size, *arrays)

    def split(self, z: Array, xp: Namespace = np) -> tuple[Array, Array]:
        """e and h."""
        start = self.assembly.prior.dimension
        return z[:, start : start + self.num_normals], self.rotation.weights(z[:, start + self.num_normals :], xp)

    def with_hidden(self, z: Floats, hidden: Floats) -> Floats:
        """The leading axes of `z`, before these hidden weights."""
        return np.hstack([z[:, : self.assembly.prior.dimension + self.num_normals], self.rotation.coordinates(hidden)])

    def log_likelihood(self, z: Array, xp: Namespace = np) -> Array:
        """All but the standard normal prior on z. In JAX, for one draw."""
        assembly, (normals, hidden) = self.assembly, self.split(z, xp)
        values, units = assembly.prior.values(z, xp), assembly.units(hidden, xp)
        matrices = self.matrices(values, units, xp)
        if self.integrated:
            total = gaussian.log_integral(xp.concatenate(matrices, axis=1), xp)
            total = total - assembly.log_noise(values, self.fitted_raw, xp)
        else:
            factor = gaussian.joint_factor(matrices, xp)
            weights = gaussian.weights(factor, normals, xp)
            raw = assembly.raw(units, weights, xp)
            residuals = (
                _linear_residuals(matrices, weights) if self.linear_physics else assembly.residuals(values, raw, xp)
            )
            squares = sum((x * x).sum(-1) for x in [weights, *residuals[: len(assembly.physics)]])
            total = self._log_readings(values, raw, len(z), xp) + gaussian.log_volume(factor, xp)
            total = total + ((normals * normals).sum(-1) - squares) / 2
        if self.conditioned:
            total = total + self.log_conditioning(matrices, units, xp)
        return xp.where((total < np.inf) & assembly.prior.allowed(values, xp), total, -np.inf)

    def matrices(self, values: Values, units: Jet, xp: Namespace = np) -> list[Array]:
        """Each block's [A b], linearised where the last Gauss-Newton step begins."""
        assembly = self.assembly
        matrices = assembly.matrices(assembly.linearise(values, self.fitted_raw, xp), units, xp)
        for _ in range(self.num_steps - 1):
            raw = assembly.raw(units, gaussian.weights(gaussian.joint_factor(matrices, xp), 0.0, xp), xp)
            matrices = assembly.matrices(assembly.linearise(values, raw, xp), units, xp)
        return matrices

    def log_conditioning(self, matrices: list[Array], units: Jet, xp: Namespace = np) -> Array:
        at_fit = self.assembly.matrices(self.fitted_physics, units, xp)
        above, below = (xp.concatenate(parts[: len(at_fit)], axis=1) for parts in (at_fit, matrices))
        return gaussian.log_integral(above, xp) - gaussian.log_integral(below, xp)

    def output_weights(self, z: Floats, normals: Floats) -> Floats:
        matrices = self.matrices(self.assembly.prior.values(z), self.assembly.units(self.split(z)[1]))
        return gaussian.weights(gaussian.joint_factor(matrices), normals)

    def linearisation_error(self, z: Floats, normals: Floats) -> Floats:
        """For each draw, the root mean square of the physics' residuals less their linearisation."""
        assembly = self.assembly
        values, units = assembly.prior.values(z), assembly.units(self.split(z)[1])
        matrices = self.matrices(values, units)
        weights = gaussian.weights(gaussian.joint_factor(matrices), normals)
        residuals = assembly.residuals(values, assembly.raw(units, weights))
        pairs = zip(residuals, _linear_residuals(matrices, weights), strict=True)
        errors = np.hstack([exact - linear for exact, linear in pairs])[:, : assembly.num_physics_rows]
        return np.nan_to_num(np.sqrt(np.sum(errors**2, axis=1) / max(errors.shape[1], 1)), nan=np.inf)

    def _log_readings(self, values: Values, raw: Raw, count: int, xp: Namespace) -> Array:
        assembly, likelihood = self.assembly, self.likelihood
        probed = [
            answer
            for index, block in enumerate(assembly.readings, len(assembly.physics))
            for answer in assembly.evaluate(block.formulas.program, index, values, raw, xp)[2:]
        ]
        for_derived = [np.zeros((1, 1))] * (len(likelihood.probes) - len(probed))
        return likelihood.log_total(values, likelihood.predictions(values, probed + for_derived, count, xp), xp)


def density_of(task: Task, estimate: Estimate, covariance: Floats) -> JointDensity:
    """With the fewest steps that suit the fitted network and parameters spread half as wide again as `covariance`."""
    assembly, rng = estimate.assembly, np.random.default_rng(0)
    conditioned = task.formulation.settings.physics == "conditioned" and bool(assembly.physics)
    rotation = Rotation(assembly.network, task.formulation.geometry)
    density = JointDensity(assembly, rotation, task.likelihood, conditioned, estimate.z, estimate.raw, conditioned)
    if all(block.residual.is_affine for block in assembly.blocks):
        return density
    spread = 1.5 * rng.standard_normal((NUM_TRIED, len(estimate.z))) @ np.linalg.cholesky(covariance).T
    normals = rng.standard_normal((NUM_TRIED, estimate.output.size))
    z = density.with_hidden(np.hstack([estimate.z + spread, normals]), np.tile(estimate.hidden, (NUM_TRIED, 1)))
    while density.num_steps < MAX_STEPS:
        settled = np.abs(_change(density, z, 1)) < (SMALL_CHANGE if conditioned else SMALL_CHANGE_IN_PENALTY)
        settled &= density.in_batches(density.linearisation_error, z, 0 * normals) < SMALL_ERROR
        if settled.mean() > SETTLED_SHARE:
            break
        density = replace(density, num_steps=density.num_steps + 1)
    holds = np.median(density.in_batches(density.linearisation_error, z, normals)) < SMALL_ERROR
    return replace(density, linear_physics=conditioned and bool(holds))


def is_rough(density: JointDensity, z: Floats, rng: Generator) -> bool:
    """Whether, at draws from the posterior, the conditioning depends on where the equations were linearised."""
    assembly = density.assembly
    if not density.conditioned or all(block.residual.is_affine for block in assembly.physics):
        return False
    if not density.linear_physics:
        values, units = assembly.prior.values(z), assembly.units(density.split(z)[1])
        now, later = (replace(density, num_steps=density.num_steps + more).matrices(values, units) for more in (0, 2))
        return not np.std(density.log_conditioning(later, units) - density.log_conditioning(now, units)) < MAX_SHIFT
    normals = rng.standard_normal((len(z), assembly.network.num_output_weights))
    errors = density.in_batches(density.linearisation_error, z, normals)
    return not (np.std(_change(density, z, 2)) < MAX_SHIFT and np.median(errors) < 2 * SMALL_ERROR)


def _change(density: JointDensity, z: Floats, more_steps: int) -> Floats:
    """In the log density, less what the draws share."""
    longer = replace(density, num_steps=density.num_steps + more_steps)
    change = density.in_batches(longer.log_likelihood, z) - density.in_batches(density.log_likelihood, z)
    return change - np.median(np.nan_to_num(change))


def _linear_residuals(matrices: list[Array], weights: Array) -> list[Array]:
    return [(matrix[..., :-1] * weights[:, None]).sum(-1) + matrix[..., -1] for matrix in matrices]
