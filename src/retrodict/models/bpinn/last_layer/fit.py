"""The posterior of the parameters, with the network's output weights integrated out."""

import numpy as np
from numpy.random import Generator

from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review, Scope
from retrodict.inference.parts import HiddenState, Predictor
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import checks, storage, verdict
from retrodict.models.bpinn.last_layer.description import described
from retrodict.models.bpinn.last_layer.growth import refine
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.prediction import SEED_KEY, Z_KEY, bound
from retrodict.models.bpinn.last_layer.search import anchored
from retrodict.models.bpinn.last_layer.shortcut import fit_interpolant, num_draws_needed
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import as_plain
from retrodict.numerics.modes import Mode
from retrodict.problem.finding import Finding
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

SLOW_ENTRIES = 100_000
"""About a millisecond a step."""
MOST_EMULATED_AXES = 8
MAX_ROUNDS = 3
FEW_DRAWS = 12


class LastLayerFit:
    """Unless the equations pin the state down, predictions have a last column for the log Occam factor."""

    def __init__(self, task: Task, scope: Scope, context: Context, fitted: State, number: int = 0) -> None:
        self._scope, self._context, self._fitted, self._number = scope, context, fitted, number
        self.prior, self.anchor = scope.prior, storage.from_plain(fitted["anchor"], task)
        self._is_pinned = self.anchor.output.rule == "pinned"
        self.model_axes = scope.likelihood.model_axes if self._is_pinned else np.arange(self.prior.dimension)
        self._is_costly = self.anchor.output.num_entries > SLOW_ENTRIES

    def prepared(self) -> Prepared:
        anchor, likelihood = self.anchor, self._scope.likelihood
        state = {key: self._fitted[key] for key in ("anchor", "other", "can_grow")} | {"model_axes": self.model_axes}
        predictor = Predictor(
            lambda z: np.concatenate([self._predict(z[i : i + 512]) for i in range(0, max(len(z), 1), 512)]),
            self._context.count_runs,
            seconds=1e-3,
            is_slow=self._is_costly and 0 < len(self.model_axes) <= MOST_EMULATED_AXES,
            has_correction=not self._is_pinned,
            is_local=True,
        )
        forward = bound(anchor.output.task, likelihood.probes, self._scope, state, self._context)
        hidden = HiddenState(
            draw=lambda z, rng: {Z_KEY: z, SEED_KEY: rng.integers(2**31, size=len(z))},
            predict=lambda values: likelihood.run(forward, values),
        )
        start = (
            None if self._fitted["rivals"] else Mode(z=anchor.z, log_density=anchor.log_posterior, root=anchor.axes.T)
        )
        target = Target(self.prior, likelihood, predictor, start=start, hidden=hidden)
        # Unless pinned, the evidence would depend on the prior of the state, which the user did not choose.
        return Prepared(target, state, self._review, has_evidence=self._is_pinned)

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        anchor, fitted, state = self.anchor, self._fitted, {}
        context.progress("Checking the network", 0, None)
        count = min(max(num_draws_needed(len(self.model_axes)), FEW_DRAWS), 64) if self._is_costly else 4 * FEW_DRAWS
        z = draws.some(count)
        with np.errstate(all="ignore"):
            own = anchor.solve(z)
            residuals = checks.unseen_residuals(anchor, z[:FEW_DRAWS], own.weights[:FEW_DRAWS], 1000)
            move, bias = self._move(z, own) if fitted["other"] else (None, 0.0)
            faults, beyond_cure = verdict.network_faults(anchor, residuals, move), verdict.lost_start(anchor)
            if faults and not beyond_cure and fitted["can_grow"] and self._number < MAX_ROUNDS:
                return self._refined(z, own, context).prepared()
            if self._is_costly and self.prior.dimension and np.isfinite(own.weights).all():
                state["interpolant"] = fit_interpolant(anchor, z[:, self.model_axes], own.weights)
        faults = [*beyond_cure, *faults, *verdict.missed_modes(anchor, fitted["rivals"], draws.flat)]
        findings = [Finding("not_converged", fault) for fault in faults]
        return Review(
            state=state,
            findings=[*findings, verdict.PENALTY] if anchor.output.rule == "penalty" else findings,
            details=described(anchor) | {"unseen_residuals": residuals, "finer_network_moves_sd": move},
            record={"loss": fitted["losses"]},
            log_evidence_error=2 * bias,  # The finer network has an error too.
        )

    def _move(self, z: Floats, own: Solution) -> tuple[float, float]:
        other, some = (
            storage.from_plain(self._fitted["other"], self.anchor.output.task),
            slice(FEW_DRAWS if self._is_costly else None),
        )
        return checks.posterior_move(
            self.anchor, other, z[some], own.take(some), np.full(len(z[some]), 1 / len(z[some]))
        )

    def _predict(self, z: Floats) -> Floats:
        if self._is_pinned:
            z = np.where(np.isin(np.arange(z.shape[1]), self.model_axes), z, self.anchor.z)
        with np.errstate(all="ignore"):
            solution = self.anchor.solve(z)
        predictions = self.anchor.output.readings.predictions(self.prior.values(z), solution.weights)
        return predictions if self._is_pinned else np.column_stack([predictions, solution.log_occam])

    def _refined(self, z: Floats, own: Solution, context: Context) -> "LastLayerFit":
        """Train on from the finer network, at the best of the draws in case the engine found a better mode."""
        task = self.anchor.output.task

        def train(_: Generator) -> State:
            finer = storage.from_plain(self._fitted["other"], task)
            heights = self.anchor.output.log_likelihood(z, own) - np.sum(z**2, axis=1) / 2
            if heights.max() > self.anchor.log_posterior + 1:
                best = z[np.argmax(heights)]
                finer = anchored(finer.output, best, finer.solve(best[None]).weights[0]) or finer
            trainer = Trainer(task, finer.z, progress=context.progress, losses=list(self._fitted["losses"]))
            return as_plain(refine(trainer, finer), trainer.losses)

        return LastLayerFit(task, self._scope, self._context, context.once("network", train), self._number + 1)
