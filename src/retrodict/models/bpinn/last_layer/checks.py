"""A posteriori error estimates: residuals at unseen points, and what another network would change."""

from typing import NamedTuple, TypeAlias

import numpy as np

from retrodict.inference.error import Discrepancy, derived, weighted_sd
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.evaluator import Evaluator, state_design
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.models.equations.goodness_of_fit import GoodnessOfFit
from retrodict.numerics.rows import take

TOLERANCE = 0.04
"""How far a finer network may move a quantile, in sds. What is left after all refinement is about twice that."""
MAX_SHIFT = 1.75 * TOLERANCE
"""For the verdict. It is looser than what growth aims at, since both are estimates from a few draws."""
LAST_TOLERANCE = 1.5 * TOLERANCE
"""Where another level would be dear or near to rounding, growth leaves the verdict a narrower margin."""
DEAR_ENTRIES, NEAR_ROUNDING = 2_000_000, 1.5e-5  # The size of a linearisation, and a residual sd.
QUANTILE_PER_MEAN = 1.2  # A quantile moves by little more than the bound on the shift of a mean.
STATE_LENIENCY = 5  # The state as a whole, which predictions will ask for, may move by so many times as much.
LEAST_DERIVED_SD, LEAST_STATE_SD = 2e-3, 5e-3  # As shares of their size, for what is known all but exactly.
MAX_RELATIVE_RESIDUAL = 0.03  # Of a line's terms.
STATED_SD_MARGIN = 1.5  # An rms residual within so many stated sds is what the user allowed.
CHECK_SEED, NUM_SUBSETS = 1, 200

Residuals: TypeAlias = dict[str, dict[str, float]]


def tolerance(point: LinearisationPoint) -> float:
    is_near_rounding = not point.output.is_pinned and point.output.residual_sd < NEAR_ROUNDING
    return LAST_TOLERANCE if is_dear(point) or is_near_rounding else TOLERANCE


def is_dear(point: LinearisationPoint) -> bool:
    return point.output.num_entries > DEAR_ENTRIES


def typical_draws(z: Floats, count: int) -> Floats:
    """Of many random subsets, that whose mean and covariance are nearest to the whole's, so that few draws will do."""
    whitened = np.linalg.svd(z - z.mean(axis=0), full_matrices=False)[0] * np.sqrt(len(z))
    subsets = np.random.default_rng(CHECK_SEED).integers(len(z), size=(NUM_SUBSETS, count))
    means, moments = whitened[subsets].mean(axis=1), whitened[subsets].mT @ whitened[subsets] / count
    misses = np.sum(means**2, axis=1) + np.sum((moments - np.eye(moments.shape[1])) ** 2, axis=(1, 2))
    return z[subsets[np.argmin(misses)]]


def unseen_residuals(point: LinearisationPoint, z: Floats, weights: Floats, count: int) -> Residuals:
    """For each line, at points that the fit never used: the rms residual, and its size beside the line's terms."""
    task, rng, values = point.task, np.random.default_rng(CHECK_SEED), point.task.prior.values(z)
    found = {}
    for statement, formulas in task.formulation.residuals.items():
        sites = task.spread_over(statement, count // 4 if statement.faces else count, rng)
        evaluator = Evaluator(formulas, sites, point.network, task.prior)
        residuals, partials = evaluator.with_partials(values, weights)
        typical = task.typical(point.network.scales, formulas.channels)
        sizes = np.abs(evaluator.design.change(weights)) + typical[:, None]
        terms = np.mean(np.sum(np.abs(partials) * sizes, axis=1))
        found[statement.line] = {
            "rms": float(np.sqrt(np.mean(residuals**2))),
            "relative": float(np.mean(np.abs(residuals)) / terms) if residuals.any() else 0.0,
        }
    return found


def residuals_at_mode(point: LinearisationPoint) -> Residuals:
    return unseen_residuals(point, point.z[None], point.weights[None], 400)


def unmet_lines(point: LinearisationPoint, residuals: Residuals | None = None) -> list[str]:
    """The lines whose residual, by default at the mode, is neither small beside their terms nor within a stated sd."""
    allowed = STATED_SD_MARGIN * (point.task.formulation.settings.residual_sd or 0)
    return [
        line
        for line, found in (residuals or residuals_at_mode(point)).items()
        if not (found["relative"] < MAX_RELATIVE_RESIDUAL or found["rms"] < allowed)
    ]


class LaplaceDraws(NamedTuple):
    """A few antithetic draws from the Laplace approximation, for checks before any engine has run."""

    z: Floats
    own: Solution
    shares: Floats

    @classmethod
    def of(cls, point: LinearisationPoint, is_fixed: bool) -> "LaplaceDraws":
        count = 0 if is_fixed or not len(point.z) else max(2, min(point.output.batch_size, 8))
        normals = np.random.default_rng(0).standard_normal((count, len(point.z)))
        left, _, right = np.linalg.svd(normals, full_matrices=False)  # So few must not point the same way.
        normals = np.concatenate([np.zeros((1, len(point.z))), left @ right, -left @ right])
        normals /= np.maximum(_rms(normals, 0), 1e-9)  # Each axis gets a spread of one sd, however few the draws.
        z = point.z + normals @ point.root.T
        own = point.solve(z)
        # Importance weights, cut off at one: where the posterior is thinner than its approximation, draws count less.
        log_shares = point.output.log_posterior(z, own) - point.log_density + np.sum(normals**2, axis=1) / 2
        shares = np.exp(np.minimum(log_shares, 0))
        kept = shares > 1e-3
        return cls(z[kept], take(own, kept), shares[kept])


def posterior_shift(
    first: LinearisationPoint, second: LinearisationPoint, z: Floats, own: Solution, shares: Floats
) -> tuple[float, float]:
    """How far the second network would move any quantile of the first's posterior, in sds; and its log evidence.

    `z` are draws from that posterior, in proportion to `shares`, and `own` is the first network's solution at them.
    """
    other, shares = second.solve(z), shares / shares.sum()
    changes = second.output.log_likelihood(z, other) - first.output.log_likelihood(z, own)
    if not np.isfinite(changes).all():
        return np.inf, np.inf
    # What the physics leaves free widens each quantity, beside the spread that the parameters give it.
    scatter = free_part(first)
    quantities = _derived(first, z, own.weights)
    free = _derived(first, np.tile(first.z, (len(scatter), 1)), first.weights + scatter).std(axis=0)
    sds = np.maximum(np.hypot(weighted_sd(quantities, shares), free), LEAST_DERIVED_SD * _rms(quantities, 0))
    of_derived = (_derived(second, z, other.weights) - quantities) / sds

    sites = first.task.everywhere(first.task.formulation.geometry.interior(300))
    design = state_design(first.network, sites)
    states, others = design.values(own.weights), state_design(second.network, sites).values(other.weights)
    sds = _rms(np.hypot(weighted_sd(states, shares), design.change(scatter).std(axis=0)), -1)
    of_states = _rms(others - states, -1) / (STATE_LENIENCY * np.maximum(sds, LEAST_STATE_SD * first.network.scales))

    discrepancy = Discrepancy(QUANTILE_PER_MEAN * changes, np.nan_to_num(np.hstack([of_derived, of_states])))
    return discrepancy.shift(shares), abs(float(shares @ changes))


def free_part(point: LinearisationPoint) -> Floats:
    """Draws of what neither the equations nor the readings fix in the weights, given the parameters."""
    if point.output.is_pinned:
        return np.zeros((1, len(point.weights)))
    return point.cholesky.sample(np.random.default_rng(CHECK_SEED).standard_normal((16, len(point.weights))))


def goodness_of_fit(point: LinearisationPoint) -> GoodnessOfFit:
    predictions = point.output.readings.predictions(point.values, point.weights[None])
    return GoodnessOfFit.of(point.task.likelihood, point.values, predictions)


def log_likelihood(point: LinearisationPoint) -> float:
    """Of the readings alone, at the most probable state. Unlike the evidence, it compares any two networks."""
    return float(point.output.readings.log_likelihood(point.values, point.weights[None])[0])


def _derived(point: LinearisationPoint, z: Floats, weights: Floats) -> Floats:
    return derived(point.task.likelihood, z, point.output.readings.predictions(point.task.prior.values(z), weights))


def _rms(x: Floats, axis: int) -> Floats:
    return np.sqrt(np.mean(x**2, axis=axis))
