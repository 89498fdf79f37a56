"""The model when there is no `[model]`: the formula stands in `observe` or `[define]`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.core.context import Context
from retrodict.core.devices import gpu_for
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.prior import Values, take
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.language.arrays import Array, Floats, Namespace


class Formula(Model):
    """It has no outputs, since the likelihood computes expressions itself."""

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        return lambda values, xp: []

    def target(self, setup: Setup, context: Context) -> Target:
        target = FormulaTarget(setup, context)
        return CompiledTarget(setup, context) if target.is_large or target.gpu else target


class FormulaTarget(Target):
    threaded = True
    batch_size = 2**16  # Small enough for the processor's cache.

    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context)
        self.traceable, self.gpu = not setup.prior.discrete, gpu_for(self.is_large)


class CompiledTarget(FormulaTarget):
    """Compiled, a draw is one pass over the readings. For a long table that repays the import of JAX even on a CPU."""

    threaded = False

    def predict(self, z: Floats) -> Floats:
        values = self.prior.values(z)
        rows = [self._predictions(take(values, [draw]))[0] for draw in range(len(z))]
        predictions = np.concatenate([np.empty((0, self.likelihood.num_terms)), *rows])
        self.count_runs(np.isnan(predictions).any(-1))
        return predictions

    def allowed_log_likelihood(self, z: Floats) -> Floats:
        """The predictions never leave the device."""
        if self.is_emulated:
            return super().allowed_log_likelihood(z)
        values = self.prior.values(z)
        totals, failed = np.hstack([self._total_and_failure(take(values, [draw])) for draw in range(len(z))])
        self.count_runs(failed)
        return totals - self.prior.log_allowed_mass

    @cached_property
    def _predictions(self) -> Callable[[Values], list[Array]]:
        return self._compiled(lambda values, xp: self.run(values, 1, xp))

    @cached_property
    def _total_and_failure(self) -> Callable[[Values], list[Array]]:
        def compute(values: Values, xp: Namespace) -> tuple[Array, Array]:
            predictions = self.run(values, 1, xp)
            return self.likelihood.log_total(values, predictions, xp), xp.isnan(predictions).any(-1)

        return self._compiled(compute)

    def _compiled(self, of_one_draw: Callable[[Values, Namespace], Any]) -> Callable[[Values], list[Array]]:
        import jax.numpy as xp

        from retrodict.core.compiling.compiled import Compiled

        example = self.prior.values(np.zeros((1, self.dimension)))
        return Compiled(lambda values: of_one_draw(values, xp), example, gpu=self.gpu)
