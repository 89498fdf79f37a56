"""Which numerical method fits a system, judged from the equations alone."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from retrodict.models.equations.system import System
from retrodict.models.solver.finite_volume.lines import MethodOfLines
from retrodict.models.solver.finite_volume.scheme import Scheme
from retrodict.models.solver.finite_volume.steady import Steady
from retrodict.models.solver.ode.boundary_value import BoundaryValue, point_conditions
from retrodict.models.solver.ode.initial_state import InitialState
from retrodict.models.solver.ode.initial_value import InitialValue
from retrodict.models.solver.shared.backend import Backend, Request
from retrodict.models.solver.shared.form import Form, Unsolvable, check_anchored

BackendFactory: TypeAlias = Callable[[Request], Backend]


def choose_backend(system: System) -> BackendFactory:
    """Raises Unsolvable if none fits."""
    geometry = system.geometry
    if len(system.equations) != len(system.states):
        raise Unsolvable(f"it needs one equation for each state, and there are {len(system.equations)}")
    if geometry.region or len(geometry.space) > 2:
        raise Unsolvable("it serves only boxes with one or two coordinates besides time")
    return _for_ode(system) if len(system.coordinates) == 1 else _for_pde(system)


def is_stepped(make_backend: BackendFactory) -> bool:
    """Whether it integrates in time from a start."""
    return getattr(make_backend, "func", None) in (InitialValue, MethodOfLines)


def _for_ode(system: System) -> BackendFactory:
    (axis,) = system.coordinates
    sides = {system.geometry.side(face) for condition in system.conditions for face in condition.faces}
    if sides <= {(axis, -1)} and not system.geometry.periodic:
        initial = InitialState(Form(system, axis))
        at_rest = InitialState(Form(system.rest, axis)) if system.rest else None
        if at_rest and at_rest.form.components != initial.form.components:
            raise Unsolvable("the equations are of another order once equilibrate has replaced its names")
        return partial(InitialValue, initial, at_rest)
    if system.only_solver:
        raise Unsolvable(f"it would need every condition at the start of {axis}")
    if None not in sides and not system.jumps:
        with suppress(Unsolvable):
            return _steady(system)
    conditions = point_conditions(form := Form(system, axis))
    check_anchored(system)
    return partial(BoundaryValue, form, conditions)


def _for_pde(system: System) -> BackendFactory:
    geometry, time = system.geometry, system.geometry.time
    if system.triggers or system.histories:
        raise Unsolvable("only an ODE can have a history, or a jump that its state triggers")
    for condition in system.conditions:
        if any(side in (None, (time, 1)) for side in map(geometry.side, condition.faces)):
            raise Unsolvable(f"{condition.line} is neither at the start nor on a whole side of the box")
    if time in geometry.periodic:
        raise Unsolvable(f"{time} is periodic, so there is no start to step from")
    return partial(MethodOfLines, Scheme(Form(system, time))) if time else _steady(system)


def _steady(system: System) -> BackendFactory:
    scheme = Scheme(Form(system, None))
    for edges in scheme.edges:
        if lacking := [state for state in system.states if state not in edges.diffusing]:
            raise Unsolvable(f"a steady problem needs second derivatives, and {lacking[0]} has none in {edges.axis}")
    check_anchored(system)
    return partial(Steady, scheme)
