"""Is the network good enough? Residuals at unseen points, and what another network would change."""

from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.collocation import Evaluator, state_design
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.search import Anchor

TOLERANCE = 0.04
"""How far a finer network may move a quantile, in sds. What is left after all refinement is about twice that."""
MAX_RELATIVE_RESIDUAL = 0.03
_CHECK_SEED = 1

Residuals: TypeAlias = dict[str, dict[str, float]]


def unseen_residuals(anchor: Anchor, z: Floats, weights: Floats, count: int) -> Residuals:
    """For each line, at points that the fit never used: the rms residual, and its size beside the line's terms."""
    task, network = anchor.output.task, anchor.output.network
    geometry, rng, values = task.formulation.geometry, np.random.default_rng(_CHECK_SEED), task.prior.values(z)
    found = {}
    for statement, law in task.formulation.laws.items():
        places = geometry.on(statement.faces, count // 4, rng) if statement.faces else [geometry.interior(count, rng)]
        evaluator = Evaluator(law, task.everywhere(*places), network, task.prior)
        residuals, slopes = evaluator.with_slopes(values, evaluator.design.values(weights))
        sizes = np.abs(evaluator.design.change(weights)) + task.typical(network.scales, law.channels)[:, None]
        terms = np.mean(np.sum(np.abs(slopes) * sizes, axis=1))
        found[statement.line] = {
            "rms": float(np.sqrt(np.mean(residuals**2))),
            "relative": float(np.mean(np.abs(residuals)) / terms) if residuals.any() else 0.0,
        }
    return found


def worst_residual(residuals: Residuals) -> float:
    return float(np.max([0.0, *(line["relative"] for line in residuals.values())]))


def unmet_lines(anchor: Anchor, residuals: Residuals) -> list[str]:
    """The lines whose residual is neither small beside their terms nor within the sd that the user allows."""
    allowed = 1.5 * (anchor.output.task.formulation.settings.residual_sd or 0)
    return [
        line
        for line, found in residuals.items()
        if not (found["relative"] < MAX_RELATIVE_RESIDUAL or found["rms"] < allowed)
    ]


def residuals_at_mode(anchor: Anchor) -> Residuals:
    return unseen_residuals(anchor, anchor.z[None], anchor.weights[None], 400)


def is_enough(anchor: Anchor, finer: Anchor, is_fixed: bool) -> bool:
    """Judged at a few draws from the Gaussian about the mode, before any engine has run."""
    if unmet_lines(anchor, residuals_at_mode(anchor)):
        return False
    count = 0 if is_fixed or not len(anchor.z) else max(2, min(anchor.output.batch_size, 8))
    normals = np.random.default_rng(0).standard_normal((count, len(anchor.z)))
    normals = np.concatenate([np.zeros((1, len(anchor.z))), normals, -normals])
    # Each axis gets a spread of one sd, however few the draws.
    normals /= np.maximum(_size(normals), 1e-9)
    z = anchor.z + normals @ anchor.axes
    own = anchor.solve(z)
    # Where the posterior is thinner than its Gaussian likeness, draws count for less.
    log_posteriors = anchor.output.log_likelihood(z, own) - np.sum(z**2, axis=1) / 2
    shares = np.exp(np.minimum(log_posteriors - anchor.log_posterior + np.sum(normals**2, axis=1) / 2, 0))
    kept = shares > 1e-3
    return posterior_move(anchor, finer, z[kept], own.take(kept), shares[kept] / shares[kept].sum())[0] < TOLERANCE


def posterior_move(first: Anchor, second: Anchor, z: Floats, own: Solution, shares: Floats) -> tuple[float, float]:
    """How far the second network would move any quantile of the first's posterior, in sds; and its log evidence.

    `z` and `shares` are weighted draws from that posterior, and `own` is the first network's solution at them.
    """
    other = second.solve(z)
    changes = second.output.log_likelihood(z, other) - first.output.log_likelihood(z, own)
    if not np.isfinite(changes).all():
        return np.inf, np.inf
    # Reweighting by exp(changes) shifts no mean by more than their sd (Cauchy-Schwarz), and a quantile by little more.
    moves = [1.2 * _sd(changes, shares)]
    scatter = _scatter(first)
    derived = [_derived(first, z, own.weights), _derived(second, z, other.weights)]
    free = _derived(first, np.tile(first.z, (len(scatter), 1)), first.weights + scatter).std(axis=0)
    moves += list(
        _shift(derived[0], derived[1], shares)
        / np.maximum(np.hypot(_sd(derived[0], shares), free), 2e-3 * _size(derived[0]))
    )
    # The state as a whole, which predictions will ask for, may move by a few times as much.
    sites = first.output.task.everywhere(first.output.task.formulation.geometry.interior(300))
    design = state_design(first.output.network, sites)
    states, others = design.values(own.weights), state_design(second.output.network, sites).values(other.weights)
    spread = np.hypot(_size(_sd(states, shares).T), _size(design.change(scatter).std(axis=0).T))
    moves += list(_size(_shift(states, others, shares).T) / np.maximum(5 * spread, 0.025 * first.output.network.scales))
    return float(np.max(np.nan_to_num(moves, nan=0.0, posinf=np.inf))), abs(float(shares @ changes))


def _scatter(anchor: Anchor) -> Floats:
    """Draws of the weights about their mode."""
    if anchor.output.rule == "pinned":
        return np.zeros((1, len(anchor.weights)))
    return anchor.spread.colour(np.random.default_rng(_CHECK_SEED).standard_normal((16, len(anchor.weights))))


def _derived(anchor: Anchor, z: Floats, weights: Floats) -> Floats:
    """(draw, quantity)."""
    task = anchor.output.task
    values = task.prior.values(z)
    found = task.likelihood.derived(values, anchor.output.readings.predictions(values, weights), len(z))
    return np.column_stack([np.zeros((len(z), 0)), *found.values()])


def _sd(draws: Floats, shares: Floats) -> Floats:
    deviations = draws - np.tensordot(shares, draws, 1)
    return np.sqrt(np.tensordot(shares, deviations**2, 1) / max(1 - float(shares @ shares), 0.1))


def _shift(first: Floats, second: Floats, shares: Floats) -> Floats:
    return np.sqrt(np.tensordot(shares, (second - first) ** 2, 1))


def _size(x: Floats) -> Floats:
    return np.sqrt(np.mean(x**2, axis=0))
