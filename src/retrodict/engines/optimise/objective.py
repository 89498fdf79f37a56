"""The function that is maximised, the log likelihood plus a log prior, and how many calls of it can be afforded."""

from collections.abc import Callable

import numpy as np

from retrodict.inference.costs import draw_seconds
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.points import NUMBERS_IN_MEMORY


class Objective:
    """Axes are of three kinds. `signal` axes move the predicted readings, and `noise` axes only their noise.

    The rest stay where they start: those of counts, which have no gradient, and the one that is `held`.
    """

    def __init__(
        self, target: Target, log_prior: Callable[[Floats], Floats] = log_standard_normal, held: int | None = None
    ) -> None:
        self.target, self.log_prior = target, log_prior
        prior, every = target.prior, np.arange(target.dimension)
        self.prior_precision = np.ones(target.dimension)
        """The diagonal of the Hessian of minus `log_prior`."""
        costly = np.isin(every, target.model_axes)
        signals = [node for observation in target.likelihood.observations for node in observation.spec.signal]
        moves_signal = costly | np.isin(every, prior.axes(symbols_in(*signals)))
        smooth = every != held
        for unknown in prior.unknowns.values():
            smooth[unknown.axes] &= not (unknown.spec and unknown.spec.family.discrete)
        self.signal, self.noise = every[smooth & moves_signal], every[smooth & ~moves_signal]
        self.costly = costly[self.signal]
        """Which of the signal axes need a model run."""
        self._width = target.likelihood.num_terms + target.predictor.has_correction

    def predict(self, z: Floats) -> Floats:
        """(..., term). NaN, without a run, where `require` fails."""
        target, flat = self.target, z.reshape(int(np.prod(z.shape[:-1])), z.shape[-1])
        predictions = np.full((len(flat), self._width), np.nan)
        if (allowed := target.allowed(flat)).any():
            predictions[allowed] = target.in_batches(target.predict, flat[allowed])
        return predictions.reshape(*z.shape[:-1], self._width)

    def predict_around(self, z: Floats) -> Floats:
        """As `predict`, for sets (set, point, axis) that lie close to their first points. One solve may serve a set."""
        target, likelihood, flat = self.target, self.target.likelihood, z.reshape(-1, z.shape[-1])
        allowed = target.allowed(flat).reshape(z.shape[:-1])
        if not target.predictor.linearised or not allowed[:, 0].all():
            return self.predict(z)
        with np.errstate(all="ignore"):
            answers = target.predictor.linearised(target.prior.values(z[:, 0])).near(target.prior.values(z))
            answers = [answer.reshape(len(flat), -1) for answer in answers]
            predictions = likelihood.predictions(target.prior.values(flat), answers, len(flat))
        target.predictor.count(np.isnan(predictions).any(-1)[allowed.ravel()])
        predictions = np.where(allowed[..., None], predictions.reshape(*allowed.shape, -1), np.nan)
        # Sensitivities can fail where the states do not. Left with no curvature, that point would outweigh all others.
        if (failed := np.isnan(predictions[:, 0]).any(-1)).any():
            predictions[failed] = self.predict(z[failed])
        return predictions

    def score(self, z: Floats, predictions: Floats) -> Floats:
        """The log density, given the predictions at `z`."""
        total = self.target.score(z, predictions) + self.log_prior(z)
        return np.where(total < np.inf, total, -np.inf)

    def log_density(self, z: Floats) -> Floats:
        """(draw,), in bounded memory."""
        total = self.target.log_likelihood(z) + self.log_prior(z)
        return np.where(total < np.inf, total, -np.inf)

    def batch_size(self, points_each: int) -> int:
        """How many sets of so many points have predictions that fit in memory."""
        return max(NUMBERS_IN_MEMORY // (points_each * max(self._width, self.target.dimension, 1)), 1)


def affordable(target: Target, seconds: float, least: int, most: int) -> int:
    """How many draws take about that long, within limits."""
    return int(min(max(seconds / draw_seconds(target), least), most))
