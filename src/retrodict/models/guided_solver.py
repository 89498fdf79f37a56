"""The solver, started from a B-PINN's fit where shooting from the prior fails.

In chaos the likelihood of a solved trajectory is a needle among countless false peaks. A network is held to the
readings all along the domain, so its likelihood is smooth, and leads to the needle (Ramsay et al. 2007).
"""

import pkgutil
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.errors import Finding
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review, Scope
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.models.equations.goodness_of_fit import GoodnessOfFit
from retrodict.models.equations.system import System
from retrodict.models.solver.model import Solver
from retrodict.numerics.linalg import inverse
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE, Mode, log_standard_normal
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_STATES, MAX_UNKNOWNS = 12, 20  # Beyond these, a network's fit would cost many times the solver's.
NUM_DRAWS = 48  # From the prior, to look for chaos; and from the posterior, of which the best stands for the fit.
NUDGE, UPSET, LEAST_UPSET = 1e-3, 0.3, 3
"""In chaos, a step of the first size in `z` moves a trajectory by the second share of its range, at so many draws."""
# Imported only when needed, since most fits never are guided.
_ESTIMATE = "retrodict.models.bpinn.last_layer.estimate:oscillating_estimate"
_SHOOT = "retrodict.models.shooting:shoot"
_GUIDED = Finding("method", "Shooting from the prior fails here, so the solver started from a B-PINN's fit.")
_SEVERAL = Finding(
    "not_converged", "A B-PINN finds several modes, and the draws are of one. Choose with `require` or the priors."
)
_LOST = Finding(
    "not_converged",
    "A B-PINN follows the readings, but no solved trajectory does: it is too sensitive, as in long chaos. The numbers "
    "are the network's rough estimate. Fit a shorter stretch of the readings.",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class GuidedSolver(Solver):
    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        prepared, times = super().prepare(scope, state, context), self._times(scope)
        if times is None or context.max_runs:
            return prepared
        guide = _Guide(self.system, scope, times, context)
        with np.errstate(all="ignore"):
            if _is_chaotic(_uncounted(prepared.target)) and guide.found and guide.found["fits"]:
                return guide.started(prepared)

        def review(draws: Draws, context: Context) -> Review | Prepared:
            with np.errstate(all="ignore"):
                is_beaten = guide.beats(_uncounted(prepared.target), draws)
            return guide.started(prepared) if is_beaten else prepared.review(draws, context)

        return replace(prepared, review=review)

    def _times(self, scope: Scope) -> Floats | None:
        """Of each reading, if this is a small system of ODEs with unknowns in it."""
        name, *others = self.system.coordinates
        tables = [observation.row_set.columns for observation in scope.likelihood.observations]
        if others or self.system.only_solver or any(probe.timing for probe in scope.likelihood.probes):
            return None
        if len(self.system.states) > MAX_STATES or scope.prior.dimension > MAX_UNKNOWNS:
            return None
        has_unknowns = len(scope.likelihood.model_axes) and not scope.prior.discrete
        if not (has_unknowns and tables and all(name in table for table in tables)):
            return None
        return times if np.isfinite(times := np.concatenate([table[name] for table in tables])).all() else None


@dataclass(frozen=True)
class _Guide:
    system: System
    scope: Scope
    times: Floats
    context: Context

    @cached_property
    def found(self) -> State:
        estimate = pkgutil.resolve_name(_ESTIMATE)
        return self.context.once("guide", lambda _: estimate(self.system, self.scope, self.context))

    def beats(self, target: Target, draws: Draws) -> bool:
        """The network is asked only if the draws leave a doubt."""
        z = draws.some(NUM_DRAWS)
        levels = target.log_posterior(z)
        best = z[np.argmax(levels)][None]
        goodness = GoodnessOfFit.of(target.likelihood, target.prior.values(best), target.predict(best))
        is_doubtful = goodness.exceeds_noise if len(target.model_axes) == target.dimension else goodness.is_doubtful
        if not ((is_doubtful or draws.has_unresolved_modes) and self.found):
            return False
        if goodness.has_failed and self.found["fits"] and self._falls_short(target, best):
            return True
        return bool(self._mode(target).log_density > levels.max() + NEGLIGIBLE)

    def started(self, prepared: Prepared) -> Prepared:
        """Each finer solver has a mode of its own, since chaos magnifies the change."""
        target = _uncounted(prepared.target)
        start = self._mode(target)
        if self._falls_short(target, start.z[None]):
            return self._from_network(prepared)

        def review(draws: Draws, context: Context) -> Review | Prepared:
            if isinstance(outcome := prepared.review(draws, context), Prepared):
                return self.started(outcome)
            return replace(outcome, findings=[_GUIDED if self.found["is_only_mode"] else _SEVERAL, *outcome.findings])

        return replace(prepared, target=replace(prepared.target, start=start), review=review)

    @np.errstate(all="ignore")
    def _mode(self, target: Target) -> Mode:
        return pkgutil.resolve_name(_SHOOT)(target, Mode(**self.found["mode"]), self.times)

    def _falls_short(self, target: Target, z: Floats) -> bool:
        return not target.log_likelihood(z)[0] > self.found["log_likelihood"] - NEGLIGIBLE_ESTIMATE

    def _from_network(self, prepared: Prepared) -> Prepared:
        """The network's Laplace approximation stands in, since an engine would search for the needle in vain."""
        estimate = Mode(**self.found["mode"])

        def log_likelihood(z: Floats) -> Floats:
            whitened = (z - estimate.z) @ inverse(estimate.root).T
            return log_standard_normal(whitened) - log_standard_normal(z)

        predictor = replace(prepared.target.predictor, log_likelihood=log_likelihood, is_slow=False)
        target = replace(prepared.target, predictor=predictor, gradient=None, start=estimate)
        return replace(prepared, target=target, review=lambda *_: Review(findings=[_LOST]), has_evidence=False)


def _is_chaotic(target: Target) -> bool:
    """Somewhere in the prior. An engine's own search would then be long, and in vain."""
    z = target.prior.sample(np.random.default_rng(0), NUM_DRAWS)
    first, second = np.split(target.predict(np.concatenate([z, z + NUDGE])), 2)
    return bool(np.sum(np.abs(second - first).max(axis=1) > UPSET * np.ptp(first, axis=1)) >= LEAST_UPSET)


def _uncounted(target: Target) -> Target:
    """These runs are made again when a fit resumes, so they stay out of its tally."""
    return replace(target, predictor=replace(target.predictor, count=lambda failed: None))
