"""The posterior through a solver, and the check that the solver's error does not move it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from retrodict.errors import Finding
from retrodict.inference.costs import LONG_FOR_EQUATIONS, LONG_FOR_SIMULATOR, is_worth_emulating
from retrodict.inference.engine import Draws
from retrodict.inference.error import Discrepancy, derived
from retrodict.inference.model import Failures, Prepared, Review, Scope
from retrodict.inference.parts import Gradient, Predictor, Refinable
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.goodness_of_fit import GoodnessOfFit
from retrodict.models.solver import advice
from retrodict.models.solver.accuracy import (
    LARGEST_SHIFT,
    RELATIVE_ERROR,
    estimate_error,
    finer,
    reference,
    refine_for_values,
)
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.branch_findings import DECISIVE, branch_findings
from retrodict.models.solver.branch_search import Branches, BranchSearch, ends_beside
from retrodict.models.solver.precision import refine_for_readings
from retrodict.models.solver.sensitivities import Directions, Sensitivities, traced
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.branch import BRANCH, Branch
from retrodict.models.solver.stepping.integration import TimeIntegration
from retrodict.numerics.modes import NEGLIGIBLE_ESTIMATE, Mode
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context

LARGEST_EVIDENCE_ERROR = 1.0  # In logs. More could reorder the models in a comparison.
_LARGEST_RELATIVE_ERROR = 10 * RELATIVE_ERROR
_LEAST_SOLVED = 0.9  # The share of draws that both refinements must solve, for an estimate of the error to count.
_LOOSE = 0.25  # The refinement for an ODE whose readings are rough. It nearly halves the steps.
_MOST_MOVES = 3  # To other branches. Each costs a whole fit.
_NUM_TRIED = 256  # Draws from the prior, for the causes of failures and for their steps.
_CAP, _MOST_CAPPED = 5000, 0.03
"""The steps of a solve at the first refinement, and the share of the prior that may be lost so."""
_MANY_RATES = 6
_NUM_POINTS = 256  # Over the domain, at which a forward problem is checked.


@dataclass(frozen=True, eq=False)
class SolverFit:
    bind: Callable[[Sequence[Probe]], BoundSolver]
    solver: BoundSolver
    """For the likelihood's probes."""
    scope: Scope
    context: Context
    refinement: float = 1.0
    num_moves: int = 0
    """From one branch of a steady problem to another."""
    branch_findings: Sequence[Finding] | None = None
    """Once other branches have been sought."""
    start: Mode | None = None
    """The only mode, if a search at a coarser refinement has shown that."""
    is_capped: bool = False
    """Whether solves of very many steps are given up."""
    earlier: Floats | None = None
    """Some draws of the fit at a coarser refinement."""

    @cached_property
    def target(self) -> Target:
        likelihood, gradient = self.scope.likelihood, None
        long = LONG_FOR_SIMULATOR if self._has_many_rates else LONG_FOR_EQUATIONS
        is_slow = is_worth_emulating(self._seconds, len(likelihood.model_axes), long)
        predictor = Predictor.of(self._forward, likelihood, self.context, seconds=self._seconds, is_slow=is_slow)
        if self.solver.backend.has_derivatives:
            seconds = self._seconds * max(self._directions.num_lanes, costs.USUAL_LANES / self.solver.num_solves)
            gradient = Gradient.of(self._forward, likelihood, is_large=False, seconds=seconds)
            if self._is_varied:
                predictor = replace(predictor, linearised=partial(Sensitivities.of, self._directions, self.refinement))
        elif self._is_varied:
            predictor = replace(predictor, why_no_gradient=self.solver.backend.why_no_gradient)
        refinable = Refinable(self._is_too_coarse) if self._has_many_rates else None
        return Target(self.scope.prior, likelihood, predictor, gradient, self.start, refinable=refinable)

    def prepared(self) -> Prepared:
        failures = Failures(
            gives_up=lambda z: self.solver.solve(self.scope.prior.values(z), self.refinement)[1],
            remedy=advice.for_giving_up(self.solver),
            example=self._causes,
        )
        if self.scope.likelihood.num_readings and self.scope.prior.dimension:
            branch = {"branch": BRANCH.dump(self.solver.branch)} if self.solver.branch else {}
            state = {"fineness": self.refinement} | branch
            return Prepared(self.target, state, self._review, failures=failures, refined_at=self._refined_at)
        return Prepared(self.target, review=self._review_values)

    def _causes(self) -> str:
        """Of failures among some draws from the prior."""
        if not self.solver.backend.has_causes:
            return ""
        prior = self.scope.prior
        return self.solver.causes(prior.values(prior.sample(np.random.default_rng(0), _NUM_TRIED)), self.refinement)

    def for_readings(self) -> "SolverFit":
        """This fit, or one on a branch that fits far better. On the wrong one, a fit would be slow and wasted."""
        found = self._other_branches(self.scope.prior.start()[None], self.context) if self._may_branch else None
        return self._on_branch(found.rival) if found and found.gain > DECISIVE else self

    @property
    def _may_branch(self) -> bool:
        has_fit = self.scope.likelihood.num_readings and self.scope.prior.dimension and self.solver.uses
        return bool(has_fit and self.solver.backend.may_branch)

    def _other_branches(self, z: Floats, context: Context) -> Branches | None:
        context.progress("Looking for other solutions", 0, None)
        return BranchSearch(self.bind, self.solver, self.target, self.refinement).run(z, context.rng("branches"))

    def _on_branch(self, branch: Branch) -> "SolverFit":
        return replace(self, solver=self.solver.on_branch(branch), num_moves=self.num_moves + 1, start=None)

    def for_noise(self) -> "SolverFit":
        """This fit, or a finer one if the solver's error would show in the readings, or a looser one if it is far less.

        Steps change from draw to draw, so their error would look like noise to an engine. A mesh's error is smooth,
        and is left to the review unless it exceeds the noise and a finer mesh is cheap.
        """
        backend = self.solver.backend
        if not self.scope.likelihood.num_readings or not self.solver.uses:
            return self
        gaps = self._gaps()
        excess = np.linalg.norm(gaps) / (gaps.size**0.5 if backend.meshed else LARGEST_SHIFT)
        wanted = finer(backend, self.refinement, 1 if backend.meshed else 10 * excess) if excess > 1 else None
        if wanted and not (backend.meshed and self.solver.seconds(wanted) > costs.FIRST_MESH):
            return replace(self, refinement=wanted).for_noise()
        if not backend.meshed and self.refinement == 1 and self._seconds > costs.WORTH_LOOSENING:
            loose = replace(self, refinement=_LOOSE)
            return loose if np.linalg.norm(loose._gaps()) < LARGEST_SHIFT / 4 else self
        return self

    def for_prior(self) -> "SolverFit":
        """This fit, or one that gives up on a few draws of the prior that would take far longer than all the rest.

        Wide priors on many rates hold some that oscillate a million times. The review lifts the cap if there is doubt.
        """
        backend, prior = self.solver.backend, self.scope.prior
        if not (self._has_many_rates and isinstance(backend, TimeIntegration) and self.scope.likelihood.num_readings):
            return self
        count = int(np.clip(costs.STEP_COUNT / self._seconds, 16, _NUM_TRIED))
        values = prior.values(prior.sample(np.random.default_rng(0), count))
        most = int(_CAP * self.refinement**0.4)
        with np.errstate(all="ignore"):
            is_over = backend.capped(most).num_steps(values, self.refinement, self.solver.threads) > most
        return self if is_over.mean() > _MOST_CAPPED else replace(self, solver=self.solver.capped(most), is_capped=True)

    def _cap_may_matter(self, draws: Draws) -> bool:
        """Whether it borders the draws, or they fit so poorly that a better mode may lie beyond it."""
        target, z = self.target, draws.some(_NUM_TRIED)
        heights, probes = target.log_posterior(z), z + (z - np.roll(z, 1, axis=0)) / 2
        lost = probes[self.solver.solve(self.scope.prior.values(probes), self.refinement)[1]][:8]
        uncapped = replace(self, solver=self.solver.capped(None)).target
        if len(lost) and (uncapped.log_posterior(lost) > np.median(heights) - NEGLIGIBLE_ESTIMATE).any():
            return True
        best = z[np.argmax(heights)][None]
        return GoodnessOfFit.of(target.likelihood, target.prior.values(best), target.predict(best)).has_failed

    def _refined_at(self, values: Values) -> tuple[Predictor, bool]:
        refinement, excess = refine_for_readings(
            self.solver.capped(None), self.scope.likelihood, values, self.refinement
        )
        return self._at(refinement).target.predictor, excess <= 2

    @cached_property
    def _at(self) -> Callable[[float], "SolverFit"]:
        return cache(lambda refinement: replace(self, solver=self.solver.capped(None), refinement=refinement))

    def _gaps(self) -> Floats:
        """The solver's error in each reading at the middle of the prior, in units of the noise."""
        z, pair = self.scope.prior.start()[None], (self.refinement, reference(self.solver.backend, self.refinement))
        with np.errstate(all="ignore"):
            first, second = (self.target.residuals(z, self._predictions(z, refinement)) for refinement in pair)
            return np.nan_to_num(first - second, posinf=0, neginf=0)

    @cached_property
    def _seconds(self) -> float:
        return self.solver.seconds(self.refinement)

    @cached_property
    def _directions(self) -> Directions:
        return Directions(self.solver)

    @property
    def _is_varied(self) -> bool:
        """Whether the readings depend on unknowns through the equations."""
        return bool(self.solver.places and len(self.solver.request.points))

    @property
    def _has_many_rates(self) -> bool:
        """Whether it is an ODE with so many unknowns that its prior holds many regimes, which defeat an emulator."""
        is_ode = not self.solver.backend.meshed and isinstance(self.solver.backend, TimeIntegration)
        return is_ode and self._is_varied and len(self.scope.likelihood.model_axes) >= _MANY_RATES

    def _forward(self, values: Values, xp: Namespace) -> list[Array]:
        if xp is np:
            return self.solver.answer(values, self.refinement)
        if self._is_varied:
            return traced(self._directions, self.refinement, values, xp)
        return self.solver.answer(self.solver.request.middle, self.refinement)

    def _predictions(self, z: Floats, refinement: float) -> Floats:
        values = self.scope.prior.values(z)
        return self.scope.likelihood.predictions(values, self.solver.answer(values, refinement), len(z))

    def _some(self, draws: Draws, context: Context) -> Floats:
        context.progress("Checking the solver's error", 0, None)
        affordable = costs.ERROR_CHECK / max(self._seconds, 1e-9)
        return draws.some(int(np.clip(affordable, 12, 48 if self.solver.backend.meshed else 200)))

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        if self.branch_findings is None and self._may_branch:
            return self._review_branch(draws, context)
        if self.is_capped:
            uncapped = replace(self, solver=self.solver.capped(None), is_capped=False)
            if draws.converged and context.runs_left and context.tally["failed_runs"] and self._cap_may_matter(draws):
                return uncapped.prepared()
            return uncapped._review(draws, context)
        outcome = self._review_error(draws, context)
        if isinstance(outcome, Prepared):
            return outcome
        return replace(outcome, findings=[*outcome.findings, *(self.branch_findings or ())])

    def _review_branch(self, draws: Draws, context: Context) -> Review | Prepared:
        """Whatever the residuals, since an unknown noise grows to hide that the readings lie on another branch."""
        z, branch = self._some(draws, context), self.solver.branch
        found = self._other_branches(z, context)
        is_lost = bool(found or branch) and ends_beside(self.solver, self.target, z, self.refinement)
        is_beaten = bool(found and found.gain > DECISIVE)
        if found and (is_beaten or (is_lost and not branch)) and self.num_moves < _MOST_MOVES and context.runs_left:
            return self._on_branch(found.rival if is_beaten else found.own).prepared()
        findings = branch_findings(self.solver, found, is_lost=is_lost, has_runs_left=bool(context.runs_left))
        return replace(self, branch_findings=findings)._review(draws, context)

    def _is_too_coarse(self, z: Floats) -> bool:
        excess = self._errors(z)[0] / LARGEST_SHIFT
        return excess > 1.5 and finer(self.solver.backend, self.refinement, excess) is not None

    def _review_error(self, draws: Draws, context: Context) -> Review | Prepared:
        backend = self.solver.backend
        shift, bias = self._errors(self._some(draws, context))
        details = backend.describe(self.refinement) | {"error_in_sds": shift if np.isfinite(shift) else None}
        excess = max(shift / LARGEST_SHIFT, bias / LARGEST_EVIDENCE_ERROR, 1.5 * draws.is_provisional)
        if excess > 1 and context.runs_left and (wanted := finer(backend, self.refinement, excess)):
            start, earlier = self._only_mode(draws, wanted), draws.some(1)
            return replace(self, refinement=wanted, start=start, earlier=earlier).for_prior().prepared()
        if shift <= LARGEST_SHIFT:
            return Review(details=details, log_evidence_error=bias)
        limit = "at its finest" if context.runs_left else "within max_runs"
        return self._too_coarse(f"The solver's error {limit} may move the posterior by {shift:.2g} sd.", details)

    def _only_mode(self, draws: Draws, finer: float) -> Mode | None:
        """If refining moves the predictions by far less than any rival misses them, no second search is needed."""
        z, middle = draws.flat, draws.flat.mean(0, keepdims=True)
        if not draws.converged or draws.margin < NEGLIGIBLE_ESTIMATE:
            return None
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            before, after = (
                self.target.residuals(middle, self._predictions(middle, r)) for r in (self.refinement, finer)
            )
            root = np.linalg.cholesky(np.atleast_2d(np.cov(z.T)))
            # A curved or long-tailed posterior needs the search's Hessians and ridges.
            is_normal = (np.mean(np.linalg.solve(root, (z - middle).T) ** 4, axis=1) < 4).all()
            if is_normal and np.sum((after - before) ** 2) < draws.margin / 8:
                return Mode(z=middle[0], log_density=0.0, root=root)
        return None

    def _too_coarse(self, message: str, details: dict) -> Review:
        is_finest = bool(self.context.runs_left)
        remedy = advice.for_resolution(self.solver) if is_finest else "Raise it, or remove it."
        findings = [Finding("not_converged", f"{message} {remedy}")]
        return Review(findings=findings, details=details, wants_other_method=is_finest and self.solver.backend.meshed)

    def _errors(self, z: Floats) -> tuple[float, float]:
        """How far the solver's error moves any quantile, in posterior sds; and how far it moves the log evidence."""
        target, backend = self.target, self.solver.backend
        predictions = cache(lambda refinement: self._predictions(z, refinement))

        def compared(refinement: float, other: float) -> tuple[float, float]:
            kept = np.isfinite(target.score(z, predictions(refinement)) - target.score(z, predictions(other)))
            if kept.mean() < _LEAST_SOLVED:
                return np.inf, np.inf
            at, first, second = z[kept], predictions(refinement)[kept], predictions(other)[kept]
            quantities = derived(target.likelihood, at, first)
            sds = np.maximum(quantities.std(0), RELATIVE_ERROR * np.abs(quantities).max(0) + 1e-300)
            discrepancy = Discrepancy.between(target, at, first, second, sds)
            changes = target.residuals(at, first) - target.residuals(at, second)
            worst_reading = np.sqrt(np.nanmean(changes**2, axis=0)).max() / 2
            return float(np.fmax(self._shift(discrepancy, at), worst_reading)), discrepancy.log_evidence_change()

        with np.errstate(all="ignore"):
            # The log likelihood is quadratic in the error, so its change is taken whole, with no order assumed.
            bias = compared(self.refinement, reference(backend, self.refinement))[1]
            return estimate_error(backend, self.refinement, lambda one, other: compared(one, other)[0]), bias

    def _shift(self, discrepancy: Discrepancy, z: Floats) -> float:
        return discrepancy.shift()

    def _review_values(self, draws: Draws, context: Context) -> Review | Prepared:
        """With nothing to infer, the states themselves must be accurate, all over the domain."""
        system, probes = self.solver.system, list(self.scope.likelihood.probes)
        if probes or not system.columns:
            points = dict(zip(system.coordinates, system.geometry.interior(_NUM_POINTS).T, strict=True))
            points |= {name: np.repeat(column[:1], _NUM_POINTS) for name, column in self.solver.request.columns.items()}
            probes += [Probe(state, (0,) * len(points), points, _NUM_POINTS, "[model]") for state in system.states]
        if not probes:
            return Review()
        solver = self.bind(probes)
        values = self.scope.prior.values(self._some(draws, context)[:4])
        refinement, error = refine_for_values(solver, values)
        review = Review(details=solver.backend.describe(refinement) | {"relative_error": error})
        if np.isnan(solver.answer(values, refinement)[-1]).all():
            message = "The equations could not be solved over the whole domain. Check that their solution stays finite."
            review = replace(review, findings=[Finding("not_converged", message)])
        elif error > _LARGEST_RELATIVE_ERROR:
            review = self._too_coarse(
                f"The solver's error at its finest is about {error:.2g} of the state.", review.details
            )
        if refinement == self.refinement or not self.solver.uses:
            return review
        return Prepared(replace(self, refinement=refinement).target, review=lambda draws, context: review)
