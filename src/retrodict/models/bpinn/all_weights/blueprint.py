"""Choosing what `[pinn]` leaves out, by deterministic fits: the network, the points and the residual scale."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.bpinn.all_weights.blocks import Block, Builder
from retrodict.models.bpinn.all_weights.network import Network
from retrodict.models.bpinn.all_weights.rows import Rows
from retrodict.models.bpinn.all_weights.sizes import middles_and_sizes, typical
from retrodict.models.bpinn.all_weights.training import Fit, train
from retrodict.runtime.context import Context

MAX_WEIGHTS = 20_000
MAX_OUTPUT_WEIGHTS = 600
MAX_ENTRIES = 30_000_000
"""Rows times weights."""
MOST_UNSEEN = 2.0
"""The residual at unseen points, in residual sds, that a network may have and still stand for the equations."""

_LAYERS = ([32], [64], [32, 64])
"""With fewer units, the hidden weights can suit the fitted parameters so closely that no others can be solved for."""
_SHARES = 0.1 / 3.0 ** np.arange(8)
"""The residual scales that are tried in turn, as shares of the size of each equation's terms."""
_SMALL_MOVE = 0.04
_TOLERANCE = 0.02
_FIT_SEED = 0
"""The deterministic fit is part of the model, which must not change with the seed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Blueprint:
    fit: Fit
    num_points: int
    unseen: Rows
    """The physics at points that the fit did not use."""
    next_network: int | None = None
    """How many of the automatic networks to skip for a larger one than this, if there is one."""
    is_tight: bool
    """Whether a smaller residual scale would leave the posterior where it is, or the scale was given."""


def choose(builder: Builder, likelihood: Likelihood, context: Context, num_skipped: int) -> Blueprint:
    """Grow the network while it cannot meet the equations, and add points while it meets them only there."""
    settings, dimension = builder.model.settings, len(builder.system.coordinates)
    layers = [list(settings.layers)] if settings.layers else list(_LAYERS[num_skipped:])
    count = settings.points or _num_points(layers[0], dimension)
    chooser = _Chooser(builder, likelihood)
    for attempt in itertools.count():
        context.progress("Training the network", attempt, None)
        blueprint = chooser.blueprint(layers[0], count)
        fit = blueprint.fit
        unseen = residual_size(blueprint.unseen, fit.z[None], fit.hidden[None], fit.output[None])
        more_points = unseen > MOST_UNSEEN / 2 and not settings.points
        larger = (not blueprint.is_tight or _misfit(fit) > 1 or _misses_readings(fit)) and len(layers) > 1
        count, layers = count * (1 + more_points), layers[larger:]
        if not (more_points or larger) or attempt == 4 or chooser.past_limits(layers[0], count):
            break
    larger_ones = [] if settings.layers else list(_LAYERS[_LAYERS.index(fit.rows.network.widths) + 1 :])
    if larger_ones and not chooser.past_limits(larger_ones[0], max(count, _num_points(larger_ones[0], dimension))):
        return replace(blueprint, next_network=len(_LAYERS) - len(larger_ones))
    return blueprint


def _num_points(layers: list[int], dimension: int) -> int:
    return max(2 * layers[-1], 24) * min(dimension, 3) ** 2


def residual_size(rows: Rows, z: Floats, hidden: Floats, output: Floats) -> float:
    """The root mean square, over draws and points, of the worst block of physics, in residual sds.

    A block of fewer than four points counts as four, since a single residual may be large by chance.
    """
    residuals = rows.residuals(rows.prior.values(z), rows.raw(rows.units(hidden), output))[: len(rows.physics)]
    sizes = [np.sqrt(np.sum(r**2) / len(r) / max(r.shape[1], 4)) for r in residuals]
    return max((float(np.nan_to_num(size, nan=np.inf)) for size in sizes), default=0.0)


class _Chooser:
    def __init__(self, builder: Builder, likelihood: Likelihood) -> None:
        self.builder, self.system, self.settings, self.prior = (
            builder,
            builder.system,
            builder.model.settings,
            builder.prior,
        )
        self.readings = list(map(builder.of_readings, likelihood.observations))
        geometry = self.system.geometry
        self.centre, self.half_span = (geometry.high + geometry.low) / 2, (geometry.high - geometry.low) / 2
        self.z = self.prior.start()
        if not np.all(self.prior.allowed(self.prior.values(self.z))):
            self.z = self.prior.sample(np.random.default_rng(_FIT_SEED), 1)[0]

    def past_limits(self, layers: list[int], count: int) -> str:
        states = len(self.system.states)
        network = self._network(layers, np.zeros(states), np.ones(states))
        num_weights = network.num_hidden + network.num_output_weights
        num_rows = count * self.builder.num_solves * len(self.system.equations)
        num_rows += sum(block.row_set.size for block in self.readings)
        for size, limit, what in (
            (num_weights, MAX_WEIGHTS, "weights"),
            (network.num_output_weights, MAX_OUTPUT_WEIGHTS, "output weights"),
            (num_rows * (num_weights + self.prior.dimension), MAX_ENTRIES, "readings and points times unknowns"),
        ):
            if size > limit:
                return f"{size:,} {what}, past the limit of {limit:,}"
        return ""

    def blueprint(self, layers: list[int], count: int) -> Blueprint:
        if excess := self.past_limits(layers, count):
            raise ProblemError(
                f'[pinn] weights = "all" would have {excess}. Use a smaller network or fewer points, or leave '
                "weights out to sample the output layer alone."
            )
        rng, physics = np.random.default_rng(_FIT_SEED), list(self.builder.of_physics(count))
        if not physics and not self.readings:
            raise ProblemError("[model] has no equations and there are no [[data]]. Give at least one of them.")
        values = self.prior.values(self.z[None])
        middles, sizes = middles_and_sizes(
            [*physics, *self.readings], len(self.system.states), self.half_span, self.prior, values
        )
        fit = self._untrained(self._network(layers, middles, sizes), physics, rng)
        fit, is_tight = self._tightened(fit, sizes)
        if physics and self.settings.physics == "conditioned":
            fit = _unbiased(_unbiased(fit))
        unseen = replace(fit.rows, physics=list(self.builder.of_physics(2 * count, rng)), readings=[])
        return Blueprint(fit=fit, num_points=count, unseen=unseen, is_tight=is_tight)

    def _network(self, layers: list[int], middles: Floats, sizes: Floats) -> Network:
        given, count = self.settings.weight_sd, self.builder.num_solves
        network = Network(
            widths=layers,
            activation="tanh" if self.settings.activation in (None, "tanh") else "sin",
            centre=self.centre,
            half_span=self.half_span,
            weight_sds=[2.0, *(1.5 / width**0.5 for width in layers[:-1])],
            bias_sds=[1.5, *(0.5 for _ in layers[1:])],
            offsets=np.tile(middles, count),
            scales=np.tile(sizes, count),
        )
        if given is None:
            return network
        return replace(
            network,
            centre=0 * self.centre,
            half_span=np.ones_like(self.centre),
            weight_sds=[float(given)] * len(layers),
            bias_sds=[float(given)] * len(layers),
            offsets=0 * network.offsets,
            scales=np.full(len(network.scales), float(given)),
        )

    def _untrained(self, network: Network, physics: list[Block], rng: np.random.Generator) -> Fit:
        rows = Rows(network, self.prior, physics, self.readings, np.ones(len(physics)))
        tether, output = rng.standard_normal(network.num_hidden), np.zeros(network.num_output_weights)
        free = self.prior.axes(symbols_in(*(block.miss for block in rows.blocks)))
        fit = Fit(rows=rows, z=self.z, hidden=tether, output=output, tether=tether, free=free)
        # A level state, at zero if the expressions allow it. A log or a root may not.
        for level in (0, 1, -1):
            output[-len(network.scales) :] = level
            if np.isfinite((start := replace(fit, output=output.copy())).loss):
                return start
        raise ProblemError(
            "The equations or `observe` have no value for a level state and the priors' medians, where training "
            "begins. Give `start` values to the parameters, or a [pinn] ansatz that keeps the state in range."
        )

    def _tightened(self, fit: Fit, sizes: Floats) -> tuple[Fit, bool]:
        """Train with ever smaller residual scales, down to the given one or until the posterior stops moving."""
        given, before = self.settings.residual_sd, None
        for share in _SHARES:
            sds = np.maximum(share * self._term_sizes(fit, sizes), given or 0)
            arrived = not len(sds) or np.all(sds == given) or (given and share == _SHARES[-1])
            fit = _trained(_with_sds(fit, np.full(len(sds), float(given or 0)) if arrived else sds))
            if arrived:
                return fit, True
            if not given and before and _misfit(fit) > max(1, _misfit(before)):
                return before, False
            if not given and before and _move(fit, _with_sds(fit, sds / 3)) < _SMALL_MOVE:
                return fit, True
            before = fit
        return fit, False

    def _term_sizes(self, fit: Fit, sizes: Floats) -> Floats:
        rows, values, found = fit.rows, self.prior.values(fit.z[None]), []
        for index, block in enumerate(rows.physics):
            miss, *slopes = rows.evaluate(block.slope_program, index, values, fit.raw)
            terms = [
                slope * typical(use, sizes, self.half_span)
                for slope, use in zip(slopes, block.uses.values(), strict=True)
            ]
            found.append(np.sqrt(np.mean(np.square(terms)) * len(terms)) or np.sqrt(np.mean(miss**2)) or 1.0)
        return np.array(found)


def _with_sds(fit: Fit, sds: Floats) -> Fit:
    return replace(fit, rows=replace(fit.rows, residual_sds=sds))


def _trained(fit: Fit) -> Fit:
    for _ in range(1 if len(fit.free) == len(fit.z) else 3):
        fit = train(fit, _TOLERANCE).with_best_noise()
    return fit


def _unbiased(fit: Fit) -> Fit:
    """The loss favours parameters that make the equations easy for the network. Refit at ones free of that pull."""
    mean = fit.spread()[0]
    moved = train(replace(fit, z=mean, free=fit.free[:0]).with_best_output(fit.raw), _TOLERANCE)
    usable = np.isfinite(moved.loss) and _misfit(moved) < max(1, 2 * _misfit(fit))
    return replace(moved, free=fit.free, losses=[*fit.losses, moved.loss + float(mean @ mean) / 2]) if usable else fit


def _misfit(fit: Fit) -> float:
    return residual_size(fit.rows, fit.z[None], fit.hidden[None], fit.output[None])


def _misses_readings(fit: Fit) -> bool:
    """Whether the readings are missed by so much that a larger network is worth a try."""
    misses = fit.residuals[fit.rows.num_physics_rows :]
    return bool(misses @ misses > 1.5 * len(misses) + 5 * np.sqrt(2 * len(misses)))


def _move(fit: Fit, other: Fit) -> float:
    """How far a parameter's 5% or 95% quantile moves, in sds, or the readings' hold on the state changes."""
    (mean, covariance, hold), (other_mean, other_covariance, other_hold) = fit.spread(), other.spread()
    sd, other_sd = np.sqrt(np.abs(np.diag(covariance))), np.sqrt(np.abs(np.diag(other_covariance)))
    return float(
        np.max((np.abs(mean - other_mean) + 1.64 * np.abs(sd - other_sd)) / sd, initial=abs(hold - other_hold))
    )
