"""The all-weights posterior as the sampler sees it."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.guided import Move
from retrodict.core.model import Probe
from retrodict.core.prior import Values
from retrodict.core.setup import Setup
from retrodict.core.target import LARGE_DRAW, Review, Target
from retrodict.language.arrays import Array, Floats
from retrodict.models.equations.all_weights.blueprint import MOST_UNSEEN, Blueprint, residual_size
from retrodict.models.equations.all_weights.linearisation import MAX_STEPS, NUM_TRIED, density_of, is_rough
from retrodict.models.equations.all_weights.redraw import redraw_units
from retrodict.models.equations.all_weights.training import train
from retrodict.models.equations.all_weights.verdict import described, faults
from retrodict.models.equations.settings import PinnSettings

HIDDEN, OUTPUT = "weights:hidden", "weights:output"
"""Their keys among the values, where each weight is in units of its prior sd."""
_MOST_UNMOVED = 20
"""With so few hidden weights and the output layer integrated out, NUTS alone is quicker than any move beside it."""


class WeightsTarget(Target):
    traceable, has_evidence = True, False

    def __init__(
        self,
        setup: Setup,
        context: Context,
        blueprint: Blueprint,
        settings: PinnSettings,
        state_probes: list[Probe],
        larger: Callable[[], Target] | None,
    ) -> None:
        super().__init__(setup, context)
        self.blueprint, self.settings, self.state_probes = blueprint, settings, state_probes
        self._larger, fit = larger, blueprint.fit
        self.covariance = fit.spread()[1]
        self.density = density_of(fit, self.covariance, self.likelihood, settings.physics == "conditioned")
        self.num_quick = self.density.num_normals
        self.num_latent = self.num_quick + fit.rows.network.num_hidden
        self.groups = np.concatenate([np.zeros(self.num_quick, np.intp), 1 + fit.rows.network.groups])
        # The move renews the last hidden layer, and only long trajectories carry the layers before it.
        self.depth = 10 if self.move is None else 6 if len(fit.rows.network.widths) == 1 else 9
        self.paces, self.acceptance = np.ones(self.num_latent), 0.95
        if len(fit.rows.network.widths) > 1 and self.move:
            self.paces[self.groups >= self.groups.max() - 1] = 0.3
            # Those trajectories run to their full length whatever the step, and with longer steps some diverge.
            self.acceptance = 0.9875

    @property
    def is_large(self) -> bool:
        rows = self.blueprint.fit.rows
        return len(rows.inputs[()]) * (rows.network.num_hidden + rows.network.num_output_weights) >= LARGE_DRAW

    @property
    def move(self) -> Move | None:
        return None if self.density.integrated and self.num_latent <= _MOST_UNMOVED else self._redrawn

    def _redrawn(self, z: Floats, rng: Generator) -> Floats:
        with np.errstate(all="ignore"):
            return redraw_units(self.density, z, rng)

    def log_likelihood(self, z: Floats) -> Floats:
        return self.density.in_batches(self.density.log_likelihood, z)

    def traced_log_likelihood(self, z: Array) -> Array:
        import jax.numpy as xp

        return self.density.log_likelihood(z[None], xp)[0]

    def predict(self, z: Floats) -> Floats:
        return self.run(self._values(z, np.zeros((len(z), self.blueprint.fit.output.size))), len(z))

    def complete(self, z: Floats, rng: Generator) -> Values:
        return self._values(z, rng.standard_normal((len(z), self.blueprint.fit.output.size)))

    def fitted(self, z: Floats, values: Values) -> Floats:
        return self.run(values, len(z))

    def _values(self, z: Floats, spare_normals: Floats) -> Values:
        normals, hidden = self.density.split(z)
        output = self.density.in_batches(
            self.density.output_weights, z, spare_normals if self.density.integrated else normals
        )
        # Single precision halves the stored posterior, and its error is far below any weight's spread.
        return self.prior.values(z) | {HIDDEN: hidden.astype(np.float32), OUTPUT: output}

    def starts(self, count: int, rng: Generator) -> tuple[Floats, Floats]:
        """Each chain gets hidden weights of its own from the prior, trained only until they fit."""
        fit, points = self.blueprint.fit, []
        with np.errstate(all="ignore"):
            for _ in range(count):
                tether = rng.standard_normal(len(fit.tether))
                own = train(replace(fit, hidden=tether, tether=tether).with_best_output(fit.raw), tolerance=1.0)
                both = np.array([np.concatenate([f.z, np.zeros(self.num_quick), f.hidden]) for f in (own, fit)])
                points.append(both[0 if np.isfinite(own.loss + self.log_likelihood(both[:1])[0]) else 1])
        return np.array(points), self.covariance

    def watched(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Single weights have many equivalent modes. Their mean square and the state have one."""
        hidden, model, probes = self.density.split(z)[1], self.setup.model, self.state_probes
        found = {"the mean square of the hidden weights": np.vecdot(hidden, hidden) / hidden.shape[1]}
        for probe, answer in zip(probes, model.at(probes, self.setup, self.context)(values, np), strict=True):
            for index, draws in enumerate(answer.T):
                place = ", ".join(
                    f"{name} = {column[index]:.4g}" for name, column in probe.points.items() if name in model.domain
                )
                found[f"{probe.output} at {place}"] = draws
        return found

    def review(self, draws: Draws, context: Context) -> Review:
        z, fit = draws.flat[:: max(1, len(draws.flat) // NUM_TRIED)], self.blueprint.fit
        values = self.complete(z, context.rng("review"))
        with np.errstate(all="ignore"):
            unseen = residual_size(self.blueprint.unseen, z, values[HIDDEN], values[OUTPUT])
            rough = is_rough(self.density, z, context.rng("linearisation"))
        if unseen > MOST_UNSEEN and self._larger and not context.max_runs:
            return Review(converged=False, refined=self._larger())
        if rough and draws.converged and self.density.num_steps < MAX_STEPS:
            finer = copy.copy(self)
            finer.density = replace(self.density, num_steps=min(self.density.num_steps + 2, MAX_STEPS))
            return Review(converged=False, refined=finer)
        findings = faults(self.blueprint, self.settings, unseen, rough)
        at_fit = self.prior.values(fit.z[None]) | {HIDDEN: fit.hidden[None], OUTPUT: fit.output[None]}
        details = described(self.blueprint, self.settings) | {
            "unseen_residual": unseen,
            "output_layer": "integrated" if self.density.integrated else "sampled",
            "point_estimate": {name: float(x[0]) for name, x in self.reported(fit.z[None], at_fit).items()},
        }
        converged = all(finding.kind != "not_converged" for finding in findings)
        return Review(converged=converged, findings=findings, details=details, record={"loss": np.array(fit.losses)})
