"""The posterior of the parameters, with the network's output weights integrated out."""

from dataclasses import replace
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
from retrodict.models.equations.pinn import checks, storage
from retrodict.models.equations.pinn.description import described
from retrodict.models.equations.pinn.growth import refine
from retrodict.models.equations.pinn.interpolant import fit_interpolant, num_draws_needed
from retrodict.models.equations.pinn.search import anchored
from retrodict.models.equations.pinn.trainer import Trainer

if TYPE_CHECKING:
    from retrodict.models.equations.pinn.model import Pinn

Z_KEY, SEED_KEY = "pinn:z", "pinn:seed"
"""What marks values as posterior draws: their `z`, and a seed for the part of the state that the physics leaves free."""

SLOW_ENTRIES = 100_000
"""About a millisecond a step."""
MOST_EMULATED_AXES = 8
MAX_ROUNDS = 3


class PinnTarget(Target):
    """Unless the equations pin the state down, predictions have a last column for the log Occam factor."""

    def __init__(self, model: "Pinn", setup: Setup, context: Context, fitted: State, number: int = 0) -> None:
        super().__init__(setup, context)
        self._model, self._fitted, self._number = model, fitted, number
        self.anchor = storage.from_plain(fitted["anchor"], model.task(setup))
        output = self.anchor.output
        self._is_pinned = output.rule == "pinned"
        self.model_axes = self.prior.axes(model.parameters) if self._is_pinned else np.arange(self.prior.dimension)
        self.model_axes = np.union1d(self.model_axes, self.prior.axes(setup.model_parameters))
        self._is_large = output.num_entries > SLOW_ENTRIES
        self.slow = self._is_large and 0 < len(self.model_axes) <= MOST_EMULATED_AXES
        self.has_evidence = output.rule != "penalty"
        model.restore({"anchor": fitted["anchor"], "model_axes": self.model_axes})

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
        anchor, output = self.anchor, self.anchor.output
        context.progress("Checking the network", 0, None)
        count = min(max(num_draws_needed(len(self.model_axes)), 16), 64) if self._is_large else 48
        z = draws.flat[np.linspace(0, len(draws.flat) - 1, count if self.dimension else 1).astype(int)]
        with np.errstate(all="ignore"):
            own = anchor.solve(z)
            residuals = checks.unseen_residuals(anchor, z[:16], own.weights[:16], 1000)
            move = None
            if self._fitted["other"]:
                other, some = (
                    storage.from_plain(self._fitted["other"], output.task),
                    slice(16 if self._is_large else None),
                )
                shares = np.full(len(z[some]), 1 / len(z[some]))
                move = checks.posterior_move(anchor, other, z[some], own.take(some), shares)
            if self._is_large and self.dimension and np.isfinite(own.weights).all():
                interpolant = fit_interpolant(anchor, z[:, self.model_axes], own.weights)
                self._model.restore(self._model.state() | {"interpolant": interpolant})
        faults = self._faults(residuals, move)
        if faults and move is not None and self._fitted["can_grow"] and self._number < MAX_ROUNDS:
            return Review(converged=False, refined=self._refined(z, output.log_likelihood(z, own), context))
        faults += self._missed_modes(draws.flat)
        findings = [Finding("not_converged", fault) for fault in faults]
        if output.rule == "penalty":
            findings.append(Finding("penalty", _PENALTY))
        details = described(anchor) | {"unseen_residuals": residuals, "finer_network_moves_sd": move}
        record = {"loss": self._fitted["losses"]}
        return Review(converged=not faults, findings=findings, details=details, record=record)

    def _predict(self, z: Floats) -> Floats:
        if self._is_pinned:
            z = np.where(np.isin(np.arange(z.shape[1]), self.model_axes), z, self.anchor.z)
        with np.errstate(all="ignore"):
            solution = self.anchor.solve(z)
        predictions = self.anchor.output.readings.predictions(self.prior.values(z), solution.weights)
        return predictions if self._is_pinned else np.column_stack([predictions, solution.log_occam])

    def _faults(self, residuals: dict[str, dict[str, float]], move: float | None) -> list[str]:
        settings = self._model.settings
        remedy = (
            "Widen [pinn] layers, add points, or leave [pinn] out so that the network is chosen for you."
            if self._model.is_stated or settings.points or settings.residual_sd
            else 'Smooth any step or sharp corner in the problem, shorten the domain, or try method = "solver".'
        )
        faults = [
            f"The network cannot represent the state. At unseen points the residual of {line} is "
            f"{residuals[line]['relative']:.1%} of its terms. {remedy}"
            for line in checks.unmet_lines(self.anchor, residuals)
        ]
        if move is None and not self._model.is_stated and settings.physics != "penalty":
            faults.append(f"There is no room for a second network to check the first against. {remedy}")
        if move is not None and not move < 1.75 * checks.TOLERANCE:
            faults.append(
                f"At the limit of its size, refining the network still moves the posterior by {move:.2g} sd. {remedy}"
            )
        return faults

    def _missed_modes(self, z: Floats) -> list[str]:
        modes = [self.anchor, *(replace(self.anchor, z=m["z"], axes=m["axes"]) for m in self._fitted["rivals"])]
        log_masses = np.array([self.anchor.log_mass, *(mode["log_mass"] for mode in self._fitted["rivals"])])
        counted = [mode for mode, log_mass in zip(modes, log_masses, strict=True) if log_mass > log_masses.max() - 4]
        if len(modes) == 1 or all(mode.is_near(z).any() for mode in counted):
            return []
        return [
            "The posterior has several modes and the draws miss one. Choose between them with `require` or the priors."
        ]

    def _refined(self, z: Floats, log_likelihoods: Floats, context: Context) -> "PinnTarget":
        """Train on from the finer network, at the best of the draws in case the engine found a better mode."""

        def train(_: Generator) -> State:
            task = self.anchor.output.task
            finer = storage.from_plain(self._fitted["other"], task)
            heights = log_likelihoods - np.sum(z**2, axis=1) / 2
            if heights.max() > self.anchor.log_posterior + 1:
                best = z[np.argmax(heights)]
                finer = anchored(finer.output, best, finer.solve(best[None]).weights[0]) or finer
            trainer = Trainer(task, finer.z, progress=context.progress, losses=list(self._fitted["losses"]))
            return self._model.kept(refine(trainer, finer), trainer.losses)

        with np.errstate(all="ignore"):
            fitted = context.once("network", train)
        return PinnTarget(self._model, self.setup, self.context, fitted, self._number + 1)


_PENALTY = (
    'With physics = "penalty" the posterior favours parameters that make the equations easy for the network, and so '
    "is not that of your priors. Leave physics out unless you are reproducing a published fit."
)
