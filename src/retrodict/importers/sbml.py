"""An SBML model (Keating et al. 2020), read by libSBML, as the mathematics that it states."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, located
from retrodict.extras import require
from retrodict.importers.mathematics import from_mathml, number
from retrodict.language.algebra import call
from retrodict.language.resolver import in_order
from retrodict.language.tree import ONE, ZERO, Name, Node
from retrodict.tables import read_text

_HARMLESS_PACKAGES = ("l3v2extendedmath", "layout", "render", "groups")


@dataclass(frozen=True)
class Event:
    name: str
    test: Node
    may_fire_at_start: bool
    assignments: dict[str, Node]


@dataclass(frozen=True)
class SbmlModel:
    """A species stands for its concentration, unless it has only substance units."""

    title: str = ""
    initial: dict[str, Node | None] = field(default_factory=dict)
    """Every quantity, with its initial value or assignment if it has one."""
    rules: dict[str, Node] = field(default_factory=dict)
    """What holds at all times: assignment rules, and the rate of each reaction."""
    rates: dict[str, Node] = field(default_factory=dict)
    """Rate rules."""
    fluxes: dict[str, Node] = field(default_factory=dict)
    """For each species that reactions change, the amount that they make in unit time."""
    compartments: dict[str, str] = field(default_factory=dict)
    """Of each species that is a concentration."""
    species: set[str] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)


def read_sbml(path: Path) -> SbmlModel:
    require("Reading SBML", "libsbml")
    import libsbml

    text = read_text(path)
    with located(str(path)):
        if "<!ENTITY" in text:
            raise ProblemError("It declares XML entities, which SBML has no use for. Remove its DOCTYPE.")
        document = libsbml.readSBMLFromString(text.lstrip())
        errors = (document.getError(i) for i in range(document.getNumErrors()))
        for error in (error for error in errors if error.isError() or error.isFatal()):
            raise ProblemError(
                f"This is not valid SBML, at line {error.getLine()}: {error.getShortMessage()}. Correct it."
            )
        if (model := document.getModel()) is None:
            raise ProblemError("It holds no model. Give a file that does.")
        for plugin in map(document.getPlugin, range(document.getNumPlugins())):
            if (name := plugin.getPackageName()) not in _HARMLESS_PACKAGES:
                raise ProblemError(f"The SBML package {name!r} is not supported. Export a flat model without it.")
        return _Reader(model).found


class _Reader:
    def __init__(self, model: Any) -> None:
        self.model, self.found = model, SbmlModel(model.getName() or model.getId())
        self.functions: dict[str, tuple[list[str], Node]] = {}
        if model.getNumConstraints():
            raise ProblemError("SBML constraints are not supported. Remove them, and state them with `require`.")
        self._read_functions()
        self._read_quantities()
        for reaction in model.getListOfReactions():
            with located(f"Reaction {reaction.getId()}"):
                self._read_reaction(reaction)
        for assignment in model.getListOfInitialAssignments():
            with located(f"The initial assignment to {assignment.getSymbol()}"):
                self.found.initial[self._known(assignment.getSymbol())] = self._math(assignment)
        for rule in model.getListOfRules():
            if rule.isAlgebraic():
                raise ProblemError("Algebraic rules are not supported. Rewrite each as an assignment rule.")
            with located(f"The rule for {rule.getVariable()}"):
                table = self.found.rates if rule.isRate() else self.found.rules
                table[self._known(rule.getVariable())] = self._math(rule)
        for index, event in enumerate(model.getListOfEvents(), 1):
            name = event.getId() or str(index)
            with located(f"Event {name}"):
                self._read_event(name, event)

    def _known(self, name: str) -> str:
        if name not in self.found.initial:
            raise ProblemError(f"{name!r} is not declared in the model. Declare it.")
        return name

    def _math(self, element: Any, local: dict[str, Node] | None = None) -> Node:
        if element is None or element.getMath() is None:
            raise ProblemError("It has no formula. Give it one.")
        return from_mathml(element.getMath(), self.functions, local or {})

    def _read_functions(self) -> None:
        stated = {each.getId(): each for each in self.model.getListOfFunctionDefinitions() if each.getBody()}
        needs = {name: sorted(_called(each.getBody()) & set(stated)) for name, each in stated.items()}
        for name in in_order(needs, "The functions' definition"):
            with located(f"Function {name}"):
                arguments = [stated[name].getArgument(i).getName() for i in range(stated[name].getNumArguments())]
                self.functions[name] = arguments, from_mathml(stated[name].getBody(), self.functions, {})

    def _read_quantities(self) -> None:
        model, found = self.model, self.found
        for each in model.getListOfCompartments():
            # Before Level 3 a size that is left out is taken as 1.
            default = ONE if model.getLevel() < 3 else None
            found.initial[each.getId()] = _given(each.getSize(), each.isSetSize()) or default
        found.initial.update((p.getId(), _given(p.getValue(), p.isSetValue())) for p in model.getListOfParameters())
        for each in model.getListOfSpecies():
            name, size = each.getId(), Name(self._known(each.getCompartment()))
            has_extent = model.getCompartment(size.name).getSpatialDimensionsAsDouble()
            amount = _given(each.getInitialAmount(), each.isSetInitialAmount())
            concentration = _given(each.getInitialConcentration(), each.isSetInitialConcentration())
            if each.getHasOnlySubstanceUnits() or not has_extent:
                found.initial[name] = amount or (concentration and call("*", concentration, size))
            else:
                found.initial[name] = concentration or (amount and call("/", amount, size))
                found.compartments[name] = size.name
            found.species.add(name)

    def _read_reaction(self, reaction: Any) -> None:
        found, law, name = self.found, reaction.getKineticLaw(), reaction.getId()
        if reaction.isSetFast() and reaction.getFast():
            raise ProblemError("Fast reactions are not supported. Give it a large rate instead.")
        local: dict[str, Node] = {}
        for parameter in map(law.getParameter, range(law.getNumParameters())) if law else ():
            own = f"{name}_{parameter.getId()}"
            while self.model.getElementBySId(own) or own in found.initial:
                own += "_"
            found.initial[own] = _given(parameter.getValue(), parameter.isSetValue())
            local[parameter.getId()] = Name(own)
        found.initial[name], found.rules[name] = None, self._math(law, local)
        for sign, references in (("-", reaction.getListOfReactants()), ("+", reaction.getListOfProducts())):
            for reference in references:
                count, species = self._stoichiometry(reference), self.model.getSpecies(reference.getSpecies())
                if species is None:
                    raise ProblemError(f"{reference.getSpecies()!r} is not a species. Declare it.")
                if not (species.getBoundaryCondition() or species.getConstant()):
                    factor = species.getConversionFactor() or self.model.getConversionFactor()
                    term = call("*", call("*", Name(factor) if factor else ONE, count), Name(name))
                    found.fluxes[species.getId()] = call(sign, found.fluxes.get(species.getId(), ZERO), term)

    def _stoichiometry(self, reference: Any) -> Node:
        if reference.isSetStoichiometryMath():
            return self._math(reference.getStoichiometryMath())
        count = _given(reference.getStoichiometry() / reference.getDenominator(), True)
        if reference.isSetId() and self.model.getLevel() > 2:
            self.found.initial[reference.getId()] = count
            return Name(reference.getId())
        if count is None:
            raise ProblemError(f"{reference.getSpecies()} has no stoichiometry. Give it one.")
        return count

    def _read_event(self, name: str, event: Any) -> None:
        if event.isSetPriority() and event.getPriority().getMath() and self.model.getNumEvents() > 1:
            raise ProblemError("Events with a priority are not supported. Remove it: they act in the file's order.")
        if event.isSetDelay() and event.getDelay().getMath() and self._math(event.getDelay()) is not ZERO:
            raise ProblemError("Events with a delay are not supported. Put the delay in the trigger.")
        assignments = {self._known(each.getVariable()): self._math(each) for each in event.getListOfEventAssignments()}
        test, is_armed = self._math(event.getTrigger()), not event.getTrigger().getInitialValue()
        if any(other.test is test for other in self.found.events) and not event.getUseValuesFromTriggerTime():
            raise ProblemError("It shares its trigger with another event, in no stated order. Merge the two.")
        self.found.events.append(Event(name, test, is_armed, assignments))


def _given(value: float, is_set: bool) -> Node | None:
    return number(value) if is_set and value == value else None


def _called(body: Any) -> set[str]:
    found, pending = set(), [body]
    while pending:
        node = pending.pop()
        if node.isUserFunction():
            found.add(node.getName())
        pending += map(node.getChild, range(node.getNumChildren()))
    return found
