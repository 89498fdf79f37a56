"""The model when there is no `[model]`: the formula stands in `observe` or `[define]`."""

from collections.abc import Sequence

from retrodict.core.context import Context
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.setup import Setup
from retrodict.core.target import Target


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
        self.traceable = not setup.prior.discrete
