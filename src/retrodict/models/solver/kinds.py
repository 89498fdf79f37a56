"""Which solver fits a system, judged from the equations alone."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from retrodict.inference.model import Scope
from retrodict.language.tree import Node
from retrodict.models.equations.system import System
from retrodict.models.solver.form import Form
from retrodict.models.solver.isolation import Unsolvable
from retrodict.models.solver.lanes import Lanes
from retrodict.models.solver.plan import Plan
from retrodict.models.solver.start import Start
from retrodict.models.solver.volumes import Scheme

Planner: TypeAlias = Callable[[Scope, Lanes], Plan]


def planner(system: System) -> Planner:
    """Raises Unsolvable if none does. Each solver is imported only when it is used, since SciPy's are slow to load."""
    geometry = system.geometry
    if len(system.equations) != len(system.states):
        raise Unsolvable(f"it needs one equation for each state, and there are {len(system.equations)}")
    if geometry.region or len(geometry.space) > 2:
        raise Unsolvable("it serves only boxes with one or two coordinates besides time")
    if len(system.coordinates) > 1:
        for condition in system.conditions:
            for side in map(geometry.side, condition.faces):
                if side is None or side == (geometry.time, 1):
                    raise Unsolvable(f"{condition.line} is neither at the start nor on a whole side of the box")
        return _evolution(system, geometry.time) if geometry.time else _steady(system)
    (axis,) = system.coordinates
    sides = {geometry.side(face) for condition in system.conditions for face in condition.faces}
    if sides <= {(axis, -1)} and not geometry.periodic:
        return _evolution(system, axis)
    if None not in sides and not system.jumps:
        with suppress(Unsolvable):
            return _steady(system)
    return _boundary_value(Form(system, axis))


def _scheme(form: Form) -> Scheme:
    system = form.system
    roots: list[Node] = [statement.residual for statement in (*system.equations, *system.conditions)]
    roots += [*(equation.stated for equation in system.equations), *(jump.amount for jump in system.jumps)]
    return Scheme(form, roots)


def _evolution(system: System, time: str) -> Planner:
    if time in system.geometry.periodic:
        raise Unsolvable(f"{time} is periodic, so there is no start to step from")
    form = Form(system, time)
    scheme = _scheme(form)
    initial = Start(form, [c for c in system.conditions if (time, -1) in map(system.geometry.side, c.faces)])

    def plan(scope: Scope, typical: Lanes) -> Plan:
        from retrodict.models.solver.evolution import Evolution

        return Evolution(scheme, initial, scope, typical)

    return plan


def _steady(system: System) -> Planner:
    form = Form(system, None)
    scheme = _scheme(form)
    for edges in scheme.edges:
        if lacking := [state for state in system.states if state not in edges.diffusing]:
            raise Unsolvable(f"a steady problem needs second derivatives, and {lacking[0]} has none in {edges.axis}")
    _check_anchored(system)

    def plan(scope: Scope, typical: Lanes) -> Plan:
        from retrodict.models.solver.steady import Steady

        return Steady(scheme, scope, typical)

    return plan


def _boundary_value(form: Form) -> Planner:
    from retrodict.models.solver.boundary_value import BoundaryValue, point_conditions

    conditions = point_conditions(form)
    _check_anchored(form.system)
    return lambda scope, _: BoundaryValue(form, conditions, scope)


def _check_anchored(system: System) -> None:
    uses = system.uses(*(statement.residual for statement in (*system.equations, *system.conditions)))
    for state in system.states:
        if system.state(state) not in uses:
            raise Unsolvable(f"only derivatives of {state} are stated, which leaves its level free")
