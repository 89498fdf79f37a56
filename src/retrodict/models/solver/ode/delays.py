"""States at earlier times, as trees: their history before the start, and after it what the stepper looks up."""

from collections.abc import Mapping, Sequence

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, plug_in
from retrodict.language.printer import show
from retrodict.language.tree import ZERO, Apply, Name, Node, Number, applications, substitute
from retrodict.models.equations.statements import PAST, delay_of
from retrodict.models.solver.shared.form import Form


class Delays:
    """`first` is the initial value of each component. It serves as the history if it is zero, or if `is_at_rest`."""

    def __init__(self, form: Form, first: Sequence[Node], is_at_rest: bool) -> None:
        self.form, self._names = form, [PAST + state for state in form.system.states]
        self._history: dict[Node, Node] = {}
        is_quiet = {c.name: is_at_rest for c in form.components}
        for state in is_quiet:
            is_quiet[state] |= all(x is ZERO for c, x in zip(form.components, first, strict=True) if c.name == state)
        for component, value in zip(form.components, first, strict=True):
            if (stated := form.history_of(component)) and not form.system.rest:
                self._history[component] = stated
            elif is_quiet[component.name]:
                self._history[component] = plug_in(value, {form.clock: Number(form.start)})
        self.looked_up: dict[tuple[Apply, Node], Node] = {}
        """A name for each component and delay."""

    @property
    def delays(self) -> list[Node]:
        return [delay for _, delay in self.looked_up]

    @property
    def rates(self) -> Mapping[Node, Node]:
        """A name for how fast each of `looked_up` changes."""
        return {name: Name(f"delayed rate:{index}") for index, name in enumerate(self.looked_up.values())}

    def resolved(self, root: Node) -> Node:
        """With no state in the past."""
        return substitute(root, {past: self._value(past) for past in applications([root], self._names)})

    def history(self, use: Apply) -> Node | None:
        """Of a state or its derivative before the start, if all that it depends on have one."""
        tree = self.form.reduced(self.form.system.state(use.name))
        if applications([tree], self._names) or not set(self.form.uses(tree)) <= set(self._history):
            return None
        tree = substitute(tree, self._history)
        for _ in range(use.orders[0]):
            tree = differentiate(tree, self.form.clock)
        return tree

    def _value(self, past: Apply) -> Node:
        form, delay = self.form, delay_of(past, str(self.form.time))
        state, shown = form.system.state(past.name.removeprefix(PAST), past.orders), show(past).replace(PAST, "")
        tree = form.reduced(state)
        if applications([tree], self._names) or not set(form.uses(tree)) <= set(form.components):
            raise ProblemError(f"[model] equations: {shown} itself depends on a delay. Give it a state of its own.")
        if (before := self.history(state)) is None:
            raise ProblemError(
                f"[model] equations: {shown} needs the state's value before the start. Add a line such as "
                f"'{next(iter(form.uses(tree))).name} = 0 before {form.time} = {form.start:g}'."
            )
        then: dict[Node, Node] = {form.clock: call("-", form.clock, delay)}
        names: dict[Node, Node] = {
            c: self.looked_up.setdefault((c, delay), Name(f"delayed:{len(self.looked_up)}")) for c in form.uses(tree)
        }
        is_early = call("<", form.clock, call("+", Number(form.start), delay))
        return call("where", is_early, substitute(before, then), substitute(tree, {**then, **names}))
