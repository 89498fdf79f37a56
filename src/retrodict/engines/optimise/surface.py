"""The function that is climbed: the log likelihood plus a log prior."""

from collections.abc import Callable

import numpy as np

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in
from retrodict.numerics.modes import log_standard_normal

NUMBERS_IN_MEMORY = 2**21


class Surface:
    """Axes are of three kinds. `signal` axes move the predicted readings, and `scatter` axes only their noise.

    The rest stay where they start: those of counts, which have no slope, and the one that is `held`.
    """

    def __init__(
        self, target: Target, log_prior: Callable[[Floats], Floats] = log_standard_normal, held: int | None = None
    ) -> None:
        self.target, self.log_prior = target, log_prior
        prior, every = target.prior, np.arange(target.dimension)
        self.stiffness = np.ones(target.dimension)
        """How sharply the log prior curves along each axis."""
        costly = np.isin(every, target.model_axes)
        signals = [node for observation in target.likelihood.observations for node in observation.spec.signal]
        moves_signal = costly | np.isin(every, prior.axes(symbols_in(*signals)))
        smooth = every != held
        for unknown in prior.unknowns.values():
            smooth[unknown.axes] &= not (unknown.spec and unknown.spec.family.discrete)
        self.signal, self.scatter = every[smooth & moves_signal], every[smooth & ~moves_signal]
        self.costly = costly[self.signal]
        """Which of the signal axes need a model run."""
        self._width = target.likelihood.num_terms

    def predict(self, z: Floats) -> Floats:
        """(..., term). NaN, without a run, where `require` fails."""
        target, flat = self.target, z.reshape(int(np.prod(z.shape[:-1])), z.shape[-1])
        allowed = target.allowed(flat)
        if not allowed.any():
            return np.full((*z.shape[:-1], self._width), np.nan)
        predictions = target.in_batches(target.predict, flat[allowed])
        self._width = predictions.shape[-1]
        if not allowed.all():
            predictions, some = np.full((len(flat), self._width), np.nan), predictions
            predictions[allowed] = some
        return predictions.reshape(*z.shape[:-1], self._width)

    def height(self, z: Floats, predictions: Floats) -> Floats:
        total = self.target.score(z, predictions) + self.log_prior(z)
        return np.where(total < np.inf, total, -np.inf)

    def height_at(self, z: Floats) -> Floats:
        """(draw,), in bounded memory."""
        total = self.target.log_likelihood(z) + self.log_prior(z)
        return np.where(total < np.inf, total, -np.inf)

    def groups(self, index: np.ndarray, points_each: int) -> list[np.ndarray]:
        """Split `index` so that the predictions at so many points for each member fit in memory."""
        size = max(NUMBERS_IN_MEMORY // (points_each * max(self._width, self.target.dimension, 1)), 1)
        return [index[start : start + size] for start in range(0, len(index), size)]
