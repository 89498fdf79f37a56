"""The B-PINN of Yang, Meng and Karniadakis (2021), in which a sampler moves every weight."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.random import Generator

from retrodict.errors import Finding, ProblemError
from retrodict.extras import NUTS_LIBRARIES, require
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review, Scope
from retrodict.inference.parts import LARGE_DRAW, Gradient, HiddenState, Latent, Predictor
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Array, Floats
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.bpinn.all_weights.architecture import MAX_UNSEEN, Architecture, choose, residual_size
from retrodict.models.bpinn.all_weights.assembly import Assembly
from retrodict.models.bpinn.all_weights.blocks import probe_block
from retrodict.models.bpinn.all_weights.density import MAX_STEPS, NUM_TRIED, JointDensity, density_of, is_rough
from retrodict.models.bpinn.all_weights.network import Perceptron
from retrodict.models.bpinn.all_weights.redraw import FEW_PROPOSALS, redraw_units
from retrodict.models.bpinn.all_weights.training import train
from retrodict.models.bpinn.shared.model import NetworkModel, review_of
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.rows import in_batches
from retrodict.priors.prior import Values
from retrodict.problem.dataset import label_of
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import Schema, State

HIDDEN, OUTPUT = "weights:hidden", "weights:output"
"""Their keys among the values, where each weight is in units of its prior sd."""
NETWORK = Schema(
    Perceptron, "widths", "activation", "centre", "half_span", "weight_sds", "bias_sds", "offsets", "scales"
)
MAX_WEIGHTS_UNMOVED = 20
"""With so few hidden weights and the output layer integrated out, NUTS alone is quicker than any move beside it."""
NUM_WATCHED_POINTS = 3  # For each state. Every one is another R-hat that must pass.


@dataclass(frozen=True, kw_only=True, eq=False)
class AllWeights(NetworkModel):
    def train(self, task: Task, scope: Scope, context: Context) -> Prepared:
        if len(task.formulation.settings.layers or ()) > 1:  # Said before the training, which takes long.
            require('Sampling a deep network with weights = "all"', *NUTS_LIBRARIES)
        return AllWeightsFit.trained(task, context).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        if not state:
            raise ProblemError(
                'With weights = "all" the state is known only after a fit. Leave that key out of [pinn] for this.'
            )
        task = replace(self.task(scope), table=state["solves"])
        for probe in probes:
            is_new = task.experiments_of(probe) >= task.num_experiments
            if is_new.any():
                asked = ", ".join(f"{name} = {label_of(probe.points[name][is_new.argmax()])}" for name in task.table)
                raise ProblemError(
                    f"{probe.place}: the network was not trained for {asked}. Ask for a fitted experiment."
                )
        return bound(task, NETWORK.load(state["network"]), probes)


def bound(task: Task, network: Perceptron, probes: Sequence[Probe]) -> Forward:
    """For values that hold the weights."""
    assembly = Assembly(network, task.prior, [], [probe_block(task, probe) for probe in probes], np.empty(0))

    def answers(values: Values) -> list[Array]:
        return assembly.residuals(values, assembly.raw(assembly.units(values[HIDDEN]), values[OUTPUT]))

    return lambda values, xp: in_batches(answers, assembly.batch_size, values)


@dataclass(frozen=True, eq=False)
class AllWeightsFit:
    """The posterior as the sampler sees it, and the verdict on its draws."""

    task: Task
    architecture: Architecture
    covariance: Floats
    density: JointDensity

    @classmethod
    @np.errstate(all="ignore")
    def trained(cls, task: Task, context: Context, num_skipped: int = 0) -> "AllWeightsFit":
        architecture = choose(task, context, num_skipped)
        covariance = architecture.estimate.laplace()[1]
        return cls(task, architecture, covariance, density_of(task, architecture.estimate, covariance))

    @property
    def network(self) -> Perceptron:
        return self.density.assembly.network

    @cached_property
    def target(self) -> Target:
        density, network, prior, likelihood = self.density, self.network, self.task.prior, self.task.likelihood
        forward, size = bound(self.task, network, likelihood.probes), network.num_output_weights
        hidden = HiddenState(
            draw=lambda z, rng: self._weights(z, rng.standard_normal((len(z), size))),
            predict=lambda values: likelihood.run(forward, values),
        )

        def predict(z: Floats) -> Floats:
            return hidden.predict(prior.values(z) | self._weights(z, np.zeros((len(z), size))))

        def traced(z: Array) -> Array:
            import jax.numpy as xp

            return density.log_likelihood(z[None], xp)[0]

        predictor = Predictor(predict, log_likelihood=partial(density.in_batches, density.log_likelihood))
        gradient = Gradient.by_jax(traced, len(density.assembly.inputs[()]) * network.num_weights >= LARGE_DRAW)
        return Target(prior, likelihood, predictor, gradient, latent=self._latent(), hidden=hidden)

    def prepared(self) -> Prepared:
        state = {"network": NETWORK.dump(self.network), "solves": self.task.table}
        return Prepared(self.target, state, self._review, has_evidence=False)

    def _latent(self) -> Latent:
        density, is_deep = self.density, len(self.network.widths) > 1
        groups = np.concatenate([np.zeros(density.num_normals, np.intp), 1 + density.rotation.groups])
        is_last = np.arange(len(groups)) >= len(groups) - math.prod(self.network.shapes[-1])
        has_move = not density.integrated or len(groups) > MAX_WEIGHTS_UNMOVED
        # The move renews the last hidden layer, and only long trajectories carry the layers before it.
        # Those never turn, whatever the step, and with longer steps some diverge.
        return Latent(
            groups=groups,
            inverse_mass_scales=np.where((is_deep and has_move) & is_last, 0.5, 1.0),
            num_whitened=density.num_normals,
            longest_path=1024 if not has_move else 256 if is_deep else 64,
            never_turns=is_deep and has_move,
            acceptance=0.9875 if is_deep and has_move else 0.95,
            gibbs_move=(lambda z, rng: redraw_units(density, z[None], rng)[0]) if has_move else None,
            sweep=None if is_deep else partial(redraw_units, density, num_proposals=FEW_PROPOSALS),
            starts=self._starts,
            watched=self._watched,
            remedy='leave weights = "all" out of [pinn]',
        )

    def _weights(self, z: Floats, spare_normals: Floats) -> Values:
        density = self.density

        def of_batch(z: Floats, spare_normals: Floats) -> Values:
            normals, hidden = density.split(z)
            output = density.output_weights(z, spare_normals if density.integrated else normals)
            # Single precision halves the stored posterior, and its error is far below any weight's spread.
            return {HIDDEN: hidden.astype(np.float32), OUTPUT: output}

        return density.in_batches(of_batch, z, spare_normals)

    @np.errstate(all="ignore")
    def _starts(self, count: int, rng: Generator) -> tuple[Floats, Floats]:
        """Each chain gets hidden weights of its own from the prior, trained only until they fit."""
        best, points = self.architecture.estimate, []
        for draw in rng.standard_normal((count, len(best.hidden))):
            own = train(replace(best, hidden=draw, prior_draw=draw).with_best_output(best.raw), min_gain=1.0)
            leading = np.pad([own.z, best.z], [(0, 0), (0, self.density.num_normals)])
            both = self.density.with_hidden(leading, np.array([own.hidden, best.hidden]))
            points.append(both[0 if np.isfinite(own.loss + self.target.log_likelihood(both[:1])[0]) else 1])
        return np.array(points), self.covariance

    def _watched(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Single weights have many equivalent modes. Their mean square, and each state at a few points, have one."""
        hidden, system = z[:, -self.network.num_hidden :], self.task.formulation.system
        inside = system.geometry.interior(NUM_WATCHED_POINTS)
        points = dict(zip(system.coordinates, inside.T, strict=True))
        places = [", ".join(f"{name} = {x[i]:.4g}" for name, x in points.items()) for i in range(len(inside))]
        points |= {name: np.repeat(column[:1], len(inside)) for name, column in self.task.table.items()}
        probes = [Probe(state, (0,) * len(points), points, len(inside), "[model] states") for state in system.states]
        found = {"the mean square of the hidden weights": np.vecdot(hidden, hidden) / hidden.shape[1]}
        for state, answer in zip(system.states, bound(self.task, self.network, probes)(values, np), strict=True):
            found |= {f"{state} at {place}": draws for place, draws in zip(places, answer.T, strict=True)}
        return found

    @np.errstate(all="ignore")
    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        architecture, density, assembly = self.architecture, self.density, self.density.assembly
        z, best = draws.some(NUM_TRIED), architecture.estimate
        values = completed(self.target, z, context.rng("review"))
        unseen = residual_size(architecture.unseen, z, values[HIDDEN], values[OUTPUT])
        rough = is_rough(density, z, context.rng("linearisation"))
        if unseen > MAX_UNSEEN and architecture.next_network and not context.max_runs:
            return self.trained(self.task, context, architecture.next_network).prepared()
        if rough and draws.converged and density.num_steps < MAX_STEPS:
            return replace(self, density=replace(density, num_steps=min(density.num_steps + 2, MAX_STEPS))).prepared()
        places = [block.row_set.place for block in assembly.physics]
        details = {
            "layers": self.network.widths,
            "activation": self.network.activation,
            "num_weights": self.network.num_weights,
            "points": architecture.num_points if assembly.physics else 0,
            "residual_sd": dict(zip(places, assembly.residual_sds.tolist(), strict=True)),
            "unseen_residual": unseen,
            "output_layer": "integrated" if density.integrated else "sampled",
        }
        at_best = best.values | {HIDDEN: best.hidden[None], OUTPUT: best.output[None]}
        estimate = reported(self.target, best.z[None], at_best)
        return review_of(self.task, list(self._faults(unseen, rough)), details, estimate, best.losses)

    def _faults(self, unseen: float, rough: bool) -> Iterator[Finding]:
        # A network that the user fixed is the stated problem, however well it stands for the equations.
        kind = "network" if self.task.formulation.settings.layers else "not_converged"
        remedy = 'Give [pinn] more `layers` or `points`, or leave weights = "all" out.'
        if unseen > MAX_UNSEEN:
            message = f"Between the collocation points the equations are missed by {unseen:.3g} residual sds."
            yield Finding(kind, f"{message} {remedy}")
        if not self.architecture.is_tight:
            message = "The network cannot meet the equations as closely as these readings call for."
            yield Finding(kind, f"{message} {remedy}")
        if rough:
            message = "The equations are too nonlinear across this posterior for the conditioning to be accurate."
            yield Finding("not_converged", f'{message} Give narrower priors, or leave weights = "all" out of [pinn].')
