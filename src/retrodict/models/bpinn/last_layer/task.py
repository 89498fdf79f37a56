"""What is to be solved, whatever the network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.signature import Probe, Signature
from retrodict.models.bpinn.last_layer.formulation import Formulation
from retrodict.models.bpinn.last_layer.layer import Indices
from retrodict.models.bpinn.last_layer.network import Channel
from retrodict.models.equations.statements import normal_name
from retrodict.numerics.rows import Columns, distinct_rows
from retrodict.priors.prior import Prior


@dataclass(frozen=True, eq=False)
class Sites:
    """Points, the experiment that each belongs to, and the columns that expressions may name there."""

    points: Floats
    experiments: Indices
    columns: Columns


@dataclass(frozen=True, eq=False)
class Task:
    formulation: Formulation
    prior: Prior
    likelihood: Likelihood
    table: Columns
    """The system's columns, with a row for each experiment. All experiments share one hidden layer."""
    signature: Signature

    def without_readings(self) -> "Task":
        return replace(self, likelihood=Likelihood([], {}, self.signature, self.prior))

    @property
    def num_experiments(self) -> int:
        return max((len(column) for column in self.table.values()), default=1)

    def everywhere(self, points: Floats, normals: Floats | None = None) -> Sites:
        """The same points in every experiment."""
        count, formulation = self.num_experiments, self.formulation
        experiments, repeated = np.repeat(np.arange(count), len(points)), np.tile(points, (count, 1))
        columns = formulation.columns(repeated, experiments, self.table)
        if normals is not None:
            columns |= zip(map(normal_name, formulation.geometry.coordinates), np.tile(normals.T, count), strict=True)
        return Sites(repeated, experiments, columns)

    def sites_of(self, probe: Probe) -> Sites:
        points = self.formulation.system.points(probe)
        experiments = self._experiments_of(probe)
        return Sites(points, experiments, self.formulation.columns(points, experiments, self.table))

    def covers(self, probes: Sequence[Probe]) -> bool:
        """Whether the probes ask only about the experiments in the table."""
        return all(np.all(self._experiments_of(probe) < self.num_experiments) for probe in probes)

    def typical(self, scales: Floats, channels: Sequence[Channel]) -> Floats:
        """The size of each channel for states that vary by their scales across the domain."""
        spans = self.formulation.geometry.high - self.formulation.geometry.low
        return np.array([scales[state] / np.prod(spans**orders) for state, orders in channels])

    def _experiments_of(self, probe: Probe) -> Indices:
        return distinct_rows([(self.table, self.num_experiments), (probe.points, probe.size)], list(self.table))[1][1]
