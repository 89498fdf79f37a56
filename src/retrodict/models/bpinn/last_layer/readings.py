"""The measurements as functions of the output weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Probe
from retrodict.models.bpinn.last_layer.band import full_bands
from retrodict.models.bpinn.last_layer.collocation import Evaluator
from retrodict.models.bpinn.last_layer.design import Design
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.correlated import Correlated
from retrodict.priors.prior import Values

HEAVY_TAILED = ("student_t", "laplace", "halfcauchy")


class Probed:
    """Answers probes from output weights. Probes at the same points share their work."""

    def __init__(self, task: Task, network: Network, probes: Sequence[Probe]) -> None:
        system, groups = task.formulation.system, same_points(probes)
        self._order = np.argsort([index for group in groups for index in group])
        self.evaluators = []
        for group in groups:
            nodes = [system.state(probes[i].output, probes[i].orders[: len(system.coordinates)]) for i in group]
            formulas = task.formulation.formulas(nodes)
            self.evaluators.append(Evaluator(formulas, task.sites_of(probes[group[0]]), network, task.prior))

    def __call__(self, values: Values, weights: Floats) -> list[Floats]:
        return self.from_channels(values, self.channels(weights))

    def channels(self, weights: Floats) -> list[Floats]:
        return [evaluator.design.values(weights) for evaluator in self.evaluators]

    def from_channels(self, values: Values, channels: Sequence[Floats]) -> list[Floats]:
        answers = [x for evaluator, own in zip(self.evaluators, channels, strict=True) for x in evaluator(values, own)]
        return [answers[index] for index in self._order]


def same_points(probes: Sequence[Probe]) -> list[list[int]]:
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for index, probe in enumerate(probes):
        groups.setdefault(tuple(np.asarray(x).tobytes() for x in probe.points.values()), []).append(index)
    return list(groups.values())


def ties_distant_points(task: Task) -> bool:
    """Whether some reading's miss depends on the state at several places, so that no matrix with it is banded."""
    return any(o.correlation or len(same_points(list(o.probes.values()))) > 1 for o in task.likelihood.observations)


def noise_of(observation: Observation, values: Values, answers: Sequence[Floats]) -> Distribution:
    terms = observation.prior.evaluate(observation.term_program, values, observation.row_set.columns, answers)
    return observation.noise(values, terms)


def uncorrelated(noise: Distribution) -> Distribution:
    return noise.inner if isinstance(noise, Correlated) else noise


@dataclass(frozen=True, eq=False)
class Misfit:
    """One observation's -log likelihood to second order in the weights, by Gauss-Newton."""

    designs: Sequence[Design]
    noise: Distribution
    slopes: Sequence[Floats]
    """Of each reading's miss, in units of its noise, in each design's channels."""
    pulls: Sequence[Floats]
    """Of -log likelihood, likewise. Exact for any noise, unless it is correlated."""
    residuals: Floats
    factors: Floats
    """What `residuals` and `slopes` have been multiplied by, for outliers or for a likelihood not fully trusted."""

    def change(self, steps: Floats) -> Floats:
        """What steps in the weights do to the residuals."""
        parts = zip(self.designs, self.slopes, strict=True)
        moves = sum((np.sum(d.change(steps) * slopes, axis=1) for d, slopes in parts), np.zeros_like(self.residuals))
        return self.noise.correlation.whiten(moves) if isinstance(self.noise, Correlated) else moves

    def pull_back(self, moves: Floats) -> Floats:
        """The transpose of `change`."""
        if self._is_local:
            return self.designs[0].gradient(moves[:, None] * self.slopes[0])
        return np.einsum("w...r,...r->...w", self._jacobian, moves)

    def gradient(self) -> Floats:
        if isinstance(self.noise, Correlated):
            return self.pull_back(self.residuals)
        return np.sum([design.gradient(pulls) for design, pulls in zip(self.designs, self.pulls, strict=True)], axis=0)

    def add_to(self, curvature: Floats) -> None:
        if self._is_local:
            self.designs[0].add_curvature(self.slopes[0], curvature)
        else:
            curvature += full_bands(self._jacobian.transpose(1, 0, 2) @ self._jacobian.transpose(1, 2, 0))

    @property
    def _is_local(self) -> bool:
        return len(self.designs) == 1 and not isinstance(self.noise, Correlated)

    @cached_property
    def _jacobian(self) -> Floats:
        """(weight, draw, reading)."""
        basis = np.eye(self.designs[0].network.size)
        parts = zip(self.designs, self.slopes, strict=True)
        moves = np.sum([np.einsum("wcr,dcr->wdr", design.change(basis), slopes) for design, slopes in parts], axis=0)
        return self.noise.correlation.whiten(moves) if isinstance(self.noise, Correlated) else moves


class Readings:
    def __init__(self, task: Task, network: Network) -> None:
        self.task, self.network = task, network
        likelihood = task.likelihood
        self._observed = {o: Probed(task, network, list(o.probes.values())) for o in likelihood.observations}
        self._derived = Probed(task, network, likelihood.probes[sum(len(o.probes) for o in self._observed) :])
        self.num_entries = sum(e.design.num_entries for each in self._observed.values() for e in each.evaluators)

    def predictions(self, values: Values, weights: Floats) -> Floats:
        answers = [x for probed in (*self._observed.values(), self._derived) for x in probed(values, weights)]
        return self.task.likelihood.predictions(values, answers, len(weights))

    def log_likelihood(self, values: Values, weights: Floats) -> Floats:
        total = self.task.likelihood.log_total(values, self.predictions(values, weights))
        return np.where(self.task.prior.allowed(values), total, -np.inf)

    def residuals(self, values: Values, weights: Floats) -> list[Floats]:
        """Of the observations that `linearise` covers."""
        observed = [(o, probed) for o, probed in self._observed.items() if o.probes]
        return [noise_of(o, values, probed(values, weights)).residual(o.observed) for o, probed in observed]

    def linearise(self, values: Values, weights: Floats, trust: float) -> list[Misfit]:
        """For the likelihood to the power `trust`."""
        return [self._misfit(o, probed, values, weights, trust) for o, probed in self._observed.items() if o.probes]

    def _misfit(
        self, observation: Observation, probed: Probed, values: Values, weights: Floats, trust: float
    ) -> Misfit:
        """Each reading depends on its own channels alone, so one difference in a channel serves all readings."""
        channels, observed = probed.channels(weights), observation.observed
        noise = noise_of(observation, values, probed.from_channels(values, channels))
        signs = np.array([1.0, -1.0])[:, None, None]

        def nudged(group: int, channel: int, nudge: Floats) -> Distribution:
            moved = np.stack([channels[group]] * 2)
            moved[:, :, channel] += signs * nudge
            answers = probed.from_channels(values, [*channels[:group], moved, *channels[group + 1 :]])
            return uncorrelated(noise_of(observation, values, answers))

        slopes, pulls = [np.empty_like(own) for own in channels], [np.empty_like(own) for own in channels]
        for group, evaluator in enumerate(probed.evaluators):
            for channel, typical in enumerate(self.task.typical(self.network.scales, evaluator.design.channels)):
                nudge = 1e-5 * np.abs(channels[group][:, channel]) + 1e-9 * typical
                around = nudged(group, channel, nudge)
                slopes[group][:, channel] = slope = np.subtract(*around.residual(observed)) / (2 * nudge)
                if observation.spec.name == "laplace":
                    # Its density has a corner, which is rounded over the noise's own scale.
                    nudge = np.where(slope == 0, nudge, 1 / np.abs(slope))
                    around = nudged(group, channel, nudge)
                pulls[group][:, channel] = -np.subtract(*around.log_density(observed)) / (2 * nudge)
        residuals, factors = noise.residual(observed), np.sqrt(trust)
        if observation.spec.name in HEAVY_TAILED:
            factors = factors * np.sqrt(_outlier_weights(residuals, slopes, pulls))
        designs = [evaluator.design for evaluator in probed.evaluators]
        slopes = [np.broadcast_to(factors, residuals.shape)[:, None] * own for own in slopes]
        return Misfit(designs, noise, slopes, [trust * own for own in pulls], factors * residuals, factors)


def _outlier_weights(residuals: Floats, slopes: Sequence[Floats], pulls: Sequence[Floats]) -> Floats:
    """Iteratively reweighted least squares: how hard each reading pulls, beside a normal one with the same miss."""
    slope, pull = np.concatenate(slopes, axis=1), np.concatenate(pulls, axis=1)
    ratios = np.sum(pull * slope, axis=1) / (residuals * np.sum(slope**2, axis=1))
    return np.clip(np.where(np.abs(residuals) > 1e-4, np.nan_to_num(ratios, nan=1.0), 1.0), 1e-9, 2)
