"""The measurements as functions of the output weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Probe
from retrodict.models.bpinn.last_layer.band import full_bands
from retrodict.models.bpinn.last_layer.design import Design
from retrodict.models.bpinn.last_layer.evaluator import Evaluator
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.shared.task import Task, as_normal
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.correlated import Correlated
from retrodict.priors.prior import Values

HEAVY_TAILED = ("student_t", "laplace", "halfcauchy")
RELATIVE_STEP, LEAST_STEP = 1e-5, 1e-9  # Of central differences: shares of a channel's value and of its typical size.


class Probed:
    """Answers probes from output weights. Probes at the same points share their work."""

    def __init__(self, task: Task, network: Network, probes: Sequence[Probe]) -> None:
        highest = network.layer.axes[0].degree - 1 if isinstance(network.layer, SplineLayer) else np.inf
        for probe in probes:
            if max(probe.orders) > highest:
                raise ProblemError(
                    f"{probe.place}: the network gives derivatives up to order {highest}. Ask for a lower one."
                )
        groups = _same_points(probes)
        self._order = np.argsort([index for group in groups for index in group])
        self.evaluators = []
        for group in groups:
            formulas = task.formulation.formulas([task.formulation.state_of(probes[i]) for i in group])
            self.evaluators.append(Evaluator(formulas, task.sites_of(probes[group[0]]), network, task.prior))

    def __call__(self, values: Values, weights: Floats) -> list[Floats]:
        return self.from_channels(values, self.channels(weights))

    def channels(self, weights: Floats) -> list[Floats]:
        return [evaluator.design.values(weights) for evaluator in self.evaluators]

    def from_channels(self, values: Values, channels: Sequence[Floats]) -> list[Floats]:
        answers = [x for evaluator, own in zip(self.evaluators, channels, strict=True) for x in evaluator(values, own)]
        return [answers[index] for index in self._order]


def _same_points(probes: Sequence[Probe]) -> list[list[int]]:
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for index, probe in enumerate(probes):
        groups.setdefault(tuple(np.asarray(x).tobytes() for x in probe.points.values()), []).append(index)
    return list(groups.values())


def ties_distant_points(task: Task) -> bool:
    """Whether some reading's residual depends on the state at several places, so that no matrix with it is banded."""
    return any(
        o.spec.correlation or len(_same_points(list(o.probes.values()))) > 1 for o in task.likelihood.observations
    )


def _noise_of(observation: Observation, values: Values, answers: Sequence[Floats]) -> Distribution:
    return observation.noise(values, observation.terms_at(values, answers))


@dataclass(frozen=True, eq=False)
class Misfit:
    """One observation's -log likelihood to second order in the weights, by Gauss-Newton."""

    designs: Sequence[Design]
    noise: Distribution
    partials: Sequence[Floats]
    """Of each reading's residual, in units of its noise, in each design's channels."""
    cotangents: Sequence[Floats]
    """Of -log likelihood, likewise. Exact for any noise, unless it is correlated."""
    residuals: Floats
    factors: Floats
    """What `residuals` and `partials` have been multiplied by, for outliers or for a tempered likelihood."""

    def change(self, steps: Floats) -> Floats:
        """What steps in the weights do to the residuals."""
        moves = np.sum([d.residual_change(steps, own) for d, own in zip(self.designs, self.partials, strict=True)], 0)
        return self.noise.correlation.whiten(moves) if isinstance(self.noise, Correlated) else moves

    def pull_back(self, moves: Floats) -> Floats:
        """The transpose of `change`."""
        if self._is_local:
            return self.designs[0].gradient(moves[:, None] * self.partials[0])
        return np.einsum("w...r,...r->...w", self._jacobian, moves)

    def gradient(self) -> Floats:
        if isinstance(self.noise, Correlated):
            return self.pull_back(self.residuals)
        return np.sum([design.gradient(own) for design, own in zip(self.designs, self.cotangents, strict=True)], axis=0)

    def add_to(self, hessian: Floats) -> None:
        if self._is_local:
            self.designs[0].add_hessian(self.partials[0], hessian)
        else:
            hessian += full_bands(self._jacobian.transpose(1, 0, 2) @ self._jacobian.transpose(1, 2, 0))

    @property
    def _is_local(self) -> bool:
        return len(self.designs) == 1 and not isinstance(self.noise, Correlated)

    @cached_property
    def _jacobian(self) -> Floats:
        """(weight, draw, reading)."""
        return self.change(np.eye(self.designs[0].network.size)[:, None])


class Readings:
    def __init__(self, task: Task, network: Network) -> None:
        self.task, self.network = task, network
        observations = [o for o in task.likelihood.observations if o.probes]
        self._observed = {o: Probed(task, network, list(o.probes.values())) for o in observations}
        self._derived = Probed(task, network, task.likelihood.probes[sum(len(o.probes) for o in observations) :])
        self.num_entries = sum(e.design.num_entries for each in self._observed.values() for e in each.evaluators)

    @property
    def is_quadratic(self) -> bool:
        """Whether the log likelihood is so in the weights: normal noise about a mean that is affine in the state."""
        formulas = self.task.formulation.formulas
        normal = [as_normal(o) for o in self._observed if o.spec.name == "normal"]
        is_plain = [formulas([error]).is_affine and not formulas([sd]).uses for _, error, sd in normal]
        return sum(is_plain) == len(self._observed)

    def predictions(self, values: Values, weights: Floats) -> Floats:
        answers = [x for probed in (*self._observed.values(), self._derived) for x in probed(values, weights)]
        return self.task.likelihood.predictions(values, answers, len(weights))

    def log_likelihood(self, values: Values, weights: Floats) -> Floats:
        total = self.task.likelihood.log_total(values, self.predictions(values, weights))
        return np.where(self.task.prior.allowed(values), total, -np.inf)

    def residuals(self, values: Values, weights: Floats) -> list[Floats]:
        """Of the observations that depend on the state, as `linearise` gives them."""
        return [_noise_of(o, values, own(values, weights)).residual(o.observed) for o, own in self._observed.items()]

    def linearise(self, values: Values, weights: Floats, inverse_temperature: float) -> list[Misfit]:
        return [self._misfit(observation, values, weights, inverse_temperature) for observation in self._observed]

    def _misfit(self, observation: Observation, values: Values, weights: Floats, power: float) -> Misfit:
        """Each reading depends on its own channels alone, so one difference in a channel serves all readings."""
        probed, observed = self._observed[observation], observation.observed
        channels = probed.channels(weights)
        noise = _noise_of(observation, values, probed.from_channels(values, channels))
        signs = np.array([1.0, -1.0])[:, None, None]

        def stepped(group: int, channel: int, step: Floats) -> Distribution:
            moved = np.stack([channels[group]] * 2)
            moved[:, :, channel] += signs * step
            answers = probed.from_channels(values, [*channels[:group], moved, *channels[group + 1 :]])
            found = _noise_of(observation, values, answers)
            return found.inner if isinstance(found, Correlated) else found

        partials, cotangents = [np.empty_like(own) for own in channels], [np.empty_like(own) for own in channels]
        for group, evaluator in enumerate(probed.evaluators):
            for channel, typical in enumerate(self.task.typical(self.network.scales, evaluator.design.channels)):
                step = RELATIVE_STEP * np.abs(channels[group][:, channel]) + LEAST_STEP * typical
                around = stepped(group, channel, step)
                partials[group][:, channel] = partial = np.subtract(*around.residual(observed)) / (2 * step)
                if observation.spec.name == "laplace":
                    # Its density has a corner, which is rounded over the noise's own scale.
                    step = np.where(partial == 0, step, 1 / np.abs(partial))
                    around = stepped(group, channel, step)
                cotangents[group][:, channel] = -np.subtract(*around.log_density(observed)) / (2 * step)
        residuals, factors = noise.residual(observed), np.sqrt(power)
        if observation.spec.name in HEAVY_TAILED:
            factors = factors * np.sqrt(_outlier_weights(residuals, partials, cotangents))
        designs = [evaluator.design for evaluator in probed.evaluators]
        partials = [np.broadcast_to(factors, residuals.shape)[:, None] * own for own in partials]
        return Misfit(designs, noise, partials, [power * own for own in cotangents], factors * residuals, factors)


def _outlier_weights(residuals: Floats, partials: Sequence[Floats], cotangents: Sequence[Floats]) -> Floats:
    """Iteratively reweighted least squares: how hard each reading pulls, beside a normal one with its residual."""
    partial, cotangent = np.concatenate(partials, axis=1), np.concatenate(cotangents, axis=1)
    ratios = np.sum(cotangent * partial, axis=1) / (residuals * np.sum(partial**2, axis=1))
    return np.clip(np.where(np.abs(residuals) > 1e-4, np.nan_to_num(ratios, nan=1.0), 1.0), 1e-9, 2)
