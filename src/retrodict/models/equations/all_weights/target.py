"""The all-weights posterior as the sampler sees it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.model import Probe
from retrodict.core.moves import Move
from retrodict.core.plain import State
from retrodict.core.prior import Values
from retrodict.core.setup import Setup
from retrodict.core.target import Review, Target
from retrodict.language.arrays import Array, Floats
from retrodict.models.equations.all_weights.density import Density
from retrodict.models.equations.all_weights.design import MOST_UNSEEN, Design, residual_size
from retrodict.models.equations.all_weights.redraw import redraw_units
from retrodict.models.equations.all_weights.training import train
from retrodict.models.equations.settings import PinnSettings

HIDDEN, OUTPUT = "weights:hidden", "weights:output"
"""Their keys among the values, where each weight is in units of its prior sd."""
MAX_STEPS = 6
_MOST_UNMOVED = 20
"""With so few hidden weights and the output layer integrated out, NUTS alone is quicker than any move beside it."""
_NUM_REVIEWED = 40


class WeightsTarget(Target):
    traceable, has_evidence = True, False

    def __init__(
        self, setup: Setup, context: Context, design: Design, settings: PinnSettings, state_probes: list[Probe]
    ) -> None:
        super().__init__(setup, context)
        self.design, self.settings, self.state_probes = design, settings, state_probes
        fit = design.fit
        self.density = Density(
            rows=fit.rows,
            likelihood=self.likelihood,
            conditioned=settings.physics == "conditioned" and bool(fit.rows.physics),
            fitted_z=fit.z,
            fitted_raw=fit.raw,
        )
        self.num_quick = self.density.num_normals
        self.num_latent = self.num_quick + fit.rows.network.num_hidden
        self.groups = np.concatenate([np.zeros(self.num_quick, np.intp), 1 + fit.rows.network.groups])
        # The move renews the last hidden layer, and only long trajectories carry the layers before it.
        self.depth = 10 if self.move is None else 6 if len(fit.rows.network.widths) == 1 else 9
        self.paces = np.ones(self.num_latent)
        if len(fit.rows.network.widths) > 1 and self.move:
            self.paces[self.groups >= self.groups.max() - 1] = 0.3
        self.covariance = fit.spread()[1]
        if not all(block.is_affine for block in fit.rows.blocks):
            self.density = self._with_enough_steps(self._around_fit(np.random.default_rng(0)))

    @property
    def move(self) -> Move | None:
        return None if self.density.integrated and self.num_latent <= _MOST_UNMOVED else self._redrawn

    def _redrawn(self, z: Floats, rng: Generator) -> Floats:
        with np.errstate(all="ignore"):
            return redraw_units(self.density, z, rng)

    def log_likelihood(self, z: Floats) -> Floats:
        return self._batched(self.density.log_likelihood, z)

    def traced_log_likelihood(self, z: Array) -> Array:
        import jax.numpy as xp

        return self.density.log_likelihood(z[None], xp)[0]

    def predict(self, z: Floats) -> Floats:
        return self.run(self._values(z, np.zeros((len(z), self.design.fit.output.size))), len(z))

    def complete(self, z: Floats, rng: Generator) -> Values:
        return self._values(z, rng.standard_normal((len(z), self.design.fit.output.size)))

    def fitted(self, z: Floats, values: Values) -> Floats:
        return self.run(values, len(z))

    def _values(self, z: Floats, spare_normals: Floats) -> Values:
        normals, hidden = self.density.split(z)
        output = self._batched(self.density.output_weights, z, spare_normals if self.density.integrated else normals)
        # Single precision halves the stored posterior, and its error is far below any weight's spread.
        return self.prior.values(z) | {HIDDEN: hidden.astype(np.float32), OUTPUT: output}

    def _batched(self, compute: Callable[..., Floats], *arrays: Floats) -> Floats:
        step = self.density.rows.batch_size
        with np.errstate(all="ignore"):
            return np.concatenate([compute(*(a[i : i + step] for a in arrays)) for i in range(0, len(arrays[0]), step)])

    def starts(self, count: int, rng: Generator) -> tuple[Floats, Floats]:
        """Each chain gets hidden weights of its own from the prior, trained only until they fit."""
        fit, points = self.design.fit, []
        with np.errstate(all="ignore"):
            for _ in range(count):
                anchor = rng.standard_normal(len(fit.anchor))
                own = train(replace(fit, hidden=anchor, anchor=anchor).with_best_output(fit.raw), tolerance=1.0)
                both = np.array([np.concatenate([f.z, np.zeros(self.num_quick), f.hidden]) for f in (own, fit)])
                points.append(both[0 if np.isfinite(own.loss + self.log_likelihood(both[:1])[0]) else 1])
        return np.array(points), self.covariance

    def watched(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Single weights have many equivalent modes. Their mean square and the state have one."""
        found = {
            "the mean square of the hidden weights": np.einsum("dw,dw->d", values[HIDDEN], values[HIDDEN])
            / values[HIDDEN].shape[1]
        }
        model = self.setup.model
        probes = self.state_probes
        for probe, answer in zip(probes, model.at(probes, self.setup, self.context)(values, np), strict=True):
            for index, draws in enumerate(answer.T):
                place = ", ".join(
                    f"{name} = {column[index]:.4g}" for name, column in probe.points.items() if name in model.domain
                )
                found[f"{probe.output} at {place}"] = draws
        return found

    def _around_fit(self, rng: Generator) -> Floats:
        """The fitted network, with parameters spread half as wide again as the posterior's."""
        fit = self.design.fit
        z = (
            rng.multivariate_normal(fit.z, 1.5**2 * self.covariance, _NUM_REVIEWED, method="eigh", check_valid="ignore")
            if len(fit.z)
            else np.empty((_NUM_REVIEWED, 0))
        )
        return np.hstack([z, rng.standard_normal((len(z), self.num_quick)), np.tile(fit.hidden, (len(z), 1))])

    def _with_enough_steps(self, z: Floats) -> Density:
        density = self.density
        while density.num_steps < MAX_STEPS:
            longer = replace(density, num_steps=density.num_steps + 1)
            change = self._batched(longer.log_likelihood, z) - self._batched(density.log_likelihood, z)
            if np.mean(np.abs(change - np.median(change)) < 0.5) > 0.85:
                break
            density = longer
        return density

    def review(self, draws: Draws, context: Context) -> Review:
        z = draws.flat[:: max(1, len(draws.flat) // _NUM_REVIEWED)]
        values = self.complete(z, context.rng("review"))
        with np.errstate(all="ignore"):
            unseen = residual_size(self.design.unseen, z, values[HIDDEN], values[OUTPUT])
        rough = self._conditioning_error(z) > 0.1
        if rough and draws.converged and self.density.num_steps < MAX_STEPS:
            finer = copy.copy(self)
            finer.density = replace(self.density, num_steps=min(self.density.num_steps + 2, MAX_STEPS))
            return Review(converged=False, refined=finer)
        findings = self._findings(unseen, rough)
        return Review(
            converged=all(finding.kind != "not_converged" for finding in findings),
            findings=findings,
            details=self._details(unseen),
            record={"loss": np.array(self.design.fit.losses)},
        )

    def _conditioning_error(self, z: Floats) -> float:
        """How much two more Gauss-Newton steps would change the log density from draw to draw."""
        density, rows = self.density, self.density.rows
        if not density.conditioned or all(block.is_affine for block in rows.physics):
            return 0.0

        def log_conditioning(density: Density, z: Floats) -> Floats:
            units = rows.units(density.split(z)[1])
            return density.log_conditioning(density.matrices(self.prior.values(z), units), units)

        now, later = (
            self._batched(partial(log_conditioning, replace(density, num_steps=density.num_steps + more)), z)
            for more in (0, 2)
        )
        return float(np.nan_to_num(np.std(later - now), nan=np.inf))

    def _findings(self, unseen: float, rough: bool) -> list[Finding]:
        settings, findings = self.settings, []
        # A network that the user fixed is the stated problem, however well it stands for the equations.
        kind = "network" if settings.layers else "not_converged"
        remedy = 'Give [pinn] more `layers` or `points`, or leave weights = "all" out.'
        if unseen > MOST_UNSEEN:
            message = f"Between the collocation points the equations are missed by {unseen:.3g} residual sds. {remedy}"
            findings.append(Finding(kind, message))
        if not self.design.is_tight:
            message = f"The network cannot meet the equations as closely as these readings call for. {remedy}"
            findings.append(Finding(kind, message))
        if rough:
            message = (
                "The equations are too nonlinear across this posterior for the conditioning to be accurate. "
                'Give narrower priors, or leave weights = "all" out of [pinn].'
            )
            findings.append(Finding("not_converged", message))
        return findings

    def _details(self, unseen: float) -> State:
        fit, network = self.design.fit, self.design.fit.rows.network
        z = fit.z[None]
        values = self.prior.values(z) | {HIDDEN: fit.hidden[None], OUTPUT: fit.output[None]}
        return {
            "weights": "all",
            "physics": self.settings.physics,
            "layers": network.widths,
            "activation": network.activation,
            "num_weights": network.num_hidden + network.num_output_weights,
            "points": self.design.num_points if fit.rows.physics else 0,
            "residual_sd": {
                block.site.place: float(sd) for block, sd in zip(fit.rows.physics, fit.rows.residual_sds, strict=True)
            },
            "unseen_residual": unseen,
            "output_layer": "integrated" if self.density.integrated else "sampled",
            "point_estimate": {name: float(x[0]) for name, x in self.reported(z, values).items()},
        }
