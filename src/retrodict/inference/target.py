"""The posterior as engines see it: a standard normal prior on `z`, times a likelihood."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retrodict.inference.parts import Gradient, HiddenState, Latent, Predictor, Refinable, RunSource, Widening
from retrodict.language.arrays import Array, Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.numerics.rows import in_batches, size_of
from retrodict.priors.prior import Prior, Values


@dataclass(frozen=True, eq=False)
class Target:
    """`z` is (draw, axis): the prior's axes, then any latent ones. A part that is None is something it cannot do.

    The log likelihood comes in two stages. `predict` runs the model and depends on `model_axes` alone; `score` is
    cheap. A failed run predicts NaN and scores minus infinity.
    """

    prior: Prior
    likelihood: Likelihood
    predictor: Predictor
    gradient: Gradient | None = None
    start: Mode | None = None
    """The only mode, if the model has already searched for them."""
    latent: Latent | None = None
    hidden: HiddenState | None = None
    runs: RunSource | None = None
    widening: Widening | None = None
    refinable: Refinable | None = None

    @property
    def dimension(self) -> int:
        return self.prior.dimension + (len(self.latent.groups) if self.latent else 0)

    @property
    def model_axes(self) -> np.ndarray:
        return np.arange(self.prior.dimension) if self.predictor.has_correction else self.likelihood.model_axes

    def predict(self, z: Floats, values: Values | None = None) -> Floats:
        """(draw, term). Each row counts as one model run. The `values` of `z`, if they are at hand, can save time."""
        if values and self.predictor.forward and self.likelihood.probes:
            predictions = self.likelihood.run(self.predictor.forward, values, count=len(z))
        else:
            predictions = self.predictor.function(z)
        self.predictor.count(np.asarray(np.isnan(predictions).any(-1)))
        return predictions

    def score(self, z: Array, predictions: Array, values: Values | None = None) -> Floats:
        """The log likelihood. The leading axes of `z` and `predictions` may be any that broadcast."""
        total = self._score(z, predictions, values or self.prior.values(z))
        if not (widening := self.widening):
            return total
        at_best = z.copy()
        at_best[..., self.model_axes] = widening.z[self.model_axes]
        of_best = self._score(at_best, widening.predictions, self.prior.values(at_best))
        return widening.share * total + (1 - widening.share) * of_best

    def _score(self, z: Array, predictions: Array, values: Values) -> Floats:
        total = self.likelihood.log_total(values, predictions) - self.prior.log_allowed_mass
        if self.predictor.has_correction:
            total = np.fmax(total + predictions[..., -1], -np.inf)
        return np.where(self.prior.allowed(values), total, -np.inf) + np.zeros(z.shape[:-1])

    def log_posterior(self, z: Floats, predictions: Floats | None = None) -> Floats:
        """Up to the evidence. Without `predictions`, the model is run."""
        log_likelihood = self.log_likelihood(z) if predictions is None else self.score(z, predictions)
        return np.fmax(log_likelihood + log_standard_normal(z), -np.inf)

    def residuals(self, z: Array, predictions: Array) -> Floats:
        """(..., reading), in units of the noise at `z`. With normal noise, least squares of these is exact."""
        residuals = self.likelihood.each("residual", self.prior.values(z), predictions)
        return residuals * self.widening.share**0.5 if self.widening else residuals

    def allowed(self, z: Floats) -> np.ndarray:
        """(draw,): where `require` holds. The model is not to be run elsewhere."""
        holds = self.prior.allowed(self.prior.values(z)) if self.prior.requirements else True
        return np.broadcast_to(holds, len(z))

    def log_likelihood(self, z: Floats) -> Floats:
        """(draw,), for any number of draws, in bounded memory."""
        result, allowed = np.full(len(z), -np.inf), self.allowed(z)
        if allowed.any():
            result[allowed] = (self.predictor.log_likelihood or partial(self.in_batches, self._staged))(z[allowed])
        return result

    def _staged(self, z: Floats) -> Floats:
        values = self.prior.values(z)
        return self.score(z, self.predict(z, values), values)

    def in_batches(self, compute: Callable[..., Array], *draws: Floats | Values) -> Array:
        """Apply `compute` to so few draws at a time that their predictions fit in memory, and join the results."""
        size = max(1, self.predictor.batch_size // max(self.likelihood.size, 1))
        if self.predictor.num_threads == 1 or size_of(draws[0]) <= 3 * size:
            return in_batches(compute, size, *draws)
        with ThreadPoolExecutor(self.predictor.num_threads) as pool:
            return in_batches(compute, size, *draws, each=pool.map)

    def emulated(
        self, function: Callable[[Floats], Floats], batch_size: int | None = None, *, shows_failures: bool = False
    ) -> "Target":
        """With a cheap stand-in for the model, whose calls are not counted as runs."""
        stand_in = Predictor(
            function,
            batch_size=batch_size or self.predictor.batch_size,
            has_correction=self.predictor.has_correction,
            is_local=True,
            shows_failures=shows_failures,
        )
        return replace(self, predictor=stand_in, gradient=None)


def completed(target: Target, z: Floats, rng: np.random.Generator) -> Values:
    """The values of posterior draws, with any hidden state drawn given `z`."""
    return target.prior.values(z) | (target.hidden.draw(z, rng) if target.hidden else {})


def fitted(target: Target, z: Floats, values: Values) -> Floats:
    """The likelihood's predictions (draw, term) at completed draws."""
    return target.in_batches(target.hidden.predict, values) if target.hidden else target.in_batches(target.predict, z)


def reported(target: Target, z: Floats, values: Values) -> dict[str, Floats]:
    """Each quantity in the summary, (draw,), at completed draws: parameters, then derived quantities."""
    likelihood = target.likelihood
    if not likelihood.derived_needs_model:
        return target.prior.reported(values) | likelihood.derived(values, None, len(z))

    def derive(z: Floats, values: Values) -> dict[str, Floats]:
        return likelihood.derived(values, fitted(target, z, values), len(z))

    return target.prior.reported(values) | target.in_batches(derive, z, values)
