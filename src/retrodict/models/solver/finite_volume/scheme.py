"""Equations in conservation form as stages: states on the edges, fluxes on the faces, and rates in the cells."""

from collections.abc import Sequence

from retrodict.language.algebra import JUMPS, call, plug_in
from retrodict.language.printer import show
from retrodict.language.tree import ZERO, Apply, Name, Node, Number, is_call, symbols_in, walk
from retrodict.models.solver.finite_volume.edges import Edges, advected
from retrodict.models.solver.finite_volume.smoothing import cell_averaged
from retrodict.models.solver.shared.form import Form, Unsolvable
from retrodict.models.solver.shared.stages import Stage
from retrodict.models.solver.stepping.initial_conditions import InitialConditions


def width_along(axis: str) -> Node:
    return Name(f"width:{axis}")


class Scheme:
    """What does not depend on the values or on the number of cells."""

    def __init__(self, form: Form, is_high_order: bool = False) -> None:
        self.form, self.is_high_order = form, is_high_order
        self.orders = [(6 if axis in form.seamless else 4) if is_high_order else 2 for axis in form.axes]
        self.edges = [Edges(form, axis, order) for axis, order in zip(form.axes, self.orders, strict=True)]
        self._placed = [*map(Name, form.axes), *map(width_along, form.axes)]
        self.on_faces: dict[Node, Apply] = {Name(f"face:{show(use)}"): use for use in form.uses(*form.all_fluxes)}
        """The inputs of the fluxes, with distance counted in cells."""
        self.fluxes = [self._flux_stage(list(fluxes.values())) for fluxes in form.fluxes.values()]
        self.first = self.in_cells(_initial_values(form) if form.time else [ZERO] * len(form.components))
        self.rates = self.pipeline(self.in_cells(form.rates))

    def in_cells(self, roots: Sequence[Node]) -> Stage:
        used = set(walk(*roots))
        widths = {
            name: width_along(axis) for axis, fluxes in self.form.fluxes.items() for name in fluxes if name in used
        }
        scaled: dict[Node, Node] = {name: call("/", name, width) for name, width in widths.items()}
        return Stage([plug_in(root, scaled) for root in roots], list(widths), self._placed)

    def pipeline(self, last: Stage) -> list[Stage]:
        """A stage in the cells, after those that feed it."""
        rules = [rule.stage for edges in self.edges for rule in edges.rules]
        return [*rules, *(self.fluxes if last.gathered else []), last]

    def _flux_stage(self, fluxes: Sequence[Node]) -> Stage:
        form, scaled = self.form, dict[Node, Node]()
        names = [name for name, use in self.on_faces.items() if use in form.uses(*fluxes)]
        for name in names:
            scaled[use := self.on_faces[name]] = name
            for axis in form.axes:
                scaled[use] = call("/", scaled[use], call("^", width_along(axis), Number(float(form.order(use, axis)))))
        return Stage([plug_in(flux, scaled) for flux in fluxes], names, self._placed)


def _is_rough(form: Form, inputs: Sequence[str]) -> bool:
    """Whether anything steps or has a corner, in space or in a state."""
    varying = {*form.axes, *form.names}
    return any(
        symbols_in(*node.children) & varying
        for node in walk(*form.system.roots)
        if is_call(node, *JUMPS, "abs", "min", "max") or (isinstance(node, Apply) and node.name in inputs)
    )


def suits_high_order(form: Form, inputs: Sequence[str]) -> bool:
    """Wide stencils pay where the state is smooth. At a front they undershoot, which a reaction could amplify."""
    if _is_rough(form, inputs):
        return False
    if any(advected(form, axis) for axis in form.axes if axis not in form.seamless):
        return False
    is_wave = any(any(component.orders) for component in form.components)
    is_dispersive = any(sum(use.orders) > 1 for use in form.uses(*form.all_fluxes))
    return is_wave or is_dispersive or (len(form.axes) == 1 and form.is_linear())


def carries_fronts(form: Form, inputs: Sequence[str]) -> bool:
    """Whether the equations are hyperbolic, with no diffusion or dispersion, and have or may form steps or corners."""
    waves = {component.name for component in form.components if any(component.orders)}
    if any(sum(use.orders) > (use.name in waves) for use in form.uses(*form.all_fluxes)):
        return False
    switched = form.system.steps([condition.residual for condition in form.system.conditions], str(form.time))
    return bool(switched) or _is_rough(form, inputs) or not form.is_linear()


def _initial_values(form: Form) -> list[Node]:
    initial = InitialConditions(form)
    if not initial.is_explicit:
        wanted = ", ".join(map(show, form.components))
        raise Unsolvable(f"the conditions at the start of {form.time} do not give {wanted} directly")
    values = initial.values
    for axis in form.seamless:
        values = [cell_averaged(value, form, axis, width_along(axis)) for value in values]
    return values
