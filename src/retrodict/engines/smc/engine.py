"""The engine for any model that is cheap to run."""

from dataclasses import dataclass

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.target import Target
from retrodict.engines.modes.effort import affordable
from retrodict.engines.modes.search import survey
from retrodict.engines.smc.importance import ImportanceSampler
from retrodict.engines.smc.mixture import Mixture


@dataclass(frozen=True, kw_only=True)
class Smc:
    """Find the modes, then weigh draws from a mixture fitted to them. Needs no gradients."""

    def run(self, target: Target, context: Context) -> Draws:
        context = context.within("smc")
        found = survey(target, context)
        goal = affordable(target, 2.0, int(1.2 * context.ess), int(2.3 * context.ess))
        budget = affordable(target, 30.0, 30 * goal, 150 * goal)
        sampler = ImportanceSampler(target=target, context=context, goal=goal, budget=budget)
        outcome, _ = sampler.run(Mixture.of_modes(found.modes))
        return Draws(
            z=outcome.z[None],
            ess=outcome.ess,
            converged=not outcome.fault,
            log_evidence=outcome.log_evidence,
            log_evidence_error=outcome.log_evidence_error,
            findings=[Finding("not_converged", f"Sampling failed: {outcome.fault}.")] if outcome.fault else [],
            details=outcome.details,
        )
