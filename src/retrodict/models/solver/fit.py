"""The posterior through a solver, and the check that the solver's error does not move it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from retrodict.inference.engine import Draws
from retrodict.inference.error import Discrepancy, derived
from retrodict.inference.model import Failures, Prepared, Review, Scope
from retrodict.inference.parts import LARGE_DRAW, Gradient, Predictor
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.system import System
from retrodict.models.solver.accuracy import RELATIVE_ERROR, estimate_error, finer, refine_for_values
from retrodict.models.solver.kinds import Planner
from retrodict.models.solver.request import Request
from retrodict.priors.prior import Values
from retrodict.problem.finding import Finding
from retrodict.runtime.context import Context

LARGEST_SHIFT = 0.06
"""In posterior sds. It leaves room below 0.1 for the error of the estimate itself."""
LARGEST_EVIDENCE_ERROR = 1.0
"""In logs. More could reorder the models in a comparison."""
_LARGEST_RELATIVE_ERROR = 10 * RELATIVE_ERROR


@dataclass(frozen=True, eq=False)
class SolverFit:
    system: System
    planner: Planner
    scope: Scope
    context: Context
    request: Request
    """For the likelihood's probes."""
    refinement: float = 1.0

    @cached_property
    def target(self) -> Target:
        likelihood, plan = self.scope.likelihood, self.request.plan
        # An emulator needs more runs the more unknowns it spans, and so pays only for dearer models.
        is_slow = self._seconds > (4e-4 if plan.meshed else 2e-3) * max(1, len(likelihood.model_axes) / 6) ** 3
        seconds = 1e-4 if len(self.system.coordinates) == 1 else 1e-3
        predictor = Predictor.of(self._forward, likelihood, self.context, seconds=seconds, is_slow=is_slow)
        is_large = likelihood.num_terms >= LARGE_DRAW
        gradient = Gradient.of(self._forward, likelihood, is_large, is_costly=True) if plan.traceable else None
        return Target(self.scope.prior, likelihood, predictor, gradient)

    def prepared(self) -> Prepared:
        failures = Failures(gives_up=lambda z: self.request.solve(self.scope.prior.values(z), self.refinement)[1])
        if self.scope.likelihood.num_readings and self.scope.prior.dimension:
            return Prepared(self.target, {"fineness": self.refinement}, self._review, failures=failures)
        return Prepared(self.target, review=self._review_values)

    def for_noise(self) -> "SolverFit":
        """This fit, or one with a tighter tolerance if the readings are so precise that steps would show in them.

        The steps depend on which draws are solved together, so their error would look like noise to an engine.
        """
        plan = self.request.plan
        if plan.meshed or not self.scope.likelihood.num_readings:
            return self
        z = self.request.middle[None]
        with np.errstate(all="ignore"):
            first, second = (self.target.residuals(z, self._predictions(z, f * self.refinement)) for f in (1, 6))
            excess = np.linalg.norm(np.nan_to_num(first - second, posinf=0, neginf=0)) / LARGEST_SHIFT
        if excess > 1 and (wanted := finer(plan, self.refinement, 10 * excess)):
            return replace(self, refinement=wanted).for_noise()
        return self

    @cached_property
    def _seconds(self) -> float:
        return self.request.plan.seconds(self.refinement) * self.request.num_solves if self.request.asks else 0.0

    def _forward(self, values: Values, xp: Namespace) -> list[Array]:
        return self.request.answer(values, self.refinement, xp)

    def _predictions(self, z: Floats, refinement: float) -> Floats:
        values = self.scope.prior.values(z)
        return self.scope.likelihood.predictions(values, self.request.answer(values, refinement), len(z))

    def _some(self, draws: Draws, context: Context) -> Floats:
        context.progress("Checking the solver's error", 0, None)
        return draws.some(int(np.clip(0.4 / max(self._seconds, 1e-9), 12, 48 if self.request.plan.meshed else 200)))

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        plan = self.request.plan
        shift, bias = self._errors(self._some(draws, context))
        details = plan.describe(self.refinement) | {"error_in_sds": shift if np.isfinite(shift) else None}
        excess = max(shift / LARGEST_SHIFT, bias / LARGEST_EVIDENCE_ERROR)
        if excess > 1 and context.runs_left and (wanted := finer(plan, self.refinement, excess)):
            return replace(self, refinement=wanted).prepared()
        if shift <= LARGEST_SHIFT:
            return Review(details=details, log_evidence_error=bias)
        limit = "at its finest" if context.runs_left else "within max_runs"
        return _too_coarse(f"The solver's error {limit} may move the posterior by {shift:.2g} sd.", details)

    def _errors(self, z: Floats) -> tuple[float, float]:
        """How far the solver's error moves any quantile, in posterior sds; and how far it moves the log evidence."""
        target, plan = self.target, self.request.plan
        predictions = cache(lambda refinement: self._predictions(z, refinement))

        def compared(refinement: float, other: float) -> tuple[float, float]:
            kept = np.isfinite(target.score(z, predictions(refinement)) - target.score(z, predictions(other)))
            if kept.mean() < 0.9:
                return np.inf, np.inf
            at, first, second = z[kept], predictions(refinement)[kept], predictions(other)[kept]
            quantities = derived(target, at, first)
            sds = np.maximum(quantities.std(0), RELATIVE_ERROR * np.abs(quantities).max(0) + 1e-300)
            discrepancy = Discrepancy.between(target, at, first, second, sds)
            changes = target.residuals(at, first) - target.residuals(at, second)
            worst_reading = np.sqrt(np.nanmean(changes**2, axis=0)).max() / 2
            return float(np.fmax(discrepancy.shift(), worst_reading)), discrepancy.log_evidence_change()

        with np.errstate(all="ignore"):
            # The log likelihood is quadratic in the error, so its change is taken whole, with no order assumed.
            bias = compared(self.refinement, self.refinement / 2 if plan.meshed else 6 * self.refinement)[1]
            return estimate_error(plan, self.refinement, lambda one, other: compared(one, other)[0]), bias

    def _review_values(self, draws: Draws, context: Context) -> Review | Prepared:
        """With nothing to infer, the states themselves must be accurate, all over the domain."""
        system, probes = self.system, list(self.scope.likelihood.probes)
        if probes or not system.columns:
            points = dict(zip(system.coordinates, system.geometry.interior(256).T, strict=True))
            points |= {name: np.repeat(column[:1], 256) for name, column in self.request.columns.items()}
            probes += [Probe(state, (0,) * len(points), points, 256, "[model]") for state in system.states]
        if not probes:
            return Review()
        request = Request(system, probes, self.scope, self.planner)
        values = self.scope.prior.values(self._some(draws, context)[:4])
        refinement, error = refine_for_values(request, values)
        review = Review(details=request.plan.describe(refinement) | {"relative_error": error})
        if np.isnan(request.answer(values, refinement)[-1]).all():
            message = "The equations could not be solved over the whole domain. Check that their solution stays finite."
            review = replace(review, findings=[Finding("not_converged", message)])
        elif error > _LARGEST_RELATIVE_ERROR:
            review = _too_coarse(f"The solver's error at its finest is about {error:.2g} of the state.", review.details)
        if refinement == self.refinement or not self.request.asks:
            return review
        return Prepared(replace(self, refinement=refinement).target, review=lambda draws, context: review)


def _too_coarse(message: str, details: dict) -> Review:
    advice = (
        "Shrink the domain to where things happen, stretch a coordinate to widen thin layers, smooth any switch that "
        'depends on a state, or try method = "pinn".'
    )
    return Review(findings=[Finding("not_converged", f"{message} {advice}")], details=details)
