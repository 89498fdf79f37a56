"""The posterior of the parameters, with the network's output weights integrated out."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.plain import State
from retrodict.core.prior import Values
from retrodict.core.setup import Setup
from retrodict.core.target import Review, Target
from retrodict.language.arrays import Array, Floats
from retrodict.models.equations.pinn import checks, storage, verdict
from retrodict.models.equations.pinn.description import described
from retrodict.models.equations.pinn.growth import refine
from retrodict.models.equations.pinn.output_layer import Solution
from retrodict.models.equations.pinn.search import anchored
from retrodict.models.equations.pinn.shortcut import fit_interpolant, num_draws_needed
from retrodict.models.equations.pinn.trainer import Trainer

if TYPE_CHECKING:
    from retrodict.models.equations.pinn.model import Pinn

Z_KEY, SEED_KEY = "pinn:z", "pinn:seed"
"""What marks values as posterior draws: their `z`, and a seed for what the physics leaves free."""

SLOW_ENTRIES = 100_000
"""About a millisecond a step."""
MOST_EMULATED_AXES = 8
MAX_ROUNDS = 3
FEW_DRAWS = 12


class PinnTarget(Target):
    """Unless the equations pin the state down, predictions have a last column for the log Occam factor."""

    def __init__(self, model: "Pinn", setup: Setup, context: Context, fitted: State, number: int = 0) -> None:
        super().__init__(setup, context)
        self._model, self._fitted, self._number = model, fitted, number
        model.restore({name: fitted[name] for name in ("anchor", "other", "can_grow")})
        self.anchor = model.anchor(setup)
        output = self.anchor.output
        self._is_pinned, self.gpu = output.rule == "pinned", output.gpu
        self.model_axes = self.model_axes if self._is_pinned else np.arange(self.prior.dimension)
        self._is_costly = output.num_entries > SLOW_ENTRIES
        self.slow = self._is_costly and 0 < len(self.model_axes) <= MOST_EMULATED_AXES
        # Otherwise it would depend on the prior of the state, which the user did not choose.
        self.has_evidence = self._is_pinned
        model.restore(model.state() | {"model_axes": self.model_axes})

    def located(self) -> tuple[Floats, Floats] | None:
        return None if self._fitted["rivals"] else (self.anchor.z, self.anchor.axes.T @ self.anchor.axes)

    def predict(self, z: Floats) -> Floats:
        predictions = np.concatenate([self._predict(z[i : i + 512]) for i in range(0, max(len(z), 1), 512)])
        self.count_runs(np.isnan(predictions.sum(-1)))
        return predictions

    def score(self, z: Array, predictions: Array) -> Floats:
        total = super().score(z, predictions) + (0 if self._is_pinned else predictions[..., -1])
        return np.where(np.isnan(total), -np.inf, total)

    def complete(self, z: Floats, rng: Generator) -> Values:
        return self.prior.values(z) | {Z_KEY: z, SEED_KEY: rng.integers(2**31, size=len(z))}

    def fitted(self, z: Floats, values: Values) -> Floats:
        return self.run(values, len(z))

    def review(self, draws: Draws, context: Context) -> Review:
        anchor, fitted = self.anchor, self._fitted
        context.progress("Checking the network", 0, None)
        count = min(max(num_draws_needed(len(self.model_axes)), FEW_DRAWS), 64) if self._is_costly else 4 * FEW_DRAWS
        z = draws.some(count)
        with np.errstate(all="ignore"):
            own = anchor.solve(z)
            residuals = checks.unseen_residuals(anchor, z[:FEW_DRAWS], own.weights[:FEW_DRAWS], 1000)
            move, bias = self._move(z, own) if fitted["other"] else (None, 0.0)
            faults, beyond_cure = verdict.network_faults(anchor, residuals, move), verdict.lost_start(anchor)
            if faults and not beyond_cure and fitted["can_grow"] and self._number < MAX_ROUNDS:
                return Review(converged=False, refined=self._refined(z, own, context))
            if self._is_costly and self.dimension and np.isfinite(own.weights).all():
                interpolant = fit_interpolant(anchor, z[:, self.model_axes], own.weights)
                self._model.restore(self._model.state() | {"interpolant": interpolant})
        faults = [*beyond_cure, *faults, *verdict.missed_modes(anchor, fitted["rivals"], draws.flat)]
        findings = [Finding("not_converged", fault) for fault in faults]
        return Review(
            converged=not faults,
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

    def _refined(self, z: Floats, own: Solution, context: Context) -> "PinnTarget":
        """Train on from the finer network, at the best of the draws in case the engine found a better mode."""

        def train(_: Generator) -> State:
            task = self.anchor.output.task
            finer = storage.from_plain(self._fitted["other"], task)
            heights = self.anchor.output.log_likelihood(z, own) - np.sum(z**2, axis=1) / 2
            if heights.max() > self.anchor.log_posterior + 1:
                best = z[np.argmax(heights)]
                finer = anchored(finer.output, best, finer.solve(best[None]).weights[0]) or finer
            trainer = Trainer(task, finer.z, progress=context.progress, losses=list(self._fitted["losses"]))
            return self._model.kept(refine(trainer, finer), trainer.losses)

        return PinnTarget(self._model, self.setup, self.context, context.once("network", train), self._number + 1)
