"""The equations, conditions and readings as expressions in the network's raw outputs, each over its own points."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, is_affine
from retrodict.language.arrays import Floats
from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.language.tree import ONE, Apply, Name, Node, Number, applications, substitute
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.row_set import RowSet
from retrodict.likelihood.signature import Probe
from retrodict.models.bpinn.shared.jets import Axes, axes_of
from retrodict.models.bpinn.shared.model import NetworkModel
from retrodict.models.equations.geometry import Face
from retrodict.models.equations.statements import Statement, normal_name
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior
from retrodict.problem.dataset import label_of
from retrodict.problem.series import find_labels

# Each kind of noise as a miss and its sd. They are exact for normal noise; for the rest they only guide the sampler.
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
_ROUNDING = 1e-9


class Use(NamedTuple):
    """One derivative of a raw output, at each of a block's rows."""

    axes: Axes
    state: int
    points: Floats
    outputs: NDArray[np.intp]
    """Which of the network's outputs serves each row."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """Rows whose `miss` should be zero to within `sd`."""

    row_set: RowSet
    uses: Mapping[Node, Use]
    miss: Node
    sd: Node = ONE
    probed: Sequence[Node] = ()
    """For readings, what the likelihood asks of the model."""
    is_normal: bool = True
    """Whether miss / sd is exactly a standard normal."""

    @cached_property
    def residual(self) -> Node:
        return call("/", self.miss, self.sd)

    @cached_property
    def is_affine(self) -> bool:
        return is_affine(self.residual, list(self.uses))

    @cached_property
    def residual_program(self) -> Program:
        return Program([self.residual], self.uses)

    @cached_property
    def slope_program(self) -> Program:
        """The residual, then its slope in each use."""
        return Program([self.residual, *(differentiate(self.residual, use) for use in self.uses)], self.uses)

    @cached_property
    def sd_program(self) -> Program:
        return Program([self.sd], self.uses)

    @cached_property
    def probe_program(self) -> Program:
        return Program(self.probed, self.uses)


class Builder:
    """`solve_columns` are the system's columns, with a row for each solve. Each solve has outputs of its own."""

    def __init__(self, model: NetworkModel, solve_columns: Columns, prior: Prior) -> None:
        self.model, self.solve_columns, self.prior, self.system = model, solve_columns, prior, model.system
        self.names = tuple(map(Name, model.signature.conditions))

    @property
    def num_solves(self) -> int:
        return max(map(len, self.solve_columns.values()), default=1)

    def solve_of(self, probe: Probe) -> NDArray[np.intp]:
        matches = np.ones((probe.size, self.num_solves), bool)
        for name, column in self.solve_columns.items():
            known, codes = np.unique(column, return_inverse=True)
            matches &= (
                find_labels(known, probe.points[name], f"{probe.place}: the trained network, in {name},")[:, None]
                == codes
            )
        if not (found := matches.any(axis=1)).all():
            asked = ", ".join(f"{name} = {label_of(probe.points[name][found.argmin()])}" for name in self.solve_columns)
            raise ProblemError(f"{probe.place}: the network was not trained for {asked}. Ask for a fitted experiment.")
        return matches.argmax(axis=1)

    def of_output(self, state: str, orders: tuple[int, ...], row_set: RowSet) -> Block:
        """Its miss is the state itself, ansatz and all."""
        return self._block(row_set, Apply(state, self.names, orders))

    def of_readings(self, observation: Observation) -> Block:
        spec = observation.spec
        # The likelihood's own name for the readings could be hidden by a parameter's.
        row_set = RowSet(
            observation.row_set.place, {**observation.row_set.columns, ":y": observation.observed}, observation.size
        )
        known: dict[Node, Node] = {Name(key): node for key, node in spec.arguments.items()} | {Name("y"): Name(":y")}
        miss, sd = (substitute(parse(text), known) for text in _AS_NORMAL[spec.name])
        plain = spec.name == "normal" and len(spec.arguments) == 2 and not spec.correlation
        return self._block(row_set, miss, sd, list(observation.probes), plain)

    def of_physics(self, count: int, rng: Generator | None = None) -> Iterator[Block]:
        """`count` interior points for each equation. With `rng`, points that a fit has not seen."""
        geometry = self.system.geometry
        dimension = len(geometry.domain)
        on_a_side = max(1, round(2 * count ** (1 - 1 / dimension)))
        inside = geometry.interior(count, rng)
        if dimension == 1 and rng is None:
            inside = np.linspace(geometry.low, geometry.high, count + 2)[1:-1]
        for equation in self.system.equations:
            yield self._block(self._row_set(equation.line, inside), equation.residual)
        for condition in self.system.conditions:
            points, normals = geometry.on(condition.faces, on_a_side * len(condition.faces), rng)
            block = self._block(self._row_set(condition.line, points, normals), condition.residual)
            if not self._is_built_in(condition, block, normals):
                yield block
        for name in geometry.periodic:
            yield from self._periodic(name, on_a_side, rng)

    def _periodic(self, name: str, count: int, rng: Generator | None) -> Iterator[Block]:
        """Each state meets itself across the seam, in every derivative below the highest that is used."""
        geometry, axis = self.system.geometry, self.system.coordinates.index(name)
        low, high = geometry.domain[name]
        row_set = self._row_set(f"[model] periodic {name}", geometry.on([Face(((name, low),))], count, rng)[0])
        far = (*self.names[:axis], Number(high), *self.names[axis + 1 :])
        uses = self.system.uses(*(equation.residual for equation in self.system.equations))
        for state in self.system.states:
            for order in range(max([2 * (not uses), 1, *(use.orders[axis] for use in uses if use.name == state)])):
                orders = tuple(order * (i == axis) for i in range(len(self.names)))
                miss = call("-", Apply(state, self.names, orders), Apply(state, far, orders))
                yield self._block(row_set, miss)

    def _is_built_in(self, condition: Statement, block: Block, normals: Floats) -> bool:
        """Whether an ansatz leaves the network no say at the condition's place, where it has a say inside."""
        if not self.model.ansatz:
            return False
        inside = np.resize(self.system.geometry.interior(len(normals)), normals.shape)
        rng = np.random.default_rng(0)
        values = self.prior.values(rng.standard_normal((1, self.prior.dimension)))
        raw = list(rng.uniform(0.5, 1, (len(block.uses), 1, 1)))
        (miss, *slopes), (usual_miss, *usual_slopes) = (
            [np.abs(x).max() for x in self.prior.evaluate(block.slope_program, values, row_set.columns, raw)]
            for row_set in (block.row_set, self._row_set("", inside, normals))
        )
        if not max(slopes) <= _ROUNDING * max(usual_slopes):
            return False
        if miss > _ROUNDING * usual_miss:
            raise ProblemError(f"{condition.line} contradicts [pinn] ansatz, which fixes another value. Correct one.")
        return True

    def _row_set(self, place: str, points: Floats, normals: Floats | None = None) -> RowSet:
        """The points, once for each solve."""
        columns = dict(zip(self.system.coordinates, points.T, strict=True))
        if normals is not None:
            columns |= dict(zip(map(normal_name, self.system.coordinates), normals.T, strict=True))
        count = self.num_solves
        columns = {name: np.tile(column, count) for name, column in columns.items()}
        columns |= {name: np.repeat(column, len(points)) for name, column in self.solve_columns.items()}
        return RowSet(place, columns, count * len(points))

    def _block(
        self, row_set: RowSet, miss: Node, sd: Node = ONE, probed: Sequence[Node] = (), normal: bool = True
    ) -> Block:
        states = self.system.states
        raw: dict[Node, Node] = {use: self._in_raw_outputs(use) for use in applications([miss, sd, *probed], states)}
        miss, sd, *probed = (substitute(node, raw) for node in (miss, sd, *probed))
        uses: dict[Node, Use] = {}
        for node, probe in row_set.probes([miss, sd, *probed], self.model.signature, self.prior).items():
            state = states.index(probe.output)
            outputs = self.solve_of(probe) * len(states) + state
            uses[node] = Use(axes_of(probe.orders), state, self.system.points(probe), outputs)
        return Block(row_set=row_set, uses=uses, miss=miss, sd=sd, probed=probed, is_normal=normal)

    def _in_raw_outputs(self, use: Apply) -> Node:
        """Write the ansatz out. From here on, a state's name stands for the network's output."""
        net = Apply(use.name, self.names, (0,) * len(self.names))
        tree = substitute(self.model.ansatz.get(use.name, net), {self.system.state(use.name): net})
        tree = reduce(differentiate, (self.names[axis] for axis in axes_of(use.orders)), tree)
        places: Mapping[Node, Node] = dict(zip(self.names, use.args, strict=False))
        return substitute(tree, places)
