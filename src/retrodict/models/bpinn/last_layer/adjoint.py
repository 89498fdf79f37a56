"""The gradient of the likelihood in the parameters, by the adjoint of the solve for the output weights a.

Let E be -log p(a) N(r) with Gauss-Newton Hessian A = prior + J'J, and let the readings' log likelihood l have gradient
-g and Hessian -M'M. The conditioned log likelihood is

    l - g' A^-1 g / 2 - log det(I + M A^-1 M') / 2,

at the a for which grad E + g = 0. With v = A^-1 g held fixed, and eigenpairs (s, w) of M A^-1 M' that give the modes
y = A^-1 M' w, it has the same derivative as

    l + v' grad E + |J v|^2 / 2 + sum (|J y|^2 / 2 - w' M y) / (1 + s).

Where the equations pin the state, only the first two terms remain. Where J or M moves with a, a second adjoint
accounts for that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.compiled.rows import RowKernel, summed_by_name
from retrodict.language.algebra import call
from retrodict.language.arrays import Floats
from retrodict.language.tree import Name, Node, symbols_in
from retrodict.likelihood.observation import Observation
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.collocation import Term
from retrodict.models.bpinn.last_layer.output_layer import factor_with
from retrodict.models.bpinn.last_layer.readings import Misfit
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.numerics.differences import central_jacobian, forward_points
from retrodict.priors.prior import Values

STEP = 1e-4  # In `z`, of central differences through the priors and the noise, which need no solve.
STATE_STEP = 1e-3  # As a share of the state's scale, of differences through the readings' partials.
FIRST_RANK, NEGLIGIBLE_MODE = 8, 1e-3  # A mode adds half of its eigenvalue, in nats, to the Occam factor.


class FreeModes(NamedTuple):
    """What the physics leaves free and the readings see. Each row of w and y is divided by sqrt(1 + s)."""

    eigenvalues: Floats
    in_readings: Floats
    in_weights: Floats


class Adjoint:
    """A call takes one `z` (axis,) to the log likelihood and its gradient."""

    def __init__(self, point: LinearisationPoint) -> None:
        self._point, self._output, self._prior = point, point.output, point.task.prior
        self._kernels: dict[Term, RowKernel] = {}

    @np.errstate(all="ignore")
    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        solution = self._point.solve(z[None])
        total = self._output.log_likelihood(z[None], solution)[0] - self._prior.log_allowed_mass
        return total, self._gradient(z, solution.weights) if np.isfinite(total) else np.zeros(len(z))

    def _gradient(self, z: Floats, weights: Floats) -> Floats:
        output, values, readings = self._output, self._prior.values(z[None]), self._output.readings
        of_physics, hessian = output.physics(values, weights)
        alone, misfits = BandCholesky(hessian), readings.linearise(values, weights, 1.0)
        pull = sum((misfit.gradient() for misfit in misfits), np.zeros_like(weights))
        lines = [_Line(term, values, weights, output.residual_sd) for term in self._terms]
        adjoint, second, gradient = alone.solve(pull), np.zeros_like(weights), np.zeros(len(z))
        if misfits and not output.is_pinned:
            whole, modes = factor_with(hessian, misfits), _free_modes(alone, misfits, self._rank)
            # The residuals are Lagrange multipliers, so even what the solve has left in them would matter.
            step = -whole.solve(of_physics + pull)
            for line in lines:
                line.residuals = line.residuals + line.term.design.residual_change(step, line.partials)
                line.add_squares(np.concatenate([adjoint, modes.in_weights]))
            bends = [] if readings.is_quadratic else [self._of_readings(z, weights, modes)]
            bends += [self._of_line(line, adjoint) for line in lines if not line.term.evaluator.formulas.is_affine]
            second = whole.solve(sum(bends, second))
            gradient += _differences(partial(self._occam, weights, modes, second), z, self._axes_beside_state)
        in_values = summed_by_name(
            [self._kernel(line.term).gradient(*line.given(adjoint - second))[1] for line in lines]
        )
        return gradient + self._in_z(z, in_values) + _differences(partial(self._score, weights), z, self._reading_axes)

    def _of_line(self, line: "_Line", adjoint: Floats) -> Floats:
        """What the line's curvature adds to the derivative in the weights. The rest of it cancels."""
        design = line.term.design
        in_channels = self._kernel(line.term).gradient(*line.given(adjoint, with_residuals=False))[2]
        return design.gradient(np.stack(in_channels[: len(design.channels)], axis=1))

    def _of_readings(self, z: Floats, weights: Floats, modes: FreeModes) -> Floats:
        """Likewise for the readings. Second derivatives are symmetric, so M' w is differenced along y."""
        sizes = STATE_STEP / (self._output.collocation.length(modes.in_weights)[:, None] + STATE_STEP)
        values, steps = self._prior.values(np.tile(z, (len(sizes), 1))), sizes * modes.in_weights
        ahead, behind = (
            _pulled_back(self._output.readings.linearise(values, weights + own, 1.0), modes.in_readings)
            for own in (steps, -steps)
        )
        return np.sum((behind - ahead) / (2 * sizes), axis=0, keepdims=True)

    def _score(self, weights: Floats, z: Floats) -> Floats:
        values, likelihood = self._prior.values(z), self._output.task.likelihood
        return likelihood.log_total(values, self._output.readings.predictions(values, weights.repeat(len(z), 0)))

    def _occam(self, weights: Floats, modes: FreeModes, second: Floats, z: Floats) -> Floats:
        """The terms in which the readings' own parameters meet the Occam factor."""
        misfits = self._output.readings.linearise(self._prior.values(z), weights.repeat(len(z), 0), 1.0)
        seen = np.einsum("mdr,mr->d", _seen(misfits, modes.in_weights[:, None]), modes.in_readings)
        return -seen - sum(misfit.gradient() @ second[0] for misfit in misfits)

    def _in_z(self, z: Floats, in_values: Values) -> Floats:
        """A field's terms are axes of `z` themselves."""
        prior, fields = self._prior, np.zeros(len(z))
        names = [name for name in in_values if not prior.unknowns[name].basis]
        for name in in_values.keys() - names:
            fields[prior.unknowns[name].axes] = in_values[name][0]

        def projected(points: Floats) -> Floats:
            values = prior.values(points)
            return np.sum([(values[name] * in_values[name]).reshape(len(points), -1).sum(1) for name in names], 0)

        return fields + _differences(projected, z, prior.axes(names))

    @cached_property
    def _terms(self) -> list[Term]:
        """The others add nothing."""
        return [
            term
            for term in self._output.collocation.terms
            if not term.evaluator.formulas.is_affine
            or len(self._prior.axes(symbols_in(*term.evaluator.formulas.nodes)))
        ]

    def _kernel(self, term: Term) -> RowKernel:
        """The sum of a line's residual and of its partials, each with a weight at every point."""
        if term not in self._kernels:
            formulas, sites = term.evaluator.formulas, term.evaluator.sites
            roots = formulas.program_with_partials.roots
            factors: list[Node] = [Name(f"cotangent:{index}") for index in range(len(roots))]
            total = reduce(partial(call, "+"), map(partial(call, "*"), factors, roots))
            given = [*formulas.uses, *factors]
            self._kernels[term] = RowKernel([total], given, self._prior, sites.columns, sites.size, Threads())
        return self._kernels[term]

    @cached_property
    def _reading_axes(self) -> np.ndarray:
        return self._axes_of(self._output.task.likelihood.observations)

    @cached_property
    def _axes_beside_state(self) -> np.ndarray:
        return self._axes_of(each for each in self._output.task.likelihood.observations if each.probes)

    def _axes_of(self, observations: Iterable[Observation]) -> np.ndarray:
        """Those that move them at fixed weights, as through an ansatz or a jump."""
        nodes = [node for each in observations for node in each.spec.nodes]
        return self._prior.axes(symbols_in(*self._output.task.formulation.formulas(nodes).nodes))

    @cached_property
    def _rank(self) -> int:
        """Enough modes at the posterior's peak, with some to spare elsewhere."""
        point, rank = self._point, FIRST_RANK
        misfits = point.output.readings.linearise(point.values, point.weights[None], 1.0)
        alone = BandCholesky(point.output.physics(point.values, point.weights[None])[1])
        while True:
            count = np.count_nonzero(_free_modes(alone, misfits, rank).eigenvalues > NEGLIGIBLE_MODE)
            if count < rank:
                return int(count) + FIRST_RANK
            rank *= 2


class _Line:
    """One line of physics, linearised, and the cotangents of its partials so far."""

    def __init__(self, term: Term, values: Values, weights: Floats, sd: float) -> None:
        self.term, self._values, self._scale = term, values, term.scale(sd)
        self._channels = term.design.values(weights)[0]
        self.residuals, self.partials = term.linearise(values, weights, sd)
        self._of_partials: Floats | float = 0.0

    def add_squares(self, steps: Floats) -> None:
        """|J step|^2 / 2 for each step."""
        changes = self.term.design.change(steps)
        self._of_partials = np.einsum("sp,scp->cp", np.sum(changes * self.partials, axis=1), changes)

    def given(self, adjoint: Floats, with_residuals: bool = True) -> tuple[Values, list[Floats], int]:
        """The kernel's arguments, for those squares and the product of `adjoint` with the gradient J'r."""
        change = self.term.design.change(adjoint)[0]
        of_residuals = np.sum(change * self.partials[0], axis=0) * with_residuals
        cotangents = self._scale * np.vstack([of_residuals, self._of_partials + self.residuals * change])
        return self._values, [*self._channels, *cotangents], 1


def _free_modes(alone: BandCholesky, misfits: Sequence[Misfit], rank: int) -> FreeModes:
    """By a randomised eigendecomposition (Halko, Martinsson and Tropp 2011), with the same sketch at every call."""
    count = sum(misfit.residuals.shape[1] for misfit in misfits)
    sketch = np.random.default_rng(0).standard_normal((min(rank, count), count))
    basis = np.linalg.qr(_seen(misfits, alone.solve(_pulled_back(misfits, sketch))).T)[0].T
    steps = alone.solve(_pulled_back(misfits, basis))
    eigenvalues, vectors = np.linalg.eigh(_seen(misfits, steps) @ basis.T)
    turn = (vectors / np.sqrt(1 + np.maximum(eigenvalues, 0))).T
    return FreeModes(eigenvalues, turn @ basis, turn @ steps)


def _seen(misfits: Sequence[Misfit], steps: Floats) -> Floats:
    return np.concatenate([misfit.change(steps) for misfit in misfits], axis=-1)


def _pulled_back(misfits: Sequence[Misfit], moves: Floats) -> Floats:
    parts = np.split(moves, np.cumsum([misfit.residuals.shape[1] for misfit in misfits[:-1]], dtype=int), axis=1)
    return np.sum([misfit.pull_back(part) for misfit, part in zip(misfits, parts, strict=True)], axis=0)


def _differences(function: Callable[[Floats], Floats], z: Floats, axes: np.ndarray) -> Floats:
    """The gradient of a function that depends on these axes alone."""
    gradient = np.zeros(len(z))
    if len(axes):
        points = np.concatenate([forward_points(z, STEP, axes), forward_points(z, -STEP, axes)[1:]])
        gradient[axes] = central_jacobian(function(points)[:, None], STEP)[:, 0]
    return gradient
