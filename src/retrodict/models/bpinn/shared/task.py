"""What is to be solved, whatever the network: the formulation, its experiments and readings, and sites among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.parser import parse
from retrodict.language.tree import Name, Node, substitute
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Probe, RowSet, Signature
from retrodict.models.bpinn.shared.formulation import Channel, Formulation
from retrodict.models.equations.geometry import Face
from retrodict.models.equations.statements import Statement, normal_name
from retrodict.numerics.rows import Columns, distinct_rows, size_of
from retrodict.priors.prior import Prior
from retrodict.problem.dataset import as_text

# Each kind of noise as an error and its sd. They are exact for normal noise, and for the rest only a guide.
_AS_NORMAL = {
    "normal": ("mean - y", "sd"),
    "lognormal": ("mean_of_log - log(y)", "sd_of_log"),
    "student_t": ("centre - y", "scale*sqrt((df + 3)/(df + 1))"),
    "laplace": ("centre - y", "1.2*scale"),
    "uniform": ("(low + high)/2 - y", "(high - low)/3.5"),
    "loguniform": ("log(low*high)/2 - log(y)", "log(high/low)/3.5"),
    "halfnormal": ("log(sd/y) - 0.64", "1.1"),
    "halfcauchy": ("log(scale/y)", "1.6"),
    "exponential": ("log(rate*y) + 0.58", "1.3"),
    "gamma": ("log(shape/(rate*y))", "1/sqrt(shape)"),
    "beta": ("a/(a + b) - y", "sqrt(y*(1 - y)/(a + b + 1))"),
    "poisson": ("mean - y - min(y, 1)", "sqrt(y + 1)"),  # Free of the bias of weighing by y (Mighell, 1999).
    "binomial": ("n*p - y", "sqrt(y*(1 - y/n) + 1)"),
    "negative_binomial": ("mean - y", "sqrt(y + 1 + y^2/phi)"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Sites(RowSet):
    """Rows that each stand for one point in one experiment."""

    points: Floats
    experiments: np.ndarray


@dataclass(frozen=True, eq=False)
class Task:
    formulation: Formulation
    prior: Prior
    likelihood: Likelihood
    table: Columns
    """The system's columns, with a row for each experiment. All share the hidden layers; each has its own outputs."""
    signature: Signature
    num_threads: int = 1

    def without_readings(self) -> "Task":
        return replace(self, likelihood=Likelihood([], {}, self.signature, self.prior))

    @property
    def num_experiments(self) -> int:
        return size_of(self.table)

    @cached_property
    def is_hidden(self) -> np.ndarray:
        """For each state, whether there are readings but none of it."""
        seen = {probe.output for each in self.likelihood.observations for probe in each.probes.values()}
        return np.array([bool(seen) and state not in seen for state in self.formulation.system.states])

    def everywhere(self, points: Floats, normals: Floats | None = None, place: str = "") -> Sites:
        """The same points in every experiment."""
        count, names = self.num_experiments, map(normal_name, self.formulation.geometry.coordinates)
        columns = {} if normals is None else dict(zip(names, np.tile(normals.T, count), strict=True))
        return self._sites(place, np.tile(points, (count, 1)), np.repeat(np.arange(count), len(points)), columns)

    def spread_over(self, statement: Statement, count: int, rng: Generator | None = None) -> Sites:
        """About `count` evenly spread points where it holds. With `rng`, points that a fit has not seen."""
        return self.everywhere(*self.formulation.geometry.on(statement.faces or [Face()], count, rng), statement.line)

    def sites_of(self, probe: Probe) -> Sites:
        return self._sites(probe.place, self.formulation.system.points(probe), self.experiments_of(probe), {})

    def experiments_of(self, probe: Probe) -> np.ndarray:
        """Each point's row of the table, or a number past its end."""
        known, asked = dict(self.table), dict(probe.points)
        for name in [name for name in known if is_text(known[name]) != is_text(asked[name])]:
            known[name], asked[name] = as_text(known[name]), as_text(asked[name])
        return distinct_rows([(known, self.num_experiments), (asked, probe.size)], list(known))[1][1]

    def covers(self, probes: Sequence[Probe]) -> bool:
        """Whether the probes ask only about the experiments in the table."""
        return all(np.all(self.experiments_of(probe) < self.num_experiments) for probe in probes)

    def typical(self, scales: Floats, channels: Sequence[Channel], wavenumber: float = 1.0) -> Floats:
        """The size of each channel, for states of these scales that turn by `wavenumber` radians across the domain."""
        lengths = (self.formulation.geometry.high - self.formulation.geometry.low) / wavenumber
        return np.array([scales[state] / np.prod(lengths**orders) for state, orders in channels])

    def _sites(self, place: str, points: Floats, experiments: np.ndarray, others: Columns) -> Sites:
        columns = dict(zip(self.formulation.geometry.coordinates, points.T, strict=True))
        columns |= {name: column[experiments] for name, column in self.table.items()}
        return Sites(place, {**columns, **others}, len(points), points=points, experiments=experiments)


def as_normal(observation: Observation) -> tuple[RowSet, Node, Node]:
    """Gaussian approximation to the readings' noise: their rows, and expressions for each one's error and its sd."""
    spec, row_set = observation.spec, observation.row_set
    # The likelihood's own name for the readings could be hidden by a parameter's.
    known: dict[Node, Node] = {Name(key): node for key, node in spec.arguments.items()} | {Name("y"): Name(":y")}
    error, sd = (substitute(parse(text), known) for text in _AS_NORMAL[spec.name])
    return replace(row_set, columns={**row_set.columns, ":y": observation.observed}), error, sd
