"""A first guess at each state's typical value and spread, so that the user's units do not matter."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.observation import Observation
from retrodict.models.bpinn.last_layer.formulation import Formulas
from retrodict.models.bpinn.last_layer.network import Channel
from retrodict.models.bpinn.last_layer.readings import noise_of, uncorrelated
from retrodict.models.bpinn.last_layer.task import Sites, Task
from retrodict.models.bpinn.shared.roots import roots

NUM_POINTS = 32


class FirstGuess:
    """From the constant values that would meet each reading or condition; failing that, by balancing terms."""

    def __init__(self, task: Task, z: Floats) -> None:
        self._task, self._values = task, task.prior.values(z[None])
        geometry = task.formulation.geometry
        self._laws = [
            (law, task.everywhere(*geometry.on(s.faces, NUM_POINTS) if s.faces else [geometry.interior(NUM_POINTS)]), s)
            for s, law in task.formulation.laws.items()
        ]
        num_states = len(task.formulation.system.states)
        self.offsets, self.scales = np.zeros(num_states), np.zeros(num_states)
        self.least_scales = np.zeros(num_states)
        """The spread that readings and conditions show directly, which no later estimate should go below."""
        for state in range(num_states):
            if len(found := self._implied_values(state)):
                self.offsets[state] = found.mean()
                self.least_scales[state] = found.std() * (found.std() > 1e-7 * abs(found.mean()))
                self.scales[state] = self.least_scales[state] or abs(found.mean())
        for _ in range(num_states):
            for state in np.flatnonzero(self.scales == 0).tolist():
                self.scales[state] = self._balancing_scale(state)
        self.scales[self.scales == 0] = self.scales.max() or 1.0

    def _implied_values(self, state: int) -> Floats:
        found = [np.empty(0)]
        for law, sites, statement in self._laws:
            if statement.faces and _is_plain(law.channels, state):
                found.append(roots(partial(self._residual, law, sites, state), len(sites.points)))
        for observation in self._task.likelihood.observations:
            system, probes = self._task.formulation.system, list(observation.probes.values())
            if _is_plain([Channel(system.states.index(probe.output), probe.orders) for probe in probes], state):
                parts = [
                    (self._task.formulation.formulas([system.state(p.output)]), self._task.sites_of(p)) for p in probes
                ]
                found.append(roots(partial(self._miss, observation, parts, state), observation.size))
        return np.concatenate(found)

    def _residual(self, law: Formulas, sites: Sites, state: int, trial: Floats) -> Floats:
        given = [trial if channel.state == state else self.offsets[channel.state] for channel in law.channels]
        return self._task.prior.evaluate(law.program, self._values, sites.columns, given)[0]

    def _miss(self, observation: Observation, parts: list[tuple[Formulas, Sites]], state: int, trial: Floats) -> Floats:
        noise = noise_of(observation, self._values, [self._residual(*part, state, trial) for part in parts])
        return uncorrelated(noise).residual(observation.observed)

    def _balancing_scale(self, state: int) -> float:
        """The size at which the state's terms in a line match the others, from its derivatives' lines if it has any."""
        estimates: dict[bool, list[float]] = {True: [], False: []}
        for law, sites, _ in self._laws:
            own = np.array([channel.state == state for channel in law.channels])
            given = [0.0 if any(orders) else self.offsets[index] for index, orders in law.channels]
            residual, *slopes = self._task.prior.evaluate(law.program_with_slopes, self._values, sites.columns, given)
            typical = self._task.typical(np.where(np.arange(len(self.scales)) == state, 1, self.scales), law.channels)
            sizes = np.array([np.mean(np.abs(slope)) for slope in slopes]) * typical
            estimate = (np.mean(np.abs(residual)) + sizes[~own].sum()) / sizes[own].sum()
            if 0 < estimate < np.inf:
                estimates[any(any(orders) for index, orders in law.channels if index == state)].append(estimate)
        return max(estimates[True], default=min(estimates[False], default=0.0))


def _is_plain(channels: Sequence[Channel], state: int) -> bool:
    return any(channel.state == state for channel in channels) and not any(any(orders) for _, orders in channels)
