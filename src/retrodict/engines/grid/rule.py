"""bayesim's rule for the error of a coarse grid: add the model's uncertainty to each reading's sd."""

from collections.abc import Sequence

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.priors.distributions.continuous import LogNormal, Symmetric


def check_noise(target: Target) -> None:
    for observation in target.likelihood.observations:
        spec = observation.spec
        if not issubclass(spec.family, Symmetric | LogNormal) or len(spec.nodes) > len(spec.family.arguments):
            raise ProblemError(
                f"[engine] model_error widens an sd, which the noise of {observation.name} does not allow. Remove it, "
                "or use normal, lognormal, student_t or laplace noise without limits or correlation."
            )


def largest_changes(predictions: Floats, shape: Sequence[int]) -> Floats:
    """(cell, term): the largest change from each cell to one that shares a face with it, leaving out failed runs."""
    grid = predictions.reshape(*shape, -1)
    largest = np.zeros_like(grid)
    for axis in range(len(shape)):
        with np.errstate(invalid="ignore"):
            steps, along = np.abs(np.diff(np.moveaxis(grid, axis, 0), axis=0)), np.moveaxis(largest, axis, 0)
        for side in (along[:-1], along[1:]):
            np.fmax(side, steps, out=side)
    return largest.reshape(predictions.shape)


def widened_score(target: Target, z: Floats, predictions: Floats, errors: Floats) -> Floats:
    """`Target.score` with each sd increased by what `errors` in the predictions do to that reading's centre."""
    likelihood, values = target.likelihood, target.prior.values(z)
    total = np.zeros(z.shape[:-1]) - target.prior.log_allowed_mass
    with np.errstate(all="ignore"):
        specs, shifted = likelihood.noise(values, predictions), likelihood.noise(values, predictions + errors)
        for observation, spec, moved in zip(likelihood.observations, specs, shifted, strict=True):
            wider = type(spec)(np, *spec.args[:-1], spec.args[-1] + np.abs(moved.centre - spec.centre))
            total = total + wider.log_total(observation.observed)
    return np.where(target.prior.allowed(values) & (total < np.inf), total, -np.inf)
