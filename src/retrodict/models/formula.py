"""The model when there is no `[model]`: the formula stands in `observe` or `[define]`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from retrodict.inference.model import Model, Prepared, Scope
from retrodict.inference.parts import LARGE_DRAW, Gradient, Predictor, traced_in_z
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.signature import Forward, Probe
from retrodict.numerics.rows import in_batches, take
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context
from retrodict.runtime.devices import Gpu, gpu_for
from retrodict.runtime.serialisation import State

_BATCH_SIZE = 2**16
"""Small enough for the processor's cache."""
_COMPILED_BATCH = 2**28
"""Readings scored in one call of compiled code, between reports of progress."""
_WORTH_COMPILING = 20_000
"""Operations in a draw. With fewer, NumPy scores a fit's draws in the time that loading the compiler would take."""
_WORTH_SUMMING = 1000
"""Readings. With fewer, compiling the normal equations takes longer than the search saves by them."""


class Formula(Model):
    """It has no outputs, since the likelihood computes expressions itself."""

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        return _no_outputs

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        likelihood, is_large = scope.likelihood, scope.likelihood.num_terms >= LARGE_DRAW
        if gpu := gpu_for(is_large):
            gradient = Gradient.of(_no_outputs, likelihood, is_large)
            return Prepared(Target(scope.prior, likelihood, _on_gpu(likelihood, gpu, context), gradient))
        if likelihood.compilable_operations >= _WORTH_COMPILING:
            predictor = _compiled(likelihood, context)
        else:
            predictor = Predictor.of(
                _no_outputs, likelihood, context, batch_size=_BATCH_SIZE, num_threads=context.workers
            )
        return Prepared(
            Target(scope.prior, likelihood, predictor, None if scope.prior.discrete else _gradient(likelihood))
        )


def _no_outputs(values: Values, xp: Namespace) -> list[Array]:
    return []


def _gradient(likelihood: Likelihood) -> Gradient:
    def log_total(values: Values, xp: Namespace) -> Array:
        return chosen()(values, xp)

    @cache
    def chosen() -> Callable[[Values, Namespace], Array]:
        from retrodict.inference.formula_gradient import traced_log_total

        return traced_log_total(likelihood)

    return Gradient.by_jax(traced_in_z(log_total, likelihood.prior), is_large=False)


def _compiled(likelihood: Likelihood, context: Context) -> Predictor:
    """A draw is one pass over the readings, which stores no prediction."""
    from retrodict.compiled.kernel import Threads
    from retrodict.compiled.likelihood import CompiledLikelihood
    from retrodict.compiled.normal_equations import CompiledLeastSquares

    prior, compiled = likelihood.prior, CompiledLikelihood(likelihood, Threads(context.workers, context.stop))

    def predict(z: Floats) -> Floats:
        return compiled.predictions(prior.values(z), [], len(z))

    def log_likelihood(z: Floats) -> Floats:
        totals, failed = compiled.log_total(prior.values(z), [], len(z))
        context.count_runs(failed)
        return totals - prior.log_allowed_mass

    is_long = likelihood.num_readings >= _WORTH_SUMMING and CompiledLeastSquares.serves(likelihood)
    return Predictor(
        predict,
        context.count_runs,
        batch_size=_BATCH_SIZE,
        num_threads=context.workers if likelihood.num_terms < _BATCH_SIZE else 1,  # A longer draw is shared out itself.
        log_likelihood=partial(in_batches, log_likelihood, _COMPILED_BATCH // likelihood.num_terms),
        forward=_no_outputs,
        least_squares=CompiledLeastSquares(compiled, prior) if is_long else None,
    )


def _on_gpu(likelihood: Likelihood, gpu: Gpu, context: Context) -> Predictor:
    prior = likelihood.prior

    @cache
    def compiled(of_one_draw: Callable[[Values, Namespace], Any]) -> Callable[[Values], list[Array]]:
        import jax.numpy as xp

        from retrodict.runtime.compilation import Compiled

        return Compiled(lambda values: of_one_draw(values, xp), prior.values(np.zeros((1, prior.dimension))), gpu=gpu)

    def each_draw(of_one_draw: Callable[[Values, Namespace], Any], z: Floats) -> list[list[Array]]:
        values = prior.values(z)
        return [compiled(of_one_draw)(take(values, [draw])) for draw in range(len(z))]

    def predictions(values: Values, xp: Namespace) -> Array:
        return likelihood.run(_no_outputs, values, xp)

    def total_and_failure(values: Values, xp: Namespace) -> tuple[Array, Array]:
        """The predictions never leave the device."""
        found = predictions(values, xp)
        return likelihood.log_total(values, found, xp), xp.isnan(found).any(-1)

    def predict(z: Floats) -> Floats:
        return np.concatenate([np.empty((0, likelihood.num_terms)), *(row for (row,) in each_draw(predictions, z))])

    def log_likelihood(z: Floats) -> Floats:
        totals, failed = np.hstack(each_draw(total_and_failure, z))
        context.count_runs(failed)
        return totals - prior.log_allowed_mass

    return Predictor(predict, context.count_runs, batch_size=_BATCH_SIZE, log_likelihood=log_likelihood, gpu=gpu)
