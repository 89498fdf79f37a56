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
from retrodict.models.bpinn.all_weights.rows import Raw, Rows
from retrodict.models.bpinn.shared.jets import Jet

MAX_STEPS = 150
_NUDGE = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    rows: Rows
    z: Floats
    hidden: Floats
    output: Floats
    tether: Floats
    """The draw that the hidden weights are held near."""
    free: np.ndarray
    """The axes of z to fit. Least squares cannot fit those that only the noise uses."""
    losses: list[float] = field(default_factory=list)

    @cached_property
    def units(self) -> Jet:
        return self.rows.units(self.hidden[None])

    @cached_property
    def raw(self) -> Raw:
        return self.rows.raw(self.units, self.output[None])

    @cached_property
    def residuals(self) -> Floats:
        return self._residuals(self.z[None])[0]

    @property
    def offsets(self) -> Floats:
        """How far each unknown is from where its prior holds it."""
        return np.concatenate([self.z[self.free], self.hidden - self.tether, self.output])

    @cached_property
    def loss(self) -> float:
        loss = (self.residuals @ self.residuals + self.offsets @ self.offsets) / 2
        allowed = np.all(self.rows.prior.allowed(self.rows.prior.values(self.z)))
        return float(loss) if allowed and np.isfinite(loss) else np.inf

    @cached_property
    def jacobian(self) -> Floats:
        """(row, unknown), in the order of `offsets`."""
        rows, network = self.rows, self.rows.network
        linears = rows.linearise(rows.prior.values(self.z[None]), self.raw)
        here, *nudged = self._residuals(self.z + _NUDGE * np.eye(len(self.z) + 1, len(self.z))[[-1, *self.free]])
        of_z = (np.reshape(nudged, (len(nudged), len(here))) - here).T / _NUDGE
        outputs = (self.output.reshape(-1, len(network.scales)) * network.scales)[:-1].T
        pulls = {axes: np.zeros_like(self.units[()][0]) for axes in rows.inputs}
        for linear, pairs in zip(linears, rows.places, strict=True):
            for slope, (use, place) in zip(linear.slopes, pairs, strict=True):
                pulls[use.axes][place] += slope[0, :, None] * outputs[use.outputs]
        slopes = network.slopes(rows.inputs, self.hidden[None], pulls)
        of_hidden = [np.zeros((block.row_set.size, network.num_hidden)) for block in rows.blocks]
        for total, pairs in zip(of_hidden, rows.places, strict=True):
            for place in {place.start: place for _, place in pairs}.values():
                total += slopes[place]
        of_output = np.concatenate(rows.matrices(linears, self.units), axis=1)[0, :, :-1]
        return np.nan_to_num(np.hstack([of_z, np.vstack(of_hidden), of_output]))

    def _residuals(self, z: Floats) -> Floats:
        parts = self.rows.residuals(self.rows.prior.values(z), self.raw)
        return np.hstack([np.broadcast_to(part, (len(z), part.shape[1])) for part in parts])

    def with_best_output(self, raw: Raw) -> "Fit":
        """The output weights that are best for the blocks linearised at `raw`."""
        matrices = self.rows.matrices(self.rows.linearise(self.rows.prior.values(self.z[None]), raw), self.units)
        factor = gaussian.factorise(gaussian.gram(np.concatenate(matrices, axis=1)))
        better = replace(self, output=gaussian.weights(factor, 0.0)[0])
        vars(better)["units"] = self.units
        return better

    def with_best_noise(self) -> "Fit":
        """Each parameter of the noise at its peak with the output layer integrated out, so that it cannot overfit."""
        rows, z = self.rows, self.z.copy()
        for axis in np.setdiff1d(np.arange(len(z)), self.free):
            for reach in (5.0, 0.5, 0.05):
                tried = z + np.outer(np.linspace(-reach, reach, 21), np.arange(len(z)) == axis)
                values = rows.prior.values(tried)
                units = {axes: np.broadcast_to(x, (len(tried), *x.shape[1:])) for axes, x in self.units.items()}
                matrix = np.concatenate(rows.matrices(rows.linearise(values, self.raw), units), axis=1)
                score = gaussian.log_integral(matrix) - rows.log_noise(values, self.raw) - tried[:, axis] ** 2 / 2
                z = tried[np.argmax(np.where(np.isfinite(score) & rows.prior.allowed(values), score, -np.inf))]
        return replace(self, z=z) if len(self.free) < len(z) else self

    def spread(self) -> tuple[Floats, Floats, float]:
        """The mean and covariance of z, and how many directions the physics leaves to the readings, all linearised.

        It is of the conditioned form, in which what the physics alone says about z is divided out.
        """
        count, start = len(self.free), self.rows.num_physics_rows
        precision, pull = np.eye(count), np.zeros(count)
        for sign, stop in ((1, None), (-1, start)):
            jacobian = self.jacobian[:stop]
            solved = ridge(
                jacobian, np.column_stack([jacobian[:, :count], jacobian @ self.offsets - self.residuals[:stop]])
            )[:count]
            own = np.linalg.inv((1 + 1e-12) * np.eye(count) - solved[:, :count])
            precision, pull = precision + sign * own, pull + sign * own @ solved[:, count]
        values, vectors = np.linalg.eigh((precision + precision.T) / 2)
        mean, covariance = self.z.copy(), np.eye(len(self.z)) / 10
        covariance[np.ix_(self.free, self.free)] = narrowed = vectors / np.maximum(values, 1) @ vectors.T
        mean[self.free] = narrowed @ pull
        of_weights = self.jacobian[:, count:]
        return mean, covariance, float(np.sum(of_weights[start:].T * ridge(of_weights)[:, start:]))

    def step(self, damping: float) -> "Fit":
        shrink = 1 / np.sqrt(1 + damping)
        jacobian, offsets = self.jacobian * shrink, self.offsets * shrink
        change = -shrink * (offsets + ridge(jacobian, self.residuals - jacobian @ offsets))
        of_z, of_hidden, of_output = np.split(change, np.cumsum([len(self.free), len(self.hidden)]))
        z = self.z.copy()
        z[self.free] += of_z
        moved = replace(self, z=z, hidden=self.hidden + of_hidden, output=self.output + of_output)
        # Solving for the output layer anew keeps the step inside the narrow, curved valley of the loss.
        return min(moved, moved.with_best_output(moved.raw), key=lambda fit: fit.loss)


def ridge(jacobian: Floats, targets: Floats | None = None) -> Array:
    """The x that minimises |jacobian @ x - targets|^2 + |x|^2; without targets, the matrix that gives it."""
    wide = jacobian.shape[0] < jacobian.shape[1]
    system = gaussian.regularised(gaussian.gram(jacobian.T if wide else jacobian))
    if wide:  # The smaller of two systems with the same answer.
        return jacobian.T @ np.linalg.solve(system, np.eye(len(system)) if targets is None else targets)
    return np.linalg.solve(system, jacobian.T if targets is None else jacobian.T @ targets)


def train(fit: Fit, tolerance: float) -> Fit:
    """Descend until two steps running gain less than `tolerance` each."""
    losses, damping, small = [*fit.losses, fit.loss], max(1.0, min(fit.loss, 1e12) / 10), 0
    for _ in range(MAX_STEPS if np.isfinite(fit.loss) else 0):
        trial = fit.step(damping)
        if trial.loss < fit.loss:
            small = small + 1 if fit.loss - trial.loss < tolerance else 0
            fit, damping = trial, damping / 5
            losses.append(fit.loss)
        else:
            damping = 1 + 6 * damping
        if small == 2 or damping > 1e16:
            break
    return replace(fit, losses=losses)
