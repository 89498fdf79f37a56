"""The posterior through a solver, and the check that the solver's error does not move it."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.model import Probe
from retrodict.core.setup import Setup
from retrodict.core.target import Review, Target
from retrodict.language.arrays import Floats
from retrodict.models.equations.solver.accuracy import RELATIVE_ERROR, estimate_error, finer, refine_for_values
from retrodict.models.equations.solver.request import Request

if TYPE_CHECKING:
    from retrodict.models.equations.solver.model import Solver

LARGEST_SHIFT = 0.06
"""In posterior sds. It leaves room below 0.1 for the error of the estimate itself."""
LARGEST_EVIDENCE_ERROR = 1.0
"""In logs. More could reorder the models in a comparison."""
_LARGEST_RELATIVE_ERROR = 10 * RELATIVE_ERROR


class SolverTarget(Target):
    def __init__(self, setup: Setup, context: Context, model: "Solver", request: Request, fineness: float) -> None:
        super().__init__(setup, context)
        self.model, self.request, self.fineness = model, request, fineness
        self.forward = lambda values, xp: request.answer(values, fineness, xp)
        self.traceable = request.plan.traceable and not setup.prior.discrete
        self._seconds = request.plan.seconds(fineness) * request.num_solves if request.asks else 0.0
        # An emulator needs more runs the more unknowns it spans, and so pays only for dearer models.
        self.slow = self._seconds > (4e-4 if request.plan.meshed else 2e-3) * max(1, len(self.model_axes) / 6) ** 3

    def fit_for_noise(self) -> "SolverTarget":
        """This target, or one with a tighter tolerance if the readings are so precise that steps would show in them.

        The steps depend on which draws are solved together, so their error would look like noise to an engine.
        """
        plan = self.request.plan
        if plan.meshed or not self.likelihood.num_readings:
            return self
        z = self.request.middle[None]
        with np.errstate(all="ignore"):
            first, second = (self.residuals(z, self._predictions(z, f * self.fineness)) for f in (1, 6))
            excess = np.linalg.norm(np.nan_to_num(first - second, posinf=0, neginf=0)) / LARGEST_SHIFT
        if excess > 1 and (wanted := finer(plan, self.fineness, 10 * excess)):
            return self._with(wanted).fit_for_noise()
        return self

    def _with(self, fineness: float) -> "SolverTarget":
        return SolverTarget(self.setup, self.context, self.model, self.request, fineness)

    def _predictions(self, z: Floats, fineness: float) -> Floats:
        values = self.prior.values(z)
        return self.likelihood.predictions(values, self.request.answer(values, fineness), len(z))

    def review(self, draws: Draws, context: Context) -> Review:
        context.progress("Checking the solver's error", 0, None)
        count = int(np.clip(0.4 / max(self._seconds, 1e-9), 12, 48 if self.request.plan.meshed else 200))
        z = draws.some(count)
        if not self.likelihood.num_readings or not self.dimension:
            return self._review_values(z)
        self.model.fineness, plan = self.fineness, self.request.plan
        shift, bias = self._errors(z)
        details = plan.describe(self.fineness) | {"error_in_sds": shift if np.isfinite(shift) else None}
        excess = max(shift / LARGEST_SHIFT, bias / LARGEST_EVIDENCE_ERROR)
        if excess > 1 and context.runs_left and (wanted := finer(plan, self.fineness, excess)):
            return Review(converged=False, refined=self._with(wanted))
        if shift <= LARGEST_SHIFT:
            findings = self._failures(z) if draws.converged else []
            return Review(findings=findings, details=details, log_evidence_error=bias)
        limit = "at its finest" if context.runs_left else "within max_runs"
        return _too_coarse(f"The solver's error {limit} may move the posterior by {shift:.2g} sd.", details)

    def _errors(self, z: Floats) -> tuple[float, float]:
        """How far the solver's error moves any quantile, in posterior sds; and how far it moves the log evidence.

        No standardised quantity's mean moves by more than the sd, over the posterior, of the error in the log
        likelihood. Quantities derived from the state also carry the error directly.
        """
        likelihood, values = self.likelihood, self.prior.values(z)
        predictions = cache(lambda fineness: self._predictions(z, fineness))

        def distance(fineness: float, other: float) -> float:
            pair = predictions(fineness), predictions(other)
            change = self.score(z, pair[0]) - self.score(z, pair[1])
            if (kept := np.isfinite(change)).mean() < 0.9:
                return np.inf
            misses = (self.residuals(z, pair[0]) - self.residuals(z, pair[1]))[kept]
            shifts = [change[kept].std(ddof=1), np.sqrt(np.nanmean(misses**2, axis=0)).max() / 2]
            first, second = (likelihood.derived(values, each, len(z)) for each in pair)
            for name in first:
                spread = max(first[name][kept].std(), RELATIVE_ERROR * np.abs(first[name][kept]).max(), 1e-300)
                shifts.append(np.abs(first[name] - second[name])[kept].mean() / spread)
            return float(np.nanmax(shifts))

        plan, fineness = self.request.plan, self.fineness
        with np.errstate(all="ignore"):
            # The log likelihood is quadratic in the error, so its change is taken whole, with no order assumed.
            other = predictions(fineness / 2 if plan.meshed else 6 * fineness)
            change = np.ma.masked_invalid(self.score(z, predictions(fineness)) - self.score(z, other))
            return estimate_error(plan, fineness, distance), float(np.abs(change.mean()))

    def _review_values(self, z: Floats) -> Review:
        """With nothing to infer, the states themselves must be accurate, all over the domain."""
        model, probes = self.model, list(self.likelihood.probes)
        geometry = model.system.geometry
        if probes or not model.system.columns:
            points = dict(zip(geometry.coordinates, geometry.interior(256).T, strict=True))
            points |= {name: np.repeat(column[:1], 256) for name, column in self.request.columns.items()}
            probes += [Probe(state, (0,) * len(model.conditions), points, 256, "[model]") for state in model.outputs]
        if not probes:
            return Review()
        request, values = model.request(probes, self.setup), self.prior.values(z[:4])
        fineness, error = refine_for_values(request, values)
        details = request.plan.describe(fineness) | {"relative_error": error}
        self.forward = lambda values, xp: self.request.answer(values, fineness, xp)
        if np.isnan(request.answer(values, fineness)[-1]).all():
            message = "The equations could not be solved over the whole domain. Check that their solution stays finite."
            return Review(converged=False, findings=[Finding("not_converged", message)], details=details)
        if error > _LARGEST_RELATIVE_ERROR:
            return _too_coarse(f"The solver's error at its finest is about {error:.2g} of the state.", details)
        return Review(details=details)

    def _failures(self, z: Floats) -> list[Finding]:
        """A draw that is merely too hard to solve may deserve probability, so none may lie beside the posterior."""
        failed, runs = self.context.tally["failed_runs"], self.context.tally["runs"]
        if not failed:
            return []
        around, before = z + 0.5 * (z - np.roll(z, 1, axis=0)), self.request.num_given_up
        self.forward(self.prior.values(around[self.allowed(around)]), np)
        counted = f"{failed:,} of {runs:,} solves failed and got no probability."
        if self.request.num_given_up - before > 0.02 * len(z):
            advice = (
                "The solver gives up on draws that border the posterior, which may cut it short. Smooth any switch "
                "that depends on a state, or state with `require` where the equations have a solution."
            )
            return [Finding("not_converged", f"{counted} {advice}")]
        advice = "Narrow the priors to where the equations have a solution."
        return [Finding("failed_runs", f"{counted} {advice}")] if self.slow else []


def _too_coarse(message: str, details: dict) -> Review:
    advice = (
        "Shrink the domain to where things happen, stretch a coordinate to widen thin layers, smooth any switch that "
        'depends on a state, or try method = "pinn".'
    )
    return Review(converged=False, findings=[Finding("not_converged", f"{message} {advice}")], details=details)
