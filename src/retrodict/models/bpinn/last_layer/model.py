"""The default B-PINN: the marginal posterior of the parameters, with the network's output weights integrated out."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.random import Generator

from retrodict.errors import Finding
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review, Scope
from retrodict.inference.parts import Gradient, HiddenState, Predictor, Refinable
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.bpinn.last_layer import checks, sensitivity, storage, verdict
from retrodict.models.bpinn.last_layer.growth import refine
from retrodict.models.bpinn.last_layer.modes import beside
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.prediction import SEED_KEY, Z_KEY, bound
from retrodict.models.bpinn.last_layer.search import linearise
from retrodict.models.bpinn.last_layer.surrogate import surrogate_for_weights
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import train
from retrodict.models.bpinn.shared.model import NetworkModel, review_of
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.modes import Mode
from retrodict.numerics.rows import in_batches, thinned
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

COSTLY_ENTRIES = 100_000  # About a millisecond a step, which splines in several coordinates always take.
MAX_EMULATED_AXES = 8  # With more, an emulator needs too many runs to be worth it.
BATCH_SIZE = 512  # Draws whose weights are held at once.
MAX_ROUNDS = 3  # Of refining after a review; each runs the engine again.
FEW_DRAWS = 12  # For a check that costs a solve at each. A cheap network gets four times as many, a dear one half.
_ADJOINT = "retrodict.models.bpinn.last_layer.adjoint:Adjoint"


@dataclass(frozen=True, kw_only=True, eq=False)
class LastLayer(NetworkModel):
    """Collocation on B-splines, or on a stated network's hidden units, with the output weights integrated out."""

    def train(self, task: Task, scope: Scope, context: Context) -> Prepared:
        def trained(_: Generator) -> State:
            trainer = Trainer(task, scope.prior.start(), progress=context.progress, best=context.best)
            return storage.dump(train(trainer), trainer.losses)

        return LastLayerFit(task, scope, context, context.once("network", trained)).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        return bound(self.task(scope, context.workers), probes, scope, state, context)


class LastLayerFit:
    """Unless the equations pin the state down, predictions have a last column for the log Occam factor."""

    def __init__(self, task: Task, scope: Scope, context: Context, trained: State, number: int = 0) -> None:
        self._task, self._scope, self._context, self._trained, self._number = task, scope, context, trained, number
        self.point = storage.load_point(trained["anchor"], task)
        output, is_product = self.point.output, len(trained["anchor"]["axes"]) > 1
        self._is_pinned, self._is_costly = output.is_pinned, is_product or output.num_entries > COSTLY_ENTRIES
        self.model_axes = task.likelihood.model_axes if self._is_pinned else np.arange(task.prior.dimension)

    def prepared(self, may_give_up: bool = True) -> Prepared:
        point, likelihood = self.point, self._task.likelihood
        state = {key: self._trained[key] for key in ("anchor", "other", "can_grow")} | {"model_axes": self.model_axes}
        predictor = Predictor(
            lambda z: in_batches(self._predict, BATCH_SIZE, z),
            self._context.count_runs,
            seconds=1e-3,
            is_slow=self._is_costly and 0 < len(self.model_axes) <= MAX_EMULATED_AXES,
            has_correction=not self._is_pinned,
            is_local=True,
            is_hopeless=self._is_hopeless if may_give_up and not self._is_pinned else None,
        )
        forward = bound(self._task, likelihood.probes, self._scope, state, self._context)
        hidden = HiddenState(
            draw=lambda z, rng: {Z_KEY: z, SEED_KEY: rng.integers(2**31, size=len(z))},
            predict=lambda values: likelihood.run(forward, values),
        )
        start = None if self._trained["rivals"] else Mode(z=point.z, log_density=point.log_density, root=point.root)
        parts = self._task.prior, likelihood, predictor, self._gradient()
        target = Target(*parts, start=start, hidden=hidden, refinable=Refinable(self._is_too_coarse))
        # Unless pinned, the evidence would depend on the prior of the state, which the user did not choose.
        return Prepared(target, state, self._review, has_evidence=self._is_pinned)

    def _gradient(self) -> Gradient | None:
        """The penalty form's would need every entry of an inverse, and not only a few modes."""
        if self._task.prior.discrete or self.point.output.rule == "penalty":
            return None
        # Imported at the first call, since most fits need no gradient and so no compiler.
        adjoint = cache(lambda: pkgutil.resolve_name(_ADJOINT)(self.point))
        return Gradient(lambda z: adjoint()(z))

    @np.errstate(all="ignore")
    def _is_hopeless(self, z: Floats) -> bool:
        z = thinned(z, FEW_DRAWS)
        return bool(verdict.incurable(self.point, sensitivity.prior_shifts(self.point, z, self.point.solve(z))))

    @property
    def _may_refine(self) -> bool:
        return self._trained["can_grow"] and self._number < MAX_ROUNDS

    @np.errstate(all="ignore")
    def _is_too_coarse(self, z: Floats) -> bool:
        """A field's draws are rougher than the mode at which the network was trained."""
        if not self._may_refine:
            return False
        z = thinned(z, FEW_DRAWS)
        own = self.point.solve(z)
        return bool(verdict.network_faults(self.point, self._residuals(z, own), self._shift(z, own)[0]))

    def _residuals(self, z: Floats, own: Solution) -> checks.Residuals:
        return checks.unseen_residuals(self.point, z[:FEW_DRAWS], own.weights[:FEW_DRAWS], 1000)

    @np.errstate(all="ignore")
    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        point, trained = self.point, self._trained
        context.progress("Checking the network", 0, None)
        z = self._checked(draws)
        own = point.solve(z)
        if draws.is_provisional:
            return self._refined(z, own, context).prepared()
        residuals = self._residuals(z, own)
        prior_shifts = sensitivity.prior_shifts(point, z, own)
        beyond_cure = verdict.incurable(point, prior_shifts)
        is_root_cause = bool(beyond_cure)
        if not is_root_cause and draws.details.get("stopped_early"):
            return self.prepared(may_give_up=False)
        # Beside one of those faults, the network's own error does not matter.
        shift, bias = self._shift(z, own) if trained["other"] and not beyond_cure else (None, 0.0)
        faults = [] if beyond_cure else verdict.network_faults(point, residuals, shift)
        beyond_cure += verdict.missed_waves(point) if trained["has_waves"] else []
        if faults and not beyond_cure and self._may_refine:
            return self._refined(z, own, context).prepared()
        modes = [point, *map(storage.load_mode, trained["rivals"])]
        missed = verdict.missed_modes(modes, draws.flat)
        if trained["has_waves"] and not (missed or self._is_pinned):
            missed = verdict.misweighed_modes(modes, draws.flat)
        findings = [Finding("not_converged", fault) for fault in (*beyond_cure, *faults, *missed)]
        findings += [verdict.PENALTY] if point.output.rule == "penalty" else []
        details = verdict.described(point) | {"unseen_residuals": residuals, "finer_network_moves_sd": shift}
        details["state_prior_moves_sd"] = float(prior_shifts.max(initial=0))
        review = review_of(self._task, findings, details, self._task.prior.reported(point.values), trained["losses"])
        has_surrogate = self._is_costly and len(point.z)
        state = {"interpolant": surrogate_for_weights(point, self.model_axes, draws, z, own)} if has_surrogate else {}
        # The finer network has an error too.
        return replace(review, state=state, log_evidence_error=2 * bias, is_root_cause=is_root_cause)

    def _shift(self, z: Floats, own: Solution) -> tuple[float, float]:
        other = storage.load_point(self._trained["other"], self._task)
        return checks.posterior_shift(self.point, other, z, own, np.ones(len(z)))

    def _checked(self, draws: Draws) -> Floats:
        if checks.is_dear(self.point) and 0 < len(self.point.z) < FEW_DRAWS - 4:
            return checks.typical_draws(draws.flat, max(len(self.point.z) + 4, FEW_DRAWS // 2))
        return draws.some(FEW_DRAWS if self._is_costly else 4 * FEW_DRAWS)

    def _predict(self, z: Floats) -> Floats:
        if self._is_pinned:
            z = np.where(np.isin(np.arange(z.shape[1]), self.model_axes), z, self.point.z)
        with np.errstate(all="ignore"):
            solution = self.point.solve(z)
        predictions = self.point.output.readings.predictions(self._task.prior.values(z), solution.weights)
        return predictions if self._is_pinned else np.column_stack([predictions, solution.log_occam])

    def _refined(self, z: Floats, own: Solution, context: Context) -> "LastLayerFit":
        """Train on from the finer network, at the best of the draws in case the engine found a better mode."""

        def trained(_: Generator) -> State:
            finer = storage.load_point(self._trained["other"], self._task)
            log_densities = self.point.output.log_posterior(z, own)
            if log_densities.max() > self.point.log_density + 1:
                best = z[np.argmax(log_densities)]
                finer = linearise(finer.output, best, finer.solve(best[None]).weights[0]) or finer
            trainer = Trainer(self._task, finer.z, progress=context.progress, losses=list(self._trained["losses"]))
            refined = replace(refine(trainer, finer), has_waves=self._trained["has_waves"])
            if refined.has_waves and self._trained["rivals"]:  # Only the survey could find those.
                rise, rivals = refined.point.log_mass - self.point.log_mass, self._trained["rivals"]
                modes = [self.point, *map(storage.load_mode, rivals)]
                refined = replace(refined, other_modes=beside(refined.point, modes, rise))
            return storage.dump(refined, trainer.losses)

        return LastLayerFit(self._task, self._scope, self._context, context.once("network", trained), self._number + 1)
