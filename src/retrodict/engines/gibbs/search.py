"""The mode of what is shared, with the groups integrated out by Laplace's method, and each group's mode given that.

Each group has many starts of its own, since a joint search would need every group to be lucky at once. And the joint
mode would mislead: there the groups follow their readings, and leave too little noise.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from retrodict.engines.gibbs.conditionals import STEP, Linearisation, Normal, Sites, inverse_root, newton_step
from retrodict.engines.gibbs.groups import Groups
from retrodict.inference.costs import MANY_GROUPS
from retrodict.language.arrays import Floats
from retrodict.numerics import linalg
from retrodict.numerics.differences import FORWARD_STEP, forward_points
from retrodict.numerics.least_squares import Searches, damped_steps, limited
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_DENSITY, NEGLIGIBLE_ESTIMATE
from retrodict.numerics.rows import in_batches, take
from retrodict.runtime.serialisation import State

_FIRST_STARTS, _STARTS, _LEAST_HITS = 6, 24, 4
_GROUP_STEPS, _SHARED_STEPS, _TOLERANCE = 25, 60, 0.02
_DAMPINGS, _LENGTHS = np.array([0, 0, 1e-3, 0.05, 1]), np.array([1, 0.5, 0.5, 0.5, 0.2])
"""The trials of a shared step. Gauss-Newton sees half of the curvature along a spread or a noise."""
_FAR = 5.0  # In sds of the normal approximation.
_NUM_SCANNED, _MOST_TURNS = 48, 5


def find_mode(groups: Groups, rng: Generator) -> State:
    """The mode, as one search, with the `hessian` of what is shared. Nothing if there may be another."""
    start = groups.target.prior.start()
    shared = start[groups.shared][None]
    if len(groups.noise) < len(groups.shared):
        offsets = 1.3 * rng.standard_normal((_STARTS // 2, len(groups.shared)))
        offsets[:, groups.noise] = 0
        shared = np.vstack([shared, offsets, -offsets])  # In pairs, which lie on both sides of a symmetry.
    ends = _climb(groups, _searches(shared, np.tile(start[groups.own], (len(shared), 1, 1))))
    best = take(ends, [ends["height"].argmax()])
    if not np.isfinite(best["height"]).all() or (len(shared) > 1 and not _is_only_mode(ends, best)):
        return {}
    # The first round finds the noise, by which the second can weigh rivals.
    for count in (_FIRST_STARTS, _STARTS):
        tried = take(best, np.zeros(count + 1, int))
        reach = np.linspace(1, 3 if groups.target.prior.is_pooled else 1, count)[:, None, None]
        tried["own"][1:] = reach * rng.standard_normal((count, *groups.own.shape))
        tried["steps"][1:], tried["damping"][1:] = FORWARD_STEP, 1e-2
        heights = _climb_groups(groups, tried, _GROUP_STEPS)
        for name in ("own", "steps", "damping"):
            best[name] = np.take_along_axis(tried[name], heights.argmax(0)[None, None], 0)
        best = _climb(groups, best)
    is_sure = _are_only_modes(groups, tried, heights) and not _is_rough(groups, best, rng)
    return best if is_sure and groups.are_independent(best["shared"][0], best["own"][0], rng) else {}


def linearised(groups: Groups, at: Searches) -> Linearisation:
    return Linearisation.at(groups, at["shared"], at["own"], at["steps"], at["shared_steps"])


def _searches(shared: Floats, own: Floats) -> Searches:
    return {
        "shared": shared,
        "own": own,
        "steps": np.full(own.shape, FORWARD_STEP),
        "shared_steps": np.full(shared.shape, FORWARD_STEP),
        "damping": np.full((len(own), 1, own.shape[-1]), 1e-2),
        "hessian": np.zeros((*shared.shape, shared.shape[1])),
        "height": np.full(len(own), -np.inf),
    }


def _climb_groups(groups: Groups, at: Searches, count: int) -> Floats:
    """Levenberg-Marquardt, in place, for each start and each group. Returns their log densities."""
    heights, unit = groups.log_densities(at["shared"], at["own"]), np.eye(len(groups.own))[..., None]
    active = np.arange(len(heights))
    for _ in range(count):
        shared, own, steps, damping = (at[name][active] for name in ("shared", "own", "steps", "damping"))
        found = Linearisation.at(groups, shared, own, steps, shared[:, :0])
        curvature, gradient = np.einsum("niig->nig", found.precision), found.gradient - own
        root = inverse_root(found.precision + unit * (damping * curvature.sum(1, keepdims=True))[:, None])
        trial = own + limited(linalg.finite(newton_step(root, gradient)).mT, own.mT).mT
        tried = groups.log_densities(shared, trial)
        is_better = tried > heights[active]
        at["own"][active], heights[active] = np.where(is_better[:, None], trial, own), np.fmax(tried, heights[active])
        at["damping"][active] = np.clip(damping * np.where(is_better, 0.1, 8)[:, None], 1e-12, 1e3)
        at["steps"][active] = _steps(curvature)
        gain = np.sum(gradient * newton_step(inverse_root(found.precision), gradient), 1) / 2
        active = active[(gain > _TOLERANCE).any(1)]
        if not active.size:
            break
    return heights


def _steps(curvatures: Floats) -> Floats:
    return np.maximum(STEP / np.sqrt(curvatures), 1e-10)


def _climb(groups: Groups, at: Searches) -> Searches:
    """Groups and shared unknowns in turn. A search rests while it is beside the best, or cannot catch up."""
    gains, active = np.zeros(len(at["own"])), np.arange(len(at["own"]))
    at = take(at, active) | {"height": np.full(len(active), -np.inf)}
    size = 2**20 // (len(groups.members) * (len(groups.shared) + len(_LENGTHS)))
    for turn in range(_SHARED_STEPS):
        after = in_batches(lambda some: _step(groups, some), size, take(at, active))
        gain = np.abs(np.nan_to_num(after["height"] - at["height"][active], posinf=0, neginf=0))
        gains[active] = (gains[active] / 3 + gain) if turn else 1
        for name, column in after.items():
            at[name][active] = column
        best = take(at, [at["height"].argmax()])
        is_beside = (_squares(at, best) < 4) & (at["height"] < best["height"])
        may_matter = (at["height"] + 50 * gains > best["height"] - NEGLIGIBLE_ESTIMATE) | (turn < 8)
        active = np.flatnonzero((gains > _TOLERANCE) & ~is_beside & may_matter)
        if not active.size:
            break
    return at


def _step(groups: Groups, at: Searches) -> Searches:
    """The groups climb; then what is shared takes a Gauss-Newton step, and carries the groups along."""
    heights = _climb_groups(groups, at, 2)
    if not groups.shared.size:
        return at | {"height": heights.sum(1)}
    shared, steps = at["shared"], at["shared_steps"]
    # Taken to be at their modes, the groups stay where they are if the step is zero.
    sites = Sites.of(groups, shared, at["own"], linearised(groups, at)._replace(gradient=at["own"]))

    def collapsed(points: Floats) -> tuple[Floats, Floats, Floats]:
        normal = take(sites, np.s_[:, None]).conditional(groups, points)
        each, residuals = groups.run(points, normal.mean, True)
        prior = np.concatenate([points, normal.mean.reshape(*points.shape[:2], -1)], -1)
        height = np.fmax((each + normal.log_volumes).sum(-1) - (prior**2).sum(-1) / 2, -np.inf)
        return height, np.concatenate([residuals, prior], -1), normal.mean

    heights, residuals, _ = collapsed(forward_points(shared, steps))
    jacobian = linalg.finite((residuals[:, 1:] - residuals[:, :1]) / steps[..., None])
    hessian = jacobian @ jacobian.mT
    curvature = np.einsum("nii->ni", hessian)
    gradient = linalg.finite((heights[:, 1:] - heights[:, :1]) / steps + steps * curvature / 2)
    moves = damped_steps(hessian, gradient[:, None], curvature.mean(1, keepdims=True) * _DAMPINGS)
    trials = shared[:, None] + _LENGTHS[:, None] * limited(moves, shared[:, None])
    tried, _, own = collapsed(trials)
    chosen: Any = np.arange(len(shared)), np.hstack([heights[:, :1], tried]).argmax(1)
    options = {"shared": (shared, trials), "own": (at["own"], own), "height": (heights[:, 0], tried)}
    moved = {name: np.hstack([old[:, None], new])[chosen] for name, (old, new) in options.items()}
    return at | moved | {"hessian": hessian, "shared_steps": _steps(curvature)}


def _squares(ends: Searches, best: Searches) -> Floats:
    offsets = ends["shared"] - best["shared"]
    return np.vecdot(offsets @ best["hessian"][0], offsets)


def _is_alone(squares: Floats, drops: Floats, is_heavy: np.ndarray) -> bool:
    """Whether many starts (the first axis) ended near the best, and no far one is higher than its slopes explain."""
    is_rival = is_heavy & (squares > _FAR**2) & (drops < squares / 4)
    return bool(not is_rival.any() and ((squares < _FAR**2).sum(0) > _LEAST_HITS).all())


def _is_only_mode(ends: Searches, best: Searches) -> bool:
    drops = best["height"] - ends["height"]
    return _is_alone(_squares(ends, best), drops, drops < NEGLIGIBLE_DENSITY)


def _are_only_modes(groups: Groups, ends: Searches, heights: Floats) -> bool:
    """Whether each group has one mode, from climbs that all share the same values."""
    best = {name: np.take_along_axis(ends[name], heights.argmax(0)[None, None], 0) for name in ("own", "steps")}
    precision = linearised(groups, take(ends, [0]) | best).precision
    offsets, norms = ends["own"] - best["own"], (ends["own"] ** 2).sum(1)
    # A region holds no more mass than its highest likelihood times its prior. A population widens to hold an outlier.
    penalty = len(groups) / 2 * np.log1p(np.maximum(np.sqrt(norms) - 2, 0) ** 2 / len(groups))
    most = heights + norms / 2 - penalty * groups.target.prior.is_pooled
    is_heavy = most > heights.max(0) + Normal(best["own"], inverse_root(precision)).log_volumes - NEGLIGIBLE
    return _is_alone((offsets * linalg.times(precision, offsets)).sum(1), heights.max(0) - heights, is_heavy)


def _is_rough(groups: Groups, best: Searches, rng: Generator) -> bool:
    """Whether the likelihood rises and falls often along some axis, as for a period, whose mode all starts may miss.

    The other engines scan for such modes, but not among very many groups' own unknowns.
    """
    z, levels = groups.z(best["shared"][0], best["own"][0]), np.sort(rng.uniform(-3, 3, _NUM_SCANNED))
    for axes in [*groups.shared[groups.signal, None], *(groups.own if groups.own.size <= MANY_GROUPS else ())]:
        line = np.tile(z, (_NUM_SCANNED, 1))
        line[:, axes] = levels[:, None]
        (each,) = groups.run(line[:, groups.shared], line[:, groups.own])
        rises = np.diff(each.sum(1, keepdims=True) if len(axes) == 1 else each, axis=0).T
        if any(np.count_nonzero(np.diff(np.sign(row[np.abs(row) > 0.01]))) > _MOST_TURNS for row in rises):
            return True
    return False
