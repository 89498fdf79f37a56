"""The all-weights posterior as the sampler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.random import Generator

from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review
from retrodict.inference.parts import LARGE_DRAW, Gradient, HiddenState, Latent, Predictor
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.row_set import RowSet
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.bpinn.all_weights.blocks import Builder
from retrodict.models.bpinn.all_weights.blueprint import MOST_UNSEEN, Blueprint, choose, residual_size
from retrodict.models.bpinn.all_weights.density import Density
from retrodict.models.bpinn.all_weights.linearisation import MAX_STEPS, NUM_TRIED, density_of, is_rough
from retrodict.models.bpinn.all_weights.network import Network
from retrodict.models.bpinn.all_weights.redraw import redraw_units
from retrodict.models.bpinn.all_weights.rows import Rows
from retrodict.models.bpinn.all_weights.training import train
from retrodict.models.bpinn.all_weights.verdict import described, faults
from retrodict.priors.prior import Values, take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import Schema

HIDDEN, OUTPUT = "weights:hidden", "weights:output"
"""Their keys among the values, where each weight is in units of its prior sd."""
_MOST_UNMOVED = 20
"""With so few hidden weights and the output layer integrated out, NUTS alone is quicker than any move beside it."""
_NUM_WATCHED_POINTS = 3
NETWORK = Schema(Network, "widths", "activation", "centre", "half_span", "weight_sds", "bias_sds", "offsets", "scales")


def bound(builder: Builder, network: Network, probes: Sequence[Probe]) -> Forward:
    """For values that hold the weights."""
    blocks = [builder.of_output(p.output, p.orders, RowSet(p.place, p.points, p.size, p.rows)) for p in probes]
    rows = Rows(network, builder.prior, [], blocks, np.empty(0))

    def forward(values: Values, xp: Namespace) -> list[Array]:
        count, parts = len(values[HIDDEN]), []
        for start in range(0, count, rows.batch_size):
            some = take(values, slice(start, start + rows.batch_size))
            parts.append(rows.residuals(some, rows.raw(rows.units(some[HIDDEN], xp), some[OUTPUT], xp), xp))
        return [xp.concatenate(column) for column in zip(*parts, strict=True)]

    return forward


@dataclass(frozen=True, eq=False)
class AllWeightsFit:
    builder: Builder
    likelihood: Likelihood
    blueprint: Blueprint
    covariance: Floats
    density: Density

    @classmethod
    def trained(
        cls, builder: Builder, likelihood: Likelihood, context: Context, num_skipped: int = 0
    ) -> "AllWeightsFit":
        with np.errstate(all="ignore"):
            blueprint = choose(builder, likelihood, context, num_skipped)
            covariance, is_conditioned = blueprint.fit.spread()[1], builder.model.settings.physics == "conditioned"
            density = density_of(blueprint.fit, covariance, likelihood, is_conditioned)
        return cls(builder, likelihood, blueprint, covariance, density)

    @property
    def network(self) -> Network:
        return self.blueprint.fit.rows.network

    @cached_property
    def target(self) -> Target:
        density, network, fit = self.density, self.network, self.blueprint.fit
        forward = bound(self.builder, network, self.likelihood.probes)
        hidden = HiddenState(
            draw=lambda z, rng: self._weights(z, rng.standard_normal((len(z), fit.output.size))),
            predict=lambda values: self.likelihood.run(forward, values),
        )

        def predict(z: Floats) -> Floats:
            return hidden.predict(self.builder.prior.values(z) | self._weights(z, np.zeros((len(z), fit.output.size))))

        def traced(z: Array) -> Array:
            import jax.numpy as xp

            return density.log_likelihood(z[None], xp)[0]

        is_large = len(fit.rows.inputs[()]) * (network.num_hidden + network.num_output_weights) >= LARGE_DRAW
        predictor = Predictor(predict, log_likelihood=partial(density.in_batches, density.log_likelihood))
        gradient = Gradient.by_jax(traced, is_large)
        return Target(self.builder.prior, self.likelihood, predictor, gradient, latent=self._latent(), hidden=hidden)

    def prepared(self) -> Prepared:
        state = {"network": NETWORK.dump(self.network), "solves": self.builder.solve_columns}
        return Prepared(self.target, state, self._review, has_evidence=False)

    def _latent(self) -> Latent:
        density, is_deep = self.density, len(self.network.widths) > 1
        groups = np.concatenate([np.zeros(density.num_normals, np.intp), 1 + self.network.groups])
        has_move = not density.integrated or len(groups) > _MOST_UNMOVED
        # The move renews the last hidden layer, and only long trajectories carry the layers before it.
        # Those run to their full length whatever the step, and with longer steps some diverge.
        return Latent(
            groups=groups,
            inverse_mass_scales=np.where((is_deep and has_move) & (groups >= groups.max() - 1), 0.3, 1.0),
            num_whitened=density.num_normals,
            tree_depth=10 if not has_move else 9 if is_deep else 6,
            acceptance=0.9875 if is_deep and has_move else 0.95,
            gibbs_move=self._redrawn if has_move else None,
            starts=self._starts,
            watched=self._watched,
            remedy='leave weights = "all" out of [pinn]',
        )

    def _redrawn(self, z: Floats, rng: Generator) -> Floats:
        with np.errstate(all="ignore"):
            return redraw_units(self.density, z, rng)

    def _weights(self, z: Floats, spare_normals: Floats) -> Values:
        normals, hidden = self.density.split(z)
        output = self.density.in_batches(
            self.density.output_weights, z, spare_normals if self.density.integrated else normals
        )
        # Single precision halves the stored posterior, and its error is far below any weight's spread.
        return {HIDDEN: hidden.astype(np.float32), OUTPUT: output}

    def _starts(self, count: int, rng: Generator) -> tuple[Floats, Floats]:
        """Each chain gets hidden weights of its own from the prior, trained only until they fit."""
        fit, points = self.blueprint.fit, []
        with np.errstate(all="ignore"):
            for _ in range(count):
                tether = rng.standard_normal(len(fit.tether))
                own = train(replace(fit, hidden=tether, tether=tether).with_best_output(fit.raw), tolerance=1.0)
                both = np.array(
                    [np.concatenate([f.z, np.zeros(self.density.num_normals), f.hidden]) for f in (own, fit)]
                )
                points.append(both[0 if np.isfinite(own.loss + self.target.log_likelihood(both[:1])[0]) else 1])
        return np.array(points), self.covariance

    def _watched(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Single weights have many equivalent modes. Their mean square, and each state at a few points, have one."""
        hidden, system = self.density.split(z)[1], self.builder.system
        inside = system.geometry.interior(_NUM_WATCHED_POINTS)
        points = dict(zip(system.coordinates, inside.T, strict=True))
        places = [", ".join(f"{name} = {x[i]:.4g}" for name, x in points.items()) for i in range(len(inside))]
        points |= {name: np.repeat(column[:1], len(inside)) for name, column in self.builder.solve_columns.items()}
        probes = [Probe(state, (0,) * len(points), points, len(inside), "[model] states") for state in system.states]
        found = {"the mean square of the hidden weights": np.vecdot(hidden, hidden) / hidden.shape[1]}
        for state, answer in zip(system.states, bound(self.builder, self.network, probes)(values, np), strict=True):
            found |= {f"{state} at {place}": draws for place, draws in zip(places, answer.T, strict=True)}
        return found

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        blueprint, density, settings = self.blueprint, self.density, self.builder.model.settings
        z, fit = draws.flat[:: max(1, len(draws.flat) // NUM_TRIED)], blueprint.fit
        values = completed(self.target, z, context.rng("review"))
        with np.errstate(all="ignore"):
            unseen = residual_size(blueprint.unseen, z, values[HIDDEN], values[OUTPUT])
            rough = is_rough(density, z, context.rng("linearisation"))
        if unseen > MOST_UNSEEN and blueprint.next_network and not context.max_runs:
            return self.trained(self.builder, self.likelihood, context, blueprint.next_network).prepared()
        if rough and draws.converged and density.num_steps < MAX_STEPS:
            return replace(self, density=replace(density, num_steps=min(density.num_steps + 2, MAX_STEPS))).prepared()
        at_fit = self.builder.prior.values(fit.z[None]) | {HIDDEN: fit.hidden[None], OUTPUT: fit.output[None]}
        details = described(blueprint, settings) | {
            "unseen_residual": unseen,
            "output_layer": "integrated" if density.integrated else "sampled",
            "point_estimate": {name: float(x[0]) for name, x in reported(self.target, fit.z[None], at_fit).items()},
        }
        findings = faults(blueprint, settings, unseen, rough)
        return Review(findings=findings, details=details, record={"loss": np.array(fit.losses)})
