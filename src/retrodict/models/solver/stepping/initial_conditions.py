"""Initial conditions, solved by algebra as far as it goes."""

from retrodict.language.algebra import is_affine, isolate, plug_in, solved_for
from retrodict.language.tree import ZERO, Apply, Node, walk
from retrodict.models.equations.statements import Statement
from retrodict.models.solver.shared.form import Form, Unsolvable, miscounted


class InitialConditions:
    """`values` gives each component in terms of the `free` ones, which must make the `residuals` vanish.

    If they are explicit, the values need none. A condition such as `d(A, t) = 0` in an equation of first order starts A
    at rest, and the residuals are then the rates of the free components.
    """

    def __init__(self, form: Form) -> None:
        resting = {form.reduced(condition.residual): _resting(form, condition) for condition in form.initial_conditions}
        if len(resting) != len(form.components):
            raise Unsolvable(miscounted(len(form.components), len(resting), f"at the start of {form.time}"))
        solved = isolate(list(resting), form.components) or {}
        known, self.free, self.residuals, self.is_at_rest = _eliminate(form, resting)
        self.is_explicit = bool(solved) and not form.uses(*solved.values())
        self.is_explicit &= not set(form.divergences) & set(walk(*solved.values()))
        # Algebra would solve growth*X = 0 for X, and find only the extinct state.
        self.is_explicit &= not self.is_at_rest or all(is_affine(residual, self.free) for residual in self.residuals)
        self.values = [(solved if self.is_explicit else known).get(c, c) for c in form.components]


def _resting(form: Form, condition: Statement) -> Apply | None:
    """The highest time derivative of a state, if the condition is that it vanishes."""
    use, *others = form.uses(condition.residual)
    is_rate = not others and use in form.explicit and any(use.orders)
    return use if is_rate and plug_in(condition.residual, {use: ZERO}) is ZERO else None


def _eliminate(form: Form, resting: dict[Node, Apply | None]) -> tuple[dict[Node, Node], list[Apply], list[Node], bool]:
    """The components that ordinary conditions give, the free ones, the residuals left, and whether those are rates."""
    rates = {use.name: form.explicit[use] for use in resting.values() if use}
    known: dict[Node, Node] = {}
    left: list[Node] = []
    for residual in sorted((node for node, use in resting.items() if not use), key=lambda node: len(form.uses(node))):
        residual = plug_in(residual, known)
        uses = sorted(form.uses(residual), key=lambda use: (use.name in rates, -sum(use.orders)))
        if found := next(({use: value} for use in uses if (value := solved_for(residual, use))), None):
            known = {use: plug_in(value, found) for use, value in known.items()} | found  # type: ignore[arg-type,assignment]
        else:
            left.append(residual)
    free = [component for component in form.components if component not in known]
    is_at_rest = bool(free) and not left and sorted(component.name for component in free) == sorted(rates)
    residuals = [rates[component.name] for component in free] if is_at_rest else [*left, *rates.values()]
    return known, free, [plug_in(residual, known) for residual in residuals], is_at_rest
