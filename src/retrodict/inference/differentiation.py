"""The log likelihood of values in the user's units, with its derivatives, by the best means that a model allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.compiled.likelihood import CompiledLikelihood
from retrodict.compiled.rows import summed_by_name
from retrodict.inference.parts import Linearised
from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.signature import Forward
from retrodict.numerics.differences import adaptive_gradient
from retrodict.numerics.points import NUMBERS_IN_MEMORY
from retrodict.numerics.rows import in_batches, joined, size_of, take
from retrodict.priors.prior import Values

_FIRST_STEP = 2e-4  # Of a difference, in sds of the prior.


@dataclass(frozen=True, eq=False)
class Differentiable:
    """Values have one leading axis of draws. The model is run at every one, whatever `require` says."""

    likelihood: Likelihood
    forward: Forward
    linearised: Callable[[Values], Linearised] | None
    threads: Threads

    @cached_property
    def _compiled(self) -> CompiledLikelihood | None:
        return None if self.likelihood.has_dense_noise else CompiledLikelihood(self.likelihood, self.threads)

    def batch_size(self, with_gradient: bool = False) -> int:
        """How many draws fit in memory. Compiled code keeps only a sum for each block of rows."""
        likelihood, dimension = self.likelihood, self.likelihood.prior.dimension
        answers = sum(probe.size for probe in likelihood.probes) * (1 + with_gradient * dimension)
        scored = likelihood.size // 1000 * (1 + with_gradient * dimension) if self._compiled else likelihood.size
        return NUMBERS_IN_MEMORY // (1 + dimension + answers + scored)

    def log_total(self, values: Values) -> Floats:
        with np.errstate(all="ignore"):
            return self._score(values, self.forward(values, np))

    def model_at(self, values: Values) -> Linearised | None:
        return self.linearised(values) if self.linearised and self.likelihood.probes else None

    def gradient(self, values: Values, model: Linearised | None = None) -> tuple[Floats, Values]:
        """The log likelihood, and its derivative in every unknown. They mean nothing where it is minus infinity."""
        with np.errstate(all="ignore"):
            if not self._compiled or (self.likelihood.probes and not self.linearised):
                points = [self._by_differences(take(values, [draw])) for draw in range(size_of(values))]
                return np.concatenate([total for total, _ in points]), joined(slopes for _, slopes in points)
            model = model or self.model_at(values)
            total, direct, cotangents = self._compiled.gradient(values, model.answers if model else [], size_of(values))
            return total, _chained(values, direct, model, cotangents)

    def residual_gradients(self, point: Values, model: Linearised | None, weights: Floats) -> Values:
        """Of each weighted sum (row, reading) of the residuals at one draw. Any model must have an adjoint."""
        assert self._compiled
        values = {name: np.broadcast_to(x, (len(weights), *x.shape[1:])) for name, x in point.items()}
        answers = [np.repeat(answer, len(weights), axis=0) for answer in (model.answers if model else [])]
        with np.errstate(all="ignore"):
            direct, cotangents = self._compiled.residual_gradient(values, answers, weights)
            return _chained(values, direct, model, cotangents)

    def _score(self, values: Values, answers: list[Floats]) -> Floats:
        if self._compiled:
            return self._compiled.log_total(values, answers, size_of(values))[0]
        return self.likelihood.log_total(values, self.likelihood.predictions(values, answers, size_of(values)))

    def _by_differences(self, point: Values) -> tuple[Floats, Values]:
        """At one draw. A solver's answers come from one solve, so that its choice of steps does not show."""
        prior = self.likelihood.prior
        model = self.linearised(point) if self.linearised else None

        def log_total(table: Floats) -> Floats:
            values, totals = prior.from_table(table), np.full(len(table), -np.inf)
            if (allowed := np.broadcast_to(prior.allowed(values), len(table))).any():
                values = take(values, allowed)
                near = model and [answer[0] for answer in model.near({name: x[None] for name, x in values.items()})]
                totals[allowed] = self._score(values, near) if near else self.log_total(values)
            return totals

        x, steps = prior.as_table(point)[0], np.concatenate([np.empty(0), *self._first_steps(point)])
        total, slopes = adaptive_gradient(lambda table: in_batches(log_total, self.batch_size(), table), x, steps)
        return np.array([total]), prior.from_table(slopes[None])

    def _first_steps(self, point: Values) -> Iterator[Floats]:
        """By the prior's own scale at that place, or outside the prior by the value's size. A count has none."""
        for name in (prior := self.likelihood.prior).unknowns:
            own, x = prior.distribution(name, point), point[name].reshape(1, -1)
            z = own.to_normal(x)
            step = np.abs(own.from_normal(z + _FIRST_STEP) - own.from_normal(z))
            step = np.where((step > 0) & (np.abs(z) < 4), step, _FIRST_STEP * np.where(x, np.abs(x), 1e-3))
            yield step[0] * (np.nan if own.discrete else 1.0)


def _chained(values: Values, direct: Values, model: Linearised | None, cotangents: list[Floats]) -> Values:
    found = summed_by_name([direct, model.pull_back(cotangents)]) if model else direct
    return {name: found[name] if name in found else np.zeros(x.shape) for name, x in values.items()}
