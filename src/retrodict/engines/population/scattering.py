"""Points all along the ridges through the modes, by randomised maximum likelihood (Oliver, He and Reynolds 1996).

Each search fits the readings plus fresh noise, under a prior that is centred on a draw of its own. That drags it along
a thin ridge far sooner than a chain would diffuse there. The points are only starts for chains, and not draws.
"""

from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.objective import Objective
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import LevenbergMarquardt, Searches, damped_steps, limited, new_searches
from retrodict.numerics.linalg import finite, matvec
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_STEPS, NUM_CORRECTIONS = 60, 3
"""Of each search; and of each step, to bend it back into the ridge."""
MAX_READINGS = 4000  # Each search keeps noise of its own for each.
_DIFFERENCE, _LEAST_GAIN = 1e-6, 0.01


def scattered(objective: Objective, context: Context, z: Floats, budget: int) -> Floats:
    """From each of `z`, in at most `budget` runs."""
    axes = np.r_[objective.signal, objective.noise]
    max_steps = min(budget // (len(z) * (len(axes) + NUM_CORRECTIONS + 2)), MAX_STEPS)
    if not (len(axes) and max_steps and 0 < objective.target.likelihood.num_readings <= MAX_READINGS):
        return z
    method = LevenbergMarquardt(max_steps=max_steps, min_gain=_LEAST_GAIN, patience=4, decrease=3, increase=4)

    def start(rng: Generator) -> State:
        scales = _scales(objective.target, z, objective.predict(z))
        own = {
            "centre": rng.standard_normal((len(z), len(axes))),
            "noise": rng.standard_normal((len(z), 2 * scales.shape[1])),
        }
        return new_searches(np.full(len(z), -np.inf), 1.0, z=z, scales=scales, **own)

    def step(searches: Searches, rng: Generator) -> Searches:
        searches = method.step(
            searches, partial(_propose, objective, axes), batch_size=objective.batch_size(4 * len(axes))
        )
        context.progress("Following ridges", int((~searches["active"]).sum()), len(z))
        return searches if searches["active"].any() else {"done": True, "z": searches["z"]}

    return context.iterate("scattering", start, step)["z"]


def _scales(target: Target, z: Floats, predictions: Floats) -> Floats:
    """(..., reading): of the noise."""
    with np.errstate(all="ignore"):
        noises = target.likelihood.noise(target.prior.values(z), predictions)
        return np.concatenate([np.broadcast_to(x.scale, (*z.shape[:-1], o.size)) for o, x in noises.items()], axis=-1)


def _residuals(target: Target, z: Floats, predictions: Floats, first_scales: Floats) -> Floats:
    """In units of the first noise, which could otherwise grow to hide a misfit; then those that hold the noise to it.

    Their squares give the Fisher information of a normal distribution's mean and sd.
    """
    ratios = _scales(target, z, predictions) / first_scales
    return np.concatenate([target.residuals(z, predictions) * ratios, 2**0.5 * np.log(ratios)], axis=-1)


def _propose(objective: Objective, axes: np.ndarray, batch: Searches) -> dict[str, Floats]:
    target, z, noise, dampings = objective.target, batch["z"], batch["noise"], batch["damping"][:, None]

    def log_density(points: Floats, residuals: Floats) -> Floats:
        squares = ((residuals - noise) ** 2).sum(1) + ((points[:, axes] - batch["centre"]) ** 2).sum(1)
        return np.fmax(-squares / 2, -np.inf)

    around = z[:, None] + _DIFFERENCE * np.vstack([np.zeros(z.shape[1]), np.eye(z.shape[1])[axes]])
    residuals = _residuals(target, around, objective.predict_around(around), batch["scales"][:, None])
    jacobian, residuals = finite((residuals[:, 1:] - residuals[:, :1]) / _DIFFERENCE), residuals[:, 0]
    hessian = jacobian @ jacobian.mT + np.eye(len(axes))
    batch["log_density"] = log_density(z, residuals)

    def solved(gradient: Floats) -> Floats:
        return finite(damped_steps(hessian, finite(gradient)[:, None], dampings)[:, 0])

    step = limited(solved(matvec(jacobian, noise - residuals) + batch["centre"] - z[:, axes]))
    aim, best, highest, trial = residuals + matvec(jacobian.mT, step), z.copy(), np.full(len(z), -np.inf), z.copy()
    for _ in range(NUM_CORRECTIONS + 1):
        trial[:, axes] += step
        found = _residuals(target, trial, objective.predict(trial), batch["scales"])
        is_better = (height := log_density(trial, found)) > highest
        best[is_better], highest[is_better] = trial[is_better], height[is_better]
        step = limited(solved(matvec(jacobian, aim - found)))
    return {"z": best[:, None], "log_density": highest[:, None], "damping": dampings.copy()}
