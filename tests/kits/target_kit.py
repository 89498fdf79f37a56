"""Targets, for tests of what lies between a problem and a posterior."""

from dataclasses import dataclass, replace

from retrodict.fitting.exploration import Exploration
from retrodict.fitting.failures import failure_findings
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review
from retrodict.inference.setup import Setup, assemble
from retrodict.inference.target import Target
from retrodict.models.kinds import build_model
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context


@dataclass(frozen=True, eq=False, kw_only=True)
class Ready(Target):
    """A target that remembers where it came from."""

    setup: Setup
    prepared: Prepared
    context: Context

    @property
    def fit(self):
        """The model's own record of this fit."""
        return self.prepared.review.__self__

    def with_predictor(self, **changes):
        return replace(self, predictor=replace(self.predictor, **changes))

    def failures_at(self, z):
        """What a fit would say of the failed runs so far, if these were its draws."""
        found = Exploration(self.prepared, None, Draws(z=z[None], ess=len(z)), Review())
        return failure_findings(found, self, dict(self.context.tally), self.context)[0]


def ready(problem, context=None):
    setup, context = assemble(problem, build_model(problem)), context or Context()
    prepared = setup.model.prepare(setup, {}, context)
    return Ready(**vars(prepared.target), setup=setup, prepared=prepared, context=context)


class Remembering(Checkpoint):
    """Keeps what a killed fit would have left behind at each moment."""

    def __init__(self):
        super().__init__()
        self.moments = []

    def record(self, name, stage):
        super().record(name, stage)
        self.moments.append(dict(self.stages))
