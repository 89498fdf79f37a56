"""The deterministic PINN fit: Levenberg-Marquardt on the parameters and every weight.

The loss is minus the log density of the penalty form, except that hidden weights are held near a draw from their
prior and not near zero. The most probable weights are far smaller than any that the posterior holds, and chains that
start there look converged long before they are.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.assembly import Assembly, Raw
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.numerics.differences import forward_jacobian
from retrodict.numerics.least_squares import LevenbergMarquardt
from retrodict.priors.prior import Values

OPTIMISER = LevenbergMarquardt(
    max_steps=150, min_gain=0, patience=2, retry_below=1e16, decrease=5, increase=6, increment=1
)
"""The prior adds 1 to the Hessian, so less damping would barely change a step. Past 1e16 it is lost in rounding."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    assembly: Assembly
    z: Floats
    hidden: Floats
    output: Floats
    prior_draw: Floats
    """What the hidden weights are held near, as in randomised maximum a posteriori estimation."""
    free: np.ndarray
    """The axes of z to fit. Least squares cannot fit those that only the noise uses."""
    losses: list[float] = field(default_factory=list)

    @cached_property
    def values(self) -> Values:
        return self.assembly.prior.values(self.z[None])

    @cached_property
    def units(self) -> Jet:
        return self.assembly.units(self.hidden[None])

    @cached_property
    def raw(self) -> Raw:
        return self.assembly.raw(self.units, self.output[None])

    @cached_property
    def residuals(self) -> Floats:
        return self._residuals(self.z[None])[0]

    @property
    def offsets(self) -> Floats:
        """How far each unknown is from where its prior holds it."""
        return np.concatenate([self.z[self.free], self.hidden - self.prior_draw, self.output])

    @cached_property
    def loss(self) -> float:
        loss = (self.residuals @ self.residuals + self.offsets @ self.offsets) / 2
        allowed = np.all(self.assembly.prior.allowed(self.values))
        return float(loss) if allowed and np.isfinite(loss) else np.inf

    @cached_property
    def jacobian(self) -> Floats:
        """(row, unknown), in the order of `offsets`."""
        assembly, network = self.assembly, self.assembly.network
        linears = assembly.linearise(self.values, self.raw)
        of_z = forward_jacobian(self._residuals, self.z, axes=self.free)[1].T
        outputs = (self.output.reshape(-1, len(network.scales)) * network.scales)[:-1].T
        cotangents = {axes: np.zeros_like(self.units[()][0]) for axes in assembly.inputs}
        for linear, pairs in zip(linears, assembly.places, strict=True):
            for partial, (use, place) in zip(linear.partials, pairs, strict=True):
                cotangents[use.axes][place] += partial[0, :, None] * outputs[use.outputs]
        by_point = network.jacobian(assembly.inputs, self.hidden[None], cotangents)
        of_hidden = [np.zeros((block.row_set.size, network.num_hidden)) for block in assembly.blocks]
        for total, pairs in zip(of_hidden, assembly.places, strict=True):
            for place in {place.start: place for _, place in pairs}.values():
                total += by_point[place]
        of_output = np.concatenate(assembly.matrices(linears, self.units), axis=1)[0, :, :-1]
        return np.nan_to_num(np.hstack([of_z, np.vstack(of_hidden), of_output]))

    def _residuals(self, z: Floats) -> Floats:
        parts = self.assembly.residuals(self.assembly.prior.values(z), self.raw)
        return np.hstack([np.broadcast_to(part, (len(z), part.shape[1])) for part in parts])

    def with_best_output(self, raw: Raw) -> "Estimate":
        """The output weights that are best for the blocks linearised at `raw`."""
        matrices = self.assembly.matrices(self.assembly.linearise(self.values, raw), self.units)
        better = replace(self, output=gaussian.weights(gaussian.joint_factor(matrices), 0.0)[0])
        vars(better)["units"] = self.units
        return better

    def with_best_noise(self) -> "Estimate":
        """Each parameter of the noise at its peak with the output layer integrated out, so that it cannot overfit."""
        assembly, z = self.assembly, self.z.copy()
        for axis in np.setdiff1d(np.arange(len(z)), self.free):
            for reach in (5.0, 0.5, 0.05):
                tried = z + np.outer(np.linspace(-reach, reach, 21), np.arange(len(z)) == axis)
                values = assembly.prior.values(tried)
                units = {axes: np.broadcast_to(x, (len(tried), *x.shape[1:])) for axes, x in self.units.items()}
                matrix = np.concatenate(assembly.matrices(assembly.linearise(values, self.raw), units), axis=1)
                score = gaussian.log_integral(matrix) - assembly.log_noise(values, self.raw) - tried[:, axis] ** 2 / 2
                z = tried[np.argmax(np.where(np.isfinite(score) & assembly.prior.allowed(values), score, -np.inf))]
        return replace(self, z=z) if len(self.free) < len(z) else self

    def laplace(self) -> tuple[Floats, Floats, float]:
        """Laplace approximation: the mean and covariance of z, and the degrees of freedom that the readings fix.

        It is of the conditioned form, in which what the physics alone says about z is divided out.
        """
        count, start = len(self.free), self.assembly.num_physics_rows
        precision, information = np.eye(count), np.zeros(count)
        for sign, stop in ((1, None), (-1, start)):
            jacobian = self.jacobian[:stop]
            targets = np.column_stack([jacobian[:, :count], jacobian @ self.offsets - self.residuals[:stop]])
            solved = ridge(jacobian, targets)[:count]
            own = np.linalg.inv((1 + 1e-12) * np.eye(count) - solved[:, :count])
            precision, information = precision + sign * own, information + sign * own @ solved[:, count]
        values, vectors = np.linalg.eigh((precision + precision.T) / 2)
        mean, covariance = self.z.copy(), np.eye(len(self.z)) / 10
        covariance[np.ix_(self.free, self.free)] = narrowed = vectors / np.maximum(values, 1) @ vectors.T
        mean[self.free] = narrowed @ information
        of_weights = self.jacobian[:, count:]
        return mean, covariance, float(np.sum(of_weights[start:].T * ridge(of_weights)[:, start:]))

    def step(self, damping: float) -> tuple["Estimate", float]:
        """A trial point, and minus its loss."""
        shrink = 1 / np.sqrt(1 + damping)
        jacobian, offsets = self.jacobian * shrink, self.offsets * shrink
        change = -shrink * (offsets + ridge(jacobian, self.residuals - jacobian @ offsets))
        of_z, of_hidden, of_output = np.split(change, np.cumsum([len(self.free), len(self.hidden)]))
        z = self.z.copy()
        z[self.free] += of_z
        moved = replace(self, z=z, hidden=self.hidden + of_hidden, output=self.output + of_output)
        # Variable projection: solving for the output layer anew keeps the step inside the loss's narrow, curved valley.
        best = min(moved, moved.with_best_output(moved.raw), key=lambda estimate: estimate.loss)
        return best, -best.loss


def ridge(jacobian: Floats, targets: Floats | None = None) -> Array:
    """Ridge regression: the x that minimises |jacobian @ x - targets|^2 + |x|^2, or the matrix that gives it."""
    wide = jacobian.shape[0] < jacobian.shape[1]
    system = gaussian.regularised(gaussian.gram(jacobian.T if wide else jacobian))
    if wide:  # The smaller of two systems with the same answer.
        return jacobian.T @ np.linalg.solve(system, np.eye(len(system)) if targets is None else targets)
    return np.linalg.solve(system, jacobian.T if targets is None else jacobian.T @ targets)


def train(start: Estimate, min_gain: float) -> Estimate:
    """Descend until two steps running gain less than `min_gain` each."""
    if not np.isfinite(start.loss):
        return start
    damping = max(1.0, min(start.loss, 1e12) / 10)
    end, path = replace(OPTIMISER, min_gain=min_gain).run_one(start, -start.loss, Estimate.step, damping)
    return replace(end, losses=[*start.losses, *np.negative(path)])
