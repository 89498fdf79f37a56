"""Choosing what `[pinn]` leaves out, by deterministic fits: the network, the points and the residual sds."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in
from retrodict.models.bpinn.all_weights.assembly import Assembly
from retrodict.models.bpinn.all_weights.blocks import Block, physics_blocks, readings_block
from retrodict.models.bpinn.all_weights.network import Perceptron
from retrodict.models.bpinn.all_weights.training import Estimate, train
from retrodict.models.bpinn.shared.scales import FirstGuess
from retrodict.models.bpinn.shared.task import Task
from retrodict.runtime.context import Context

MAX_WEIGHTS, MAX_OUTPUT_WEIGHTS, MAX_ENTRIES = 20_000, 600, 30_000_000  # The last is of the Jacobian.
MAX_UNSEEN = 2.0
"""The residual at unseen points, in residual sds, that a network may have and still stand for the equations."""
LAYERS = ([32], [64], [32, 64])
"""With fewer units, the hidden weights can suit the fitted parameters so closely that no others can be solved for."""
MAX_ATTEMPTS = 5  # Each may double the points, and so the cost.
SHARES = 0.1 / 3.0 ** np.arange(8)  # The residual sds that are tried in turn, over the size of each line's terms.
SMALL_SHIFT = 0.04  # In posterior sds: a smaller residual sd is not worth its slower sampling.
MIN_GAIN = 0.02  # In the loss, for training to go on.
SCALE_PER_SD = 1.5  # A state's scale is about half of the range that holds 90% of its values.
WAVENUMBER = 4.0  # A typical state turns once or twice across the domain.
FIT_SEED = 0  # The deterministic fit is part of the model, which must not change with the seed.


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture:
    estimate: Estimate
    num_points: int
    unseen: Assembly
    """The physics at points that the fit did not use."""
    next_network: int | None = None
    """How many of the automatic networks to skip for a larger one than this, if there is one."""
    is_tight: bool
    """Whether a smaller residual sd would leave the posterior where it is, or the sd was given."""


def choose(task: Task, context: Context, num_skipped: int) -> Architecture:
    """Grow the network while it cannot meet the equations, and add points while it meets them only there."""
    settings, dimension = task.formulation.settings, len(task.formulation.geometry.domain)
    layers = [list(settings.layers)] if settings.layers else list(LAYERS[num_skipped:])
    count, chooser = settings.points or _num_points(layers[0], dimension), _Chooser(task)
    for attempt in range(MAX_ATTEMPTS):
        context.progress("Training the network", attempt, None)
        found = chooser.architecture(layers[0], count)
        estimate = found.estimate
        context.best.offer_unscored(estimate.z)
        more_points = _misfit(replace(estimate, assembly=found.unseen)) > MAX_UNSEEN / 2 and not settings.points
        larger = (not found.is_tight or _misfit(estimate) > 1 or _misses_readings(estimate)) and len(layers) > 1
        count = 2 * count if more_points else count
        layers = layers[1:] if larger else layers
        if not (more_points or larger) or chooser.past_limits(layers[0], count):
            break
    larger_ones = [] if settings.layers else LAYERS[LAYERS.index(estimate.assembly.network.widths) + 1 :]
    if larger_ones and not chooser.past_limits(larger_ones[0], max(count, _num_points(larger_ones[0], dimension))):
        return replace(found, next_network=len(LAYERS) - len(larger_ones))
    return found


def _num_points(layers: list[int], dimension: int) -> int:
    return max(2 * layers[-1], 24) * min(dimension, 3) ** 2


def residual_size(assembly: Assembly, z: Floats, hidden: Floats, output: Floats) -> float:
    """The root mean square, over draws and points, of the worst block of physics, in residual sds.

    A block of fewer than four points counts as four, since a single residual may be large by chance.
    """
    residuals = assembly.residuals(assembly.prior.values(z), assembly.raw(assembly.units(hidden), output))
    sizes = [np.sqrt(np.sum(r**2) / len(r) / max(r.shape[1], 4)) for r in residuals[: len(assembly.physics)]]
    return max((float(np.nan_to_num(size, nan=np.inf)) for size in sizes), default=0.0)


class _Chooser:
    def __init__(self, task: Task) -> None:
        self.task, self.settings, self.z = task, task.formulation.settings, task.prior.start()
        self.readings = [readings_block(task, observation) for observation in task.likelihood.observations]
        if not np.all(task.prior.allowed(task.prior.values(self.z))):
            self.z = task.prior.sample(np.random.default_rng(FIT_SEED), 1)[0]
        guess = FirstGuess(task, self.z)
        self.offsets, self.scales = guess.offsets, guess.scales(SCALE_PER_SD * guess.spreads, WAVENUMBER)

    def past_limits(self, layers: list[int], count: int) -> str:
        task, network = self.task, self._network(layers)
        num_rows = count * task.num_experiments * len(task.formulation.system.equations) + task.likelihood.num_readings
        for size, limit, what in (
            (network.num_weights, MAX_WEIGHTS, "weights"),
            (network.num_output_weights, MAX_OUTPUT_WEIGHTS, "output weights"),
            (num_rows * (network.num_weights + len(self.z)), MAX_ENTRIES, "readings and points times unknowns"),
        ):
            if size > limit:
                return f"{size:,} {what}, past the limit of {limit:,}"
        return ""

    def architecture(self, layers: list[int], count: int) -> Architecture:
        if excess := self.past_limits(layers, count):
            raise ProblemError(
                f'[pinn] weights = "all" would have {excess}. Use a smaller network or fewer points, or leave '
                "weights out to sample the output layer alone."
            )
        rng, physics = np.random.default_rng(FIT_SEED), list(physics_blocks(self.task, count))
        if not physics and not self.readings:
            raise ProblemError("[model] has no equations and there are no [[data]]. Give at least one of them.")
        estimate, is_tight = self._tightened(self._untrained(self._network(layers), physics, rng))
        if physics and self.settings.physics == "conditioned":
            estimate = _unbiased(_unbiased(estimate))
        unseen = replace(estimate.assembly, physics=list(physics_blocks(self.task, 2 * count, rng)), readings=[])
        return Architecture(estimate=estimate, num_points=count, unseen=unseen, is_tight=is_tight)

    def _network(self, layers: list[int]) -> Perceptron:
        """A stated `weight_sd` is that of every weight, on coordinates and states as they are."""
        given, geometry, count = self.settings.weight_sd, self.task.formulation.geometry, self.task.num_experiments
        ones, num_outputs = np.ones_like(geometry.low), count * len(self.scales)
        return Perceptron(
            widths=layers,
            activation=self.settings.activation_function,
            centre=0 * ones if given else (geometry.high + geometry.low) / 2,
            half_span=ones if given else (geometry.high - geometry.low) / 2,
            weight_sds=[float(given or sd) for sd in (2.0, *(1.5 / width**0.5 for width in layers[:-1]))],
            bias_sds=[float(given or sd) for sd in (1.5, *(0.5 for _ in layers[1:]))],
            offsets=np.zeros(num_outputs) if given else np.tile(self.offsets, count),
            scales=np.full(num_outputs, float(given)) if given else np.tile(self.scales, count),
        )

    def _untrained(self, network: Perceptron, physics: list[Block], rng: Generator) -> Estimate:
        assembly = Assembly(network, self.task.prior, physics, self.readings, np.ones(len(physics)))
        draw, output = rng.standard_normal(network.num_hidden), np.zeros(network.num_output_weights)
        free = self.task.prior.axes(symbols_in(*(block.formulas.nodes[0] for block in assembly.blocks)))
        # A level state, at zero if the expressions allow it. A log or a root may not.
        for level in (0, 1, -1):
            output[-len(network.scales) :] = level
            start = Estimate(assembly=assembly, z=self.z, hidden=draw, output=output, prior_draw=draw, free=free)
            if np.isfinite(start.loss):
                return start
        raise ProblemError(
            "The equations or `observe` have no value for a level state and the priors' medians, where training "
            "begins. Give `start` values to the parameters, or a [pinn] ansatz that keeps the state in range."
        )

    def _tightened(self, estimate: Estimate) -> tuple[Estimate, bool]:
        """Continuation in the residual sds, down to the given one or until the posterior stops moving."""
        given, before = self.settings.residual_sd, None
        for share in SHARES:
            sds = np.maximum(share * self._term_sizes(estimate), given or 0)
            arrived = not len(sds) or np.all(sds == given) or (given and share == SHARES[-1])
            estimate = _trained(_with_sds(estimate, np.full(len(sds), float(given or 0)) if arrived else sds))
            if arrived:
                return estimate, True
            if not given and before and _misfit(estimate) > max(1, _misfit(before)):
                return before, False
            if not given and before and _shift(estimate, _with_sds(estimate, sds / 3)) < SMALL_SHIFT:
                return estimate, True
            before = estimate
        return estimate, False

    def _term_sizes(self, estimate: Estimate) -> Floats:
        assembly, values, found = estimate.assembly, estimate.values, []
        for index, block in enumerate(assembly.physics):
            residual, *partials = assembly.evaluate(block.residual.program_with_partials, index, values, estimate.raw)
            terms = np.vstack(partials) * self.task.typical(self.scales, block.formulas.channels, WAVENUMBER)[:, None]
            found.append(np.sqrt(np.mean(terms**2) * len(terms)) or np.sqrt(np.mean(residual**2)) or 1.0)
        return np.array(found)


def _with_sds(estimate: Estimate, sds: Floats) -> Estimate:
    return replace(estimate, assembly=replace(estimate.assembly, residual_sds=sds))


def _trained(estimate: Estimate) -> Estimate:
    """Least squares and the search for the noise's parameters take turns, if there are any of those."""
    for _ in range(1 if len(estimate.free) == len(estimate.z) else 3):
        estimate = train(estimate, MIN_GAIN).with_best_noise()
    return estimate


def _unbiased(estimate: Estimate) -> Estimate:
    """The loss favours parameters that make the equations easy for the network. Refit at ones free of that pull."""
    mean = estimate.laplace()[0]
    moved = train(replace(estimate, z=mean, free=estimate.free[:0]).with_best_output(estimate.raw), MIN_GAIN)
    if np.isfinite(moved.loss) and _misfit(moved) < max(1, 2 * _misfit(estimate)):
        return replace(moved, free=estimate.free, losses=[*estimate.losses, moved.loss + float(mean @ mean) / 2])
    return estimate


def _misfit(estimate: Estimate) -> float:
    return residual_size(estimate.assembly, estimate.z[None], estimate.hidden[None], estimate.output[None])


def _misses_readings(estimate: Estimate) -> bool:
    """A lenient chi-squared test: whether a larger network is worth a try."""
    residuals = estimate.residuals[estimate.assembly.num_physics_rows :]
    return bool(residuals @ residuals > 1.5 * len(residuals) + 5 * np.sqrt(2 * len(residuals)))


def _shift(first: Estimate, second: Estimate) -> float:
    """How far a parameter's 5% or 95% quantile moves, in sds, or the readings' degrees of freedom change."""
    (mean, covariance, dof), (other_mean, other_covariance, other_dof) = first.laplace(), second.laplace()
    sd, other_sd = np.sqrt(np.abs(np.diag(covariance))), np.sqrt(np.abs(np.diag(other_covariance)))
    return float(np.max((np.abs(mean - other_mean) + 1.64 * np.abs(sd - other_sd)) / sd, initial=abs(dof - other_dof)))
