"""What `[model]` says about states and their equations, apart from any way of solving them."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, located
from retrodict.language.algebra import JUMPS, call, differentiate, expand_derivatives, solved_for
from retrodict.language.arrays import Floats
from retrodict.language.parser import NAME, parse, parse_equation
from retrodict.language.printer import show
from retrodict.language.resolver import PART
from retrodict.language.tree import ONE, Apply, Name, Node, Number, applications, is_call, names_in, symbols_in, walk
from retrodict.likelihood.signature import Probe, Signature
from retrodict.models.equations.dosing import Dosing
from retrodict.models.equations.dynamics import read_histories, read_jump, resting, resting_test
from retrodict.models.equations.geometry import MAX_COORDINATES, Geometry
from retrodict.models.equations.shapes import read_region, read_shape
from retrodict.models.equations.statements import (
    PAST,
    Line,
    Statement,
    TimedJump,
    along_normal,
    normal_name,
    read_line,
)
from retrodict.problem.dataset import compared_with_text
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, from_mapping

MAX_STATES = 500


@dataclass(frozen=True, kw_only=True)
class _ModelKeys:
    states: str | Sequence[str]
    domain: Mapping[str, Sequence[float | str]] = field(default_factory=dict)
    mesh: Any = None
    elements: int | None = None
    equations: str | Sequence[str] = ()
    periodic: str | Sequence[str] = ()
    experiments: str | None = None
    shapes: Mapping[str, str] = field(default_factory=dict)
    region: str | None = None
    equilibrate: Mapping[str, float | str] | None = None
    equilibrate_where: str | None = None
    doses: Mapping[str, Any] | None = None
    method: Literal["auto", "solver", "pinn"] = "auto"
    version: str | int | None = None


class System:
    """States, geometry, interior `equations`, `conditions` and `jumps`. Any of the last three may be empty."""

    def __init__(self, problem: Problem, change: Callable[[list[Line]], list[Line]] = list) -> None:
        """`change` is made to the lines once they are read."""
        keys = from_mapping(_ModelKeys, problem.model, "[model]")
        self.mesh_file = None
        if keys.mesh is not None:
            from retrodict.models.equations.mesh_geometry import MeshFile  # Its libraries are slow to import.

            self.mesh_file = MeshFile(problem)
            keys = replace(keys, domain={**self.mesh_file.domain, **keys.domain})
        self.experiments = keys.experiments
        self.states: tuple[str, ...] = as_tuple(keys.states)
        self.coordinates = tuple(keys.domain)
        self._check_names(problem)
        texts = [*as_tuple(keys.equations), *keys.shapes.values(), *itertools.chain(*keys.domain.values())]
        self.resolver = problem.reaching([*texts, *problem.pinn.values()]).resolver(self.states, self.coordinates)
        """Here a state is a function of the coordinates alone."""
        lines = []
        for number, text in enumerate(as_tuple(keys.equations), 1):
            with located(label := f"[model] equations, line {number} ({text:.120})"):
                lines.append(read_line(label, parse_equation(text), self.resolver, self.states))
        self.rest: System | None = None
        """What is run to rest before each experiment that meets `rests_where`."""
        self.rests_where: Node = ONE
        if keys.equilibrate is not None:
            self.rest = System(*resting(problem, keys.equilibrate, lines, self.states, self.coordinates))
            self.rests_where = resting_test(problem, keys.equilibrate_where)
        elif keys.equilibrate_where:
            raise ProblemError("[model] equilibrate_where has no effect without equilibrate. Add that, or remove it.")
        self.dosing = None if keys.doses is None else Dosing.of(problem, keys.doses, self.states, self.coordinates)
        lines = change(lines)
        trees = {line.label: line.nodes for line in lines} | {"[model] equilibrate_where": [self.rests_where]}
        trees |= {"[model] doses": self.dosing.nodes} if self.dosing else {}
        trees |= {"[model] equilibrate": self.rest.nodes} if self.rest else {}
        self.nodes: list[Node] = [node for own in trees.values() for node in own]
        """Every tree that a solve depends on."""
        self.columns = self._columns(problem, trees, {line.label for line in lines if line.at or line.surface})
        """The data's columns that tell one solve from another: `experiments` first, then any that the lines use."""
        used = {*names_in(*self.nodes), self.dosing and self.experiments}
        self.solve_columns = tuple(name for name in self.columns if name in used)
        """Those that make a difference to an initial-value problem."""
        self.parameters = frozenset(symbols_in(*self.nodes) & set(problem.parameters))
        self.text_columns = frozenset(compared_with_text(*self.nodes)) & set(self.columns)
        self.geometry = self._geometry(keys, lines)
        self._stepwise = {name: stated.interpolate == "step" for name, stated in problem.inputs.items()}
        statements = [self._statement(line) for line in lines if line.is_statement]
        self.equations = tuple(statement for statement in statements if not statement.faces)
        self.conditions = tuple(statement for statement in statements if statement.faces)
        jumps = [read_jump(line, self.states, self.geometry) for line in lines if line.jump or line.when]
        self.jumps = tuple(jump for jump in jumps if isinstance(jump, TimedJump))
        self.triggers = tuple(jump for jump in jumps if not isinstance(jump, TimedJump))
        """The jumps whose times are not known beforehand."""
        self.histories = read_histories([line for line in lines if line.before], self.states, self.geometry)
        self.roots = [*(s.residual for s in (*self.equations, *self.conditions)), *(e.stated for e in self.equations)]
        """Every tree that a solver evaluates."""
        self.roots += [node for jump in self.jumps for node in (jump.amount, jump.when)]
        self.roots += [node for jump in self.triggers for node in (jump.amount, jump.test) if node]
        self.pasts = applications(self.roots, [PAST + state for state in self.states])
        self.only_solver = next(filter(None, self._for_solver(lines)), None)
        """What it has that no B-PINN can follow."""
        self._check_consistent()

    def state(self, name: str, orders: Sequence[int] | None = None) -> Apply:
        """How residuals write a state, or a derivative of it."""
        return Apply(name, tuple(map(Name, self.coordinates)), tuple(orders or [0] * len(self.coordinates)))

    def uses(self, *roots: Node) -> list[Apply]:
        """The states and derivatives of states in the trees."""
        return applications(roots, self.states)

    def conditions_on(self, coordinate: str, outward: int) -> list[Statement]:
        """Those that hold on a whole side of the box: the low one (-1) or the high one (1)."""
        return [c for c in self.conditions if (coordinate, outward) in map(self.geometry.side, c.faces)]

    def signature(self, other_parameters: Collection[str] = (), is_stepped: bool = False) -> Signature:
        """The outputs are the states, and the conditions are the coordinates and then the columns."""
        return Signature(
            outputs=self.states,
            conditions=(*self.coordinates, *self.columns),
            parameters=self.parameters.union(other_parameters),
            text_conditions=self.text_columns,
            domain=self.geometry.domain,
            experiments=self.experiments,
            time=(self.geometry.time or self.coordinates[0]) if is_stepped else None,
        )

    def points(self, probe: Probe) -> Floats:
        """(point, coordinate)."""
        return np.column_stack([np.asarray(probe.points[name], float) for name in self.coordinates])

    def steps(self, roots: Sequence[Node], coordinate: str) -> list[Node]:
        """The parts of the trees whose value may jump along the coordinate."""

        def jumps(node: Node) -> bool:
            if isinstance(node, Apply):
                return node.name in self._stepwise and (self._stepwise[node.name] or any(node.orders))
            return is_call(node, *JUMPS)

        return [node for node in walk(*roots) if jumps(node) and coordinate in names_in(node)]

    def hides_step(self, root: Node) -> bool:
        """Whether a `d(...)` in the tree differentiates something that jumps along its coordinate."""
        derivatives = [node.args for node in walk(root) if is_call(node, "d")]
        return any(self.steps([expand_derivatives(inner)], show(variable)) for inner, variable in derivatives)

    def _check_names(self, problem: Problem) -> None:
        if not 1 <= len(self.coordinates) <= MAX_COORDINATES:
            raise ProblemError(f"[model] domain needs 1 to {MAX_COORDINATES} coordinates, such as {{ t = [0, 10] }}.")
        if not 1 <= len(set(self.states)) == len(self.states) <= MAX_STATES:
            raise ProblemError(f'[model] states needs 1 to {MAX_STATES} names, each once, such as ["u"].')
        taken = {*self.states, *problem.parameters, *problem.define, *problem.inputs}
        for name in self.coordinates:
            if not NAME.fullmatch(name) or name in taken:
                raise ProblemError(f"[model] domain: {name!r} is in use, or is not a plain name. Choose another.")

    def _for_solver(self, lines: Sequence[Line]) -> list[str | None]:
        return [
            *(line.label for line in lines if line.when or line.before),
            *(f"The delay in {show(past).replace(PAST, '')}" for past in self.pasts),
            "[model] equilibrate" if self.rest else None,
            "[model] doses" if self.dosing else None,
        ]

    def _columns(
        self, problem: Problem, trees: Mapping[str, Sequence[Node]], placed: Collection[str]
    ) -> tuple[str, ...]:
        groups = {parameter.per for parameter in problem.parameters.values()}
        given = (*self.coordinates, *problem.parameters, *[PART] * bool(self.mesh_file))
        columns = dict.fromkeys([self.experiments] if self.experiments else [])
        for label, nodes in trees.items():
            for name in names_in(*nodes):
                if name in given or (name == "normal" and label in placed):
                    continue
                if not self.experiments and name not in groups:
                    known = [*self.states, *self.coordinates, *problem.parameters, *problem.define, *problem.inputs]
                    raise ProblemError(
                        f"{label}: {name!r} is not a state, a coordinate, a parameter or a constant."
                        f"{did_you_mean(name, known)} Declare it or, if it is a column of the data, name the column "
                        'that tells experiments apart: experiments = "run".'
                    )
                columns[name] = None
        if self.experiments in (*self.coordinates, *self.states, *problem.parameters, *problem.define):
            raise ProblemError(f"[model] experiments must name a column of the data, not {self.experiments!r}.")
        return tuple(columns)

    def _geometry(self, keys: _ModelKeys, lines: Sequence[Line]) -> Geometry:
        domain = {name: self._range(name, ends) for name, ends in keys.domain.items()}
        if self.mesh_file:
            return self.mesh_file.geometry(domain)
        periodic = as_tuple(keys.periodic)
        for name in set(periodic) - set(domain):
            raise ProblemError(f"[model] periodic: {name!r} is not a coordinate.{did_you_mean(name, domain)}")
        time = self._time(domain, periodic, lines)
        if (keys.shapes or keys.region) and len(domain) - bool(time) != 2:
            raise ProblemError("[model] shapes and region need a domain with two coordinates besides time.")
        shapes = {}
        for name, text in keys.shapes.items():
            with located(f"[model] shapes {name}"):
                shapes[name] = read_shape(text, self.resolver)
        if shapes and not keys.region:
            raise ProblemError(f'[model] has shapes but no region. Add one, such as region = "box - {min(shapes)}".')
        with located("[model] region"):
            region = read_region(keys.region, shapes) if keys.region not in (None, "box") else None
            geometry = Geometry(domain=domain, time=time, periodic=periodic, shapes=shapes, region=region)
            geometry.faces({})
        return geometry

    def _range(self, name: str, ends: Sequence[float | str]) -> tuple[float, float]:
        with located(f"[model] domain {name}"):
            numbers = [_number(self.resolver.resolve(parse(end))) if isinstance(end, str) else end for end in ends]
            if len(numbers) != 2 or not -math.inf < numbers[0] < numbers[1] < math.inf:
                raise ProblemError(f"{list(ends)} is not a range. Write [low, high], both finite, the lower first.")
        return float(numbers[0]), float(numbers[1])

    def _time(
        self, domain: Mapping[str, tuple[float, float]], periodic: Sequence[str], lines: Sequence[Line]
    ) -> str | None:
        """The coordinate called t or time; else that of a jump; else one with all its conditions at the start."""
        named = [name for name in domain if name.lower() in ("t", "time")]
        jumping = [name for line in lines if line.jump or line.before for name in line.at]
        interior = [line for line in lines if not (line.at or line.surface or line.when)]
        uses = self.uses(*(expand_derivatives(node) for line in interior for node in line.nodes))
        started = []
        for axis, (name, (low, _)) in enumerate(domain.items()):
            needed = sum(max((u.orders[axis] for u in uses if u.name == state), default=0) for state in self.states)
            places = [line.at[name] for line in lines if name in line.at]
            if 0 < needed <= len(places) and set(places) == {Number(low)} and name not in periodic:
                started.append(name)
        return next(iter([*named, *jumping, *reversed(started)]), None)

    def _statement(self, line: Line) -> Statement:
        geometry = self.geometry
        with located(line.label):
            fixed = {name: _number(value) for name, value in line.at.items()}
            faces = geometry.faces(fixed, line.surface) if fixed or line.surface else ()
            stated = along_normal(call("-", line.left, line.right), geometry.space or self.coordinates)
            statement = Statement(line=line.label, stated=stated, faces=faces, hides_step=self.hides_step(stated))
            if not self.uses(statement.residual):
                raise ProblemError("It says nothing about any state. Move it to [define], or use a state in it.")
            if "normal" in names_in(stated) and "normal" not in self.parameters:
                raise ProblemError("`normal` is only a direction to differentiate in. Write d(u, normal).")
            if set(names_in(stated)) & set(map(normal_name, self.coordinates)):
                normals = geometry.on(faces, 16)[1][:, [name != geometry.time for name in self.coordinates]]
                if geometry.space and not normals.any(axis=1).all():
                    raise ProblemError("There is no outward normal at that place. Name the direction, as in d(u, x).")
        return statement

    def _check_consistent(self) -> None:
        """Refuse two conditions that set the same quantity on the same face to different things."""
        settings = []
        for condition in self.conditions:
            use, *others = self.uses(condition.residual)
            if not others and not set(names_in(differentiate(condition.residual, use))) & set(self.coordinates):
                settings.append((condition, use, solved_for(condition.residual, use)))
        for (first, use, value), (second, same, other) in itertools.combinations(settings, 2):
            if use is same and value and other and value is not other and set(first.faces) & set(second.faces):
                raise ProblemError(
                    f"{second.line} contradicts {first.line.removeprefix('[model] equations, ')}: they set "
                    f"{show(use)} at the same place to {show(other)} and to {show(value)}. Keep one."
                )


def _number(node: Node) -> float:
    if not isinstance(node, Number):
        raise ProblemError(f"{show(node)} must be a number or a constant. Rescale the coordinate to make it one.")
    return node.value
