"""Jumps of the state, as trees: at known times, at doses, and when a test becomes true."""

from collections.abc import Sequence

from retrodict.language.algebra import call
from retrodict.language.tree import ZERO, Name, Node, substitute
from retrodict.models.equations.statements import Jump
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.stages import SINCE, Stage


def jump_times(form: Form) -> list[Node]:
    """Their names, as the first of the extras. NumPy computes them, so that they equal the stops to the last bit."""
    return [Name(f"jump:{index}") for index in range(len(form.system.jumps))]


def after_jumps(form: Form) -> list[Node]:
    """Each component, after the jumps that fall after `SINCE` and up to the time."""
    state: dict[Node, Node] = {component: component for component in form.components}
    due: dict[Jump, Node] = {
        jump: call("and", call(">", when, SINCE), call("<=", when, form.clock))
        for jump, when in zip(form.system.jumps, jump_times(form), strict=True)
    }
    for test in dict.fromkeys([None, *(jump.test for jump in due)]):
        state = _after(form, state, {jump: is_due for jump, is_due in due.items() if jump.test is test})
    return list(state.values())


def trigger_stage(form: Form) -> tuple[Stage, list[Node]]:
    """It gives the state after each test in turn has had its jumps, then the tests, then which of them fired.

    The names are for whether each test was true before.
    """
    triggers = form.system.triggers
    tests = list(dict.fromkeys(jump.test for jump in triggers if jump.test))
    state: dict[Node, Node] = {component: component for component in form.components}
    were: list[Node] = [Name(f"was:{index}") for index in range(len(tests))]
    truths, fired = [], []
    for test, was in zip(tests, were, strict=True):
        truths.append(substitute(form.reduced(test), state))
        fired.append(call("and", truths[-1], call("not", was)))
        state = _after(form, state, {jump: fired[-1] for jump in triggers if jump.test is test})
    return Stage([*state.values(), *truths, *fired], tests=list(map(form.reduced, tests))), were


def _after(form: Form, before: dict[Node, Node], due: dict[Jump, Node]) -> dict[Node, Node]:
    """Jumps that are made together all see the state before them."""
    state = dict(before)
    for jump, is_due in due.items():
        amount, old = substitute(form.reduced(jump.amount), before), state[jump.target]
        new = call("+", old, call("where", is_due, amount, ZERO)) if jump.adds else call("where", is_due, amount, old)
        state[jump.target] = new
    return state


def with_boluses(form: Form, state: Sequence[Node], targets: Sequence[Node], boluses: Sequence[Node]) -> list[Node]:
    """`state`, which is in the components, once these amounts have been added to them."""
    dosed: dict[Node, Node] = {}
    for target, bolus in zip(targets, boluses, strict=True):
        dosed[target] = call("+", dosed.get(target, target), bolus)
    return [substitute(tree, dosed) for tree in state]
