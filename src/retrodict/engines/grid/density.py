"""The posterior density, given predictions from wherever they come. Nothing here runs the model."""

import numpy as np

from retrodict.engines.grid.axes import Axes
from retrodict.language.arrays import Floats
from retrodict.priors.distributions.correlated import Correlated

LADDER = np.array([0, *(sign * 4 / 3.0**power for power in range(7) for sign in (-1, 1))])
"""Moves in `z` that are tried all at once for a noise parameter."""
CLOSE_ENOUGH = 0.05
"""A rise in log density that is not worth another step."""


class GridDensity:
    """Leading axes broadcast throughout. `require` is left out, so that a cell which it cuts still has a peak."""

    def __init__(self, axes: Axes) -> None:
        self.axes, self.prior, self.likelihood = axes, axes.target.prior, axes.target.likelihood
        self._reading_of_term = np.zeros(self.likelihood.num_terms, int)
        start = 0
        for observation, parts in self.likelihood.term_slices.items():
            for part in parts:
                self._reading_of_term[part] = np.arange(start, start + observation.size)
            start += observation.size

    def log_total(self, x: Floats, noise: Floats, predictions: Floats) -> Floats:
        """The log of prior times likelihood."""
        total = self.likelihood.log_total(self.prior.values(self.axes.z(x, noise)), predictions)
        return total + self.log_rest(x, noise, predictions)

    def log_rest(self, x: Floats, noise: Floats, predictions: Floats) -> Floats:
        """All but the readings' part: the prior, and any column that a model appends to add to the score."""
        appended = predictions[..., self.likelihood.num_terms :].sum(-1)
        return self.axes.log_prior(x, noise) - self.prior.log_allowed_mass + appended

    def each(self, x: Floats, noise: Floats, predictions: Floats, *quantities: str) -> list[Floats]:
        """(..., reading) for each quantity of `Likelihood.each`."""
        values = self.prior.values(self.axes.z(x, noise))
        return [self.likelihood.each(quantity, values, predictions) for quantity in quantities]

    def best_noise(self, x: Floats, noise: Floats, predictions: Floats) -> Floats:
        """(cell, noise axis): the noise parameters that suit the predictions best, one at a time from `noise`."""
        noise, moving = noise.copy(), np.arange(len(x))
        for _ in range(12 if noise.size else 0):
            gain = np.zeros(len(moving))
            for axis, unit in enumerate(np.eye(noise.shape[1])):
                trials = noise[moving, None] + LADDER[:, None] * unit
                scores = self.log_total(x[moving, None], trials, predictions[moving, None])
                noise[moving, axis] += LADDER[scores.argmax(1)]
                gain += scores.max(1) - scores[:, 0]
            moving = moving[gain > 10 * CLOSE_ENOUGH]
            if not len(moving):
                break
        return noise

    def ideal(self, x: Floats, noise: Floats, predictions: Floats, step: Floats) -> Floats:
        """(cell, term): the predictions that would match every reading, by a secant of length `step`."""
        values = self.prior.values(self.axes.z(x, noise))
        trials = np.stack([predictions, predictions + step])
        ratios = []
        for observation, spec in self.likelihood.noise(values, trials).items():
            alone = spec.inner if isinstance(spec, Correlated) else spec
            residual = alone.residual(observation.observed) * spec.scale
            residual, centre = (np.broadcast_to(a, (2, len(x), observation.size)) for a in (residual, spec.centre))
            ratios.append(residual[0] / (centre[1] - centre[0]))
        reading = np.pad(self._reading_of_term, (0, step.shape[1] - len(self._reading_of_term)))
        move = np.concatenate(ratios, axis=-1)[:, reading] * step
        return predictions + np.where(np.isfinite(move), move, 0.0)
