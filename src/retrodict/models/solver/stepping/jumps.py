"""Jumps of the state at known times, as trees."""

from retrodict.language.algebra import call
from retrodict.language.tree import ZERO, Name, Node
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.stages import SINCE


def jump_times(form: Form) -> list[Node]:
    """Their names, as the first of the extras. NumPy computes them, so that they equal the stops to the last bit."""
    return [Name(f"jump:{index}") for index in range(len(form.system.jumps))]


def after_jumps(form: Form) -> list[Node]:
    """Each component, after the jumps that fall after `SINCE` and up to the time."""
    state: dict[Node, Node] = {component: component for component in form.components}
    for jump, when in zip(form.system.jumps, jump_times(form), strict=True):
        is_due = call("and", call(">", when, SINCE), call("<=", when, form.clock))
        state[jump.target] = call("+", state[jump.target], call("where", is_due, jump.amount, ZERO))
    return list(state.values())
