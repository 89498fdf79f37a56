"""The model when there is no `[model]`: the formula stands in `observe` or `[define]`."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from retrodict.core.context import Context
from retrodict.core.devices import gpu_for
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.prior import Values, take
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.language.arrays import Array, Floats

MANY_TERMS = 400_000
"""From here on, compiling repays the import of JAX even on the CPU."""


class Formula(Model):
    """It has no outputs, since the likelihood computes expressions itself."""

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        return lambda values, xp: []

    def target(self, setup: Setup, context: Context) -> Target:
        return FormulaTarget(setup, context)


class FormulaTarget(Target):
    threaded = True
    batch_size = 2**16  # Small enough for the processor's cache.

    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context)
        self.traceable, self.gpu = not setup.prior.discrete, gpu_for(self.is_large)

    def allowed_log_likelihood(self, z: Floats) -> Floats:
        """Compiled, a draw is one pass over the readings, and on a GPU they never leave it."""
        if self.is_emulated or not (self.gpu or self.likelihood.num_terms >= MANY_TERMS):
            return super().allowed_log_likelihood(z)
        values = self.prior.values(z)
        totals, failed = np.hstack([self._compiled(take(values, [draw])) for draw in range(len(z))])
        self.count_runs(failed)
        return totals - self.prior.log_allowed_mass

    @cached_property
    def _compiled(self) -> Callable[[Values], list[Array]]:
        import jax.numpy as xp

        from retrodict.core.compiling.compiled import Compiled

        def total_and_failure(values: Values) -> tuple[Array, Array]:
            predictions = self.run(values, 1, xp)
            return self.likelihood.log_total(values, predictions, xp), xp.isnan(predictions).any(-1)

        return Compiled(total_and_failure, self.prior.values(np.zeros((1, self.dimension))), gpu=self.gpu)
