"""A global search for oscillations, on a network that is fine enough for any frequency that the priors allow."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, dispersion
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.last_layer.trainer import ROUGHLY, Trainer
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE

LEAST_PHASE = 2 * np.pi  # With less than a period in the domain, the readings lead the parameters by themselves.
NUM_PROBED = 64  # Draws from the prior at which the frequency is found, beside those far out along each axis.
PHASE_PER_CELL = 1.0  # Radians. Splines of degree 7 then miss an oscillator's equation by 5e-5 of its terms.
SURVEY_SD, NONLINEAR_SD = 2e-3, 3.2e-2
"""Of the residuals. Nonlinear equations are screened with the second, which a solve from a flat state can reach."""
DRAWS_PER_RADIAN, FEWEST_DRAWS = 3, 48  # A peak is about six radians wide, but priors are not even in frequency.
SURVEY_ENTRIES, NETWORK_ENTRIES = 1.5e8, 1e6  # The most work in one screening, and in one of its draws.
NONLINEAR_STEPS = 8  # What a nonlinear solve costs, in linear ones.
NUM_CLIMBED, MAX_ROUNDS = 6, 4


@dataclass(frozen=True)
class Survey:
    trainer: Trainer
    point: LinearisationPoint
    """A fit so far. It gives the states' scales, and the noise at which draws are compared."""

    @cached_property
    def phases(self) -> Floats:
        """For each coordinate, the most radians that the priors allow across the domain."""
        if self.trainer.is_fixed or not (len(self._axes) and self.point.task.likelihood.observations):
            return np.zeros(len(self.point.network.splines.axes))
        far = 3 * np.eye(len(self.point.z))[self._axes[:NUM_PROBED]]
        z = np.concatenate([self._draws(NUM_PROBED, np.random.default_rng(0)), far, -far])
        return dispersion.phase_changes(self.point, z)

    @property
    def has_waves(self) -> bool:
        return bool(self.phases.max() > LEAST_PHASE)

    def modes(self) -> list[LinearisationPoint]:
        """The heaviest first. After draws from the prior come copies of the best mode with one axis drawn anew."""
        output, rng = self._output, np.random.default_rng(1)
        steps = 1 if self.point.task.formulation.is_affine else NONLINEAR_STEPS
        wanted = DRAWS_PER_RADIAN * self.phases.max() * math.sqrt(len(self._axes))
        count = int(max(min(wanted, SURVEY_ENTRIES / (steps * output.num_entries)), FEWEST_DRAWS))
        found = self._climbed(np.concatenate([[self.point.z, self.trainer.z], self._draws(count, rng)]), [])
        for _ in range(MAX_ROUNDS if found and len(self._axes) > 1 else 0):
            best = found[0]
            is_drawn = np.resize(self._axes, count)[:, None] == np.arange(len(best.z))
            found = self._climbed(np.where(is_drawn, self._draws(count, rng), best.z), found)
            if found[0].log_mass < best.log_mass + 1:
                break
        hopeful = _heavy(found, NEGLIGIBLE_ESTIMATE)
        if output.residual_sd > SURVEY_SD:
            hopeful = [self.trainer.tightened(mode, SURVEY_SD / 2) for mode in hopeful]
        return _heavy(hopeful, NEGLIGIBLE)

    def _climbed(self, z: Floats, known: list[LinearisationPoint]) -> list[LinearisationPoint]:
        """The known modes, and those above the best of `z`."""
        output, found, starts = self._output, list(known), list[LinearisationPoint]()
        self.trainer.progress("Searching for oscillations", len(self.trainer.losses), None)
        solution = output.solve(z, np.zeros((len(z), output.network.size)))
        levels = output.log_posterior(z, solution)
        for index in np.argsort(-levels, kind="stable")[: 4 * NUM_CLIMBED]:
            if len(starts) == NUM_CLIMBED or not levels[index] > -np.inf:
                break
            is_new = not any(mode.is_near(z[index]) for mode in (*starts, *found))
            if is_new and (start := linearise(output, z[index], solution.weights[index])):
                starts.append(start)
                found.append(self.trainer.maximised(start, ROUGHLY))
        return _heavy(found, np.inf)

    @cached_property
    def _axes(self) -> np.ndarray:
        return self.point.task.likelihood.model_axes

    def _draws(self, count: int, rng: np.random.Generator) -> Floats:
        z = np.tile(self.point.z, (count, 1))
        z[:, self._axes] = self.point.task.prior.sample(rng, count)[:, self._axes]
        return z

    @cached_property
    def _output(self) -> OutputLayer:
        """Even knots, and a prior with a flat spectrum, under which a free wave is about the size of the readings."""
        task, network = self.point.task, self._network()
        cells = np.array(network.splines.num_cells, float)
        collocation = Collocation(task, network, self.point.z, np.zeros(network.size), None)
        sd = SURVEY_SD if task.formulation.is_affine else NONLINEAR_SD
        return OutputLayer(collocation, "conditioned", sd, 1 / cells, cells, math.sqrt(max(cells.max() / 5, 1)))

    def _network(self) -> Network:
        task, old = self.point.task, self.point.network
        cells = np.maximum(self.phases / PHASE_PER_CELL, architecture.first_layer(task).num_cells)
        # In space the equations set no frequency, so there the network is as fine as can be afforded.
        cells = np.minimum(cells, architecture.MAX_CELLS_ALONG) if len(cells) == 1 else np.maximum(cells, 64)
        while True:
            axes = [axis.even(math.ceil(count)) for axis, count in zip(old.splines.axes, cells, strict=True)]
            network = replace(old, layer=SplineLayer(tuple(axes)), is_banded=not ties_distant_points(task))
            if network.size * network.band_width < NETWORK_ENTRIES or cells.max() < 2:
                return network
            cells = cells / 1.1


def _heavy(modes: list[LinearisationPoint], depth: float) -> list[LinearisationPoint]:
    """The distinct ones within so many nats of the heaviest, which comes first."""
    kept: list[LinearisationPoint] = []
    for mode in sorted(modes, key=lambda mode: -mode.log_mass):
        if not kept or (mode.log_mass > kept[0].log_mass - depth and not any(each.is_near(mode.z) for each in kept)):
            kept.append(mode)
    return kept
