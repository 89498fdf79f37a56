"""An SBML model under PEtab's experiments, as our equations.

A quantity is a state if it can change during an experiment. Any other is a definition, a parameter or a column.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from retrodict.errors import ProblemError, located
from retrodict.importers.draft import Draft, selected, undefined
from retrodict.importers.mathematics import TIME, number
from retrodict.importers.petab import Changes, Experiment, Study
from retrodict.importers.sbml import Event
from retrodict.language.algebra import call, plug_in
from retrodict.language.binders import USAGES
from retrodict.language.functions import ALIASES, FUNCTIONS
from retrodict.language.parser import COMPARISONS, LOGIC
from retrodict.language.tree import ZERO, Call, Name, Node, Number, is_call, names_in

_RESERVED = {*FUNCTIONS, *ALIASES, *USAGES, "d", "lag", "normal"}


class Equations:
    """`columns` has a row for each experiment. Only what the states and the readings need is defined."""

    def __init__(self, study: Study, draft: Draft, end: float) -> None:
        self.study, self.model, self.draft = study, study.model, draft
        self.experiments, self.columns = list(study.experiments.values()), dict[str, list[Any]]()
        self.time, self.replaced = draft.fresh("time"), dict[str, Node]()
        starts = [experiment.periods[0][0] for experiment in self.experiments]
        self.domain = [min(starts), max(end, *(experiment.periods[-1][0] for experiment in self.experiments))]
        self.domain[1] += self.domain[0] == self.domain[1]
        self.start = self._for_each("start", list(map(number, starts)))
        self._targets = {name for experiment in self.experiments for changes in _every(experiment) for name in changes}
        self.states = self._states()
        self._names = {
            name: draft.fresh(name) if name in _RESERVED or name in study.estimated else Name(name)
            for name in self.states
        }
        self._now, self._first = cache(self._meaning), cache(self._first_value)
        self._open: set[str] = set()

    def now(self, root: Node) -> Node:
        """The tree in our names."""
        return _translated(root, self._now)

    def stated(self, label: str) -> dict[str, Any]:
        """`[model]`, if there is any state. `label` is the column that names the experiments."""
        if not self.states:
            return {}
        text, clock = self.draft.text, self.time.name
        lines = [f"{text(left)} = {text(right)}" for left, right in map(self._equation, self.states)]
        lines += [
            f"{self._names[name].name} = {text(value)} at {clock} = {self.domain[0]:.15g}"
            for name, value in self._initial_values().items()
        ]
        lines += [
            f"{self._names[name].name} = {text(value)} when {text(test)}"
            for test, assignments in (*self._later_changes(), *map(self._event, self.model.events))
            for name, value in assignments.items()
        ]
        model = {
            "domain": {clock: self.domain},
            "states": [name.name for name in self._names.values()],
            "equations": lines,
        }
        model |= {"experiments": label} if len(self.experiments) > 1 else {}
        return model | self._equilibration()

    def _equilibration(self) -> dict[str, Any]:
        rests = [experiment.rest is not None for experiment in self.experiments]
        if not any(rests):
            return {}
        if isinstance(self.start, Name):
            self.replaced[self.start.name] = Number(self.domain[0])
        used = self._reached([self._equation(name)[1] for name in self.states])
        replaced = {name: self.draft.entry(tree) for name, tree in self.replaced.items() if name in used}
        if all(rests):
            return {"equilibrate": replaced}
        column = self.draft.column("rests", list(map(float, rests)), self.columns)
        return {"equilibrate": replaced, "equilibrate_where": f"{column.name} == 1"}

    def _reached(self, roots: Iterable[Node]) -> set[str]:
        return _closure(names_in(*roots), self.draft.define)

    def _states(self) -> list[str]:
        model, table = self.model, {*self.study.estimated, *self.study.fixed}
        assigned = {name for event in model.events for name in event.assignments}
        found = {*model.rates, *model.fluxes, *assigned}
        watched = _closure(names_in(*(n for e in model.events for n in (e.test, *e.assignments.values()))), model.rules)
        watched |= _closure(model.compartments.values(), model.rules) - set(model.compartments.values())
        for experiment in self.experiments:
            found.update(name for _, changes in experiment.periods[1:] for name in changes)
            for name, value in experiment.periods[0][1].items() if experiment.rest is not None else ():
                if name in watched or (value and not set(names_in(value)) <= table):
                    found.add(name)
        # Where a compartment swells, the amount stays and the concentration falls.
        resized = {*model.rates, *model.fluxes, TIME.name, *assigned}
        found.update(name for name, size in model.compartments.items() if _closure([size], model.rules) & resized)
        return [name for name in dict.fromkeys([*model.initial, *sorted(found)]) if name in found - set(model.rules)]

    def _for_each(self, name: str, cells: Sequence[Node], own: Name | None = None) -> Node:
        """A tree that is each experiment's cell. If it is a column of numbers, that is called `own`."""
        if len(set(cells)) == 1:
            return cells[0]
        is_column = own and all(isinstance(cell, Number) for cell in cells)
        tree, columns = selected(
            cells, own if own and is_column else self.draft.fresh(f"{name}_value"), self.draft.fresh(f"{name}_is")
        )
        self.columns |= columns
        return tree

    def _meaning(self, name: str) -> Node:
        study, draft = self.study, self.draft
        if name == TIME.name:
            return self.time
        if name in self._names:
            return self._names[name]
        if name not in self._targets and name in study.estimated:
            return Name(name)
        own = draft.fresh(name) if name in (*LOGIC, "pi", "normal", *study.estimated) else Name(name)
        if name in self.model.rules:
            tree = self._guarded(name, lambda: self.now(self.model.rules[name]))
        else:
            firsts = [self._cell(name, _every(experiment)[:1]) for experiment in self.experiments]
            cells = [self._cell(name, _every(e)[: 1 + (e.rest is not None)]) for e in self.experiments]
            tree = self._for_each(name, cells, own)
            if cells != firsts:
                self.replaced[own.name] = self._first(name)
        if tree is not own:
            draft.define[own.name] = tree
        return own

    def _cell(self, name: str, periods: Sequence[Changes]) -> Node:
        """Its value once these have been applied to the model as it stands at first."""
        study, value = self.study, next((changes[name] for changes in reversed(periods) if name in changes), None)
        if not value and name in study.estimated:
            return Name(name)
        value = value or (number(study.fixed[name]) if name in study.fixed else self.model.initial.get(name))
        if not value:
            raise undefined(name)
        return self._guarded(name, lambda: _translated(value, self._first))

    def _first_value(self, name: str) -> Node:
        """When the model is initialised, which for some experiments is before their run to rest."""
        if name == TIME.name:
            return self.start
        if name in self.model.rules:
            tree = self._guarded(f"{name} at first", lambda: _translated(self.model.rules[name], self._first))
            return self.draft.defined(f"{name}_initial", tree)
        changes_after_rest = any(e.rest is not None and name in e.periods[0][1] for e in self.experiments)
        if name not in self._names and not changes_after_rest:
            return self._now(name)
        cells = [self._cell(name, _every(experiment)[:1]) for experiment in self.experiments]
        return self.draft.defined(f"{name}_initial", self._for_each(f"{name}_initial", cells))

    def _guarded(self, name: str, compute: Callable[[], Node]) -> Node:
        if name in self._open:
            raise ProblemError(f"The value of {name} depends on itself. Give it in terms of the parameter table.")
        self._open.add(name)
        tree = compute()
        self._open.remove(name)
        return tree

    def _equation(self, name: str) -> tuple[Node, Node]:
        model, state = self.model, self._names[name]
        left: Node = state
        with located(f"The rate of {name}"):
            right = self.now(model.rates.get(name) or model.fluxes.get(name, ZERO))
            if name in model.compartments and name not in model.rates:
                size = self._now(model.compartments[name])
                if _closure([model.compartments[name]], model.rules) & {*model.rates, *model.fluxes, TIME.name}:
                    left = Call("*", (size, state))
                else:
                    right = call("/", right, size)
        if isinstance(self.start, Name):
            right = call("*", Call(">=", (self.time, self.start)), right)
        return Call("d", (left, self.time)), right

    def _initial_values(self) -> dict[str, Node]:
        """With the events that fire at once."""
        values = {name: self._first(name) for name in self.states}
        for event in (event for event in self.model.events if event.may_fire_at_start):
            test, before = _translated(event.test, self._first), dict(values)
            for name, value in self._assignments(event).items():
                values[name] = call("where", test, _translated(value, self._first), before[name])
        return values

    def _later_changes(self) -> Iterable[tuple[Node, dict[str, Node]]]:
        """For each period but the first, its test and the states that it sets."""
        for index in range(max(len(experiment.periods) for experiment in self.experiments)):
            never = self.domain[1] + (self.domain[1] - self.domain[0])
            periods = [
                e.periods[index] if index < len(e.periods) and (index or e.rest is not None) else (None, {})
                for e in self.experiments
            ]
            if not (names := [name for name in self.states if any(name in changes for _, changes in periods)]):
                continue
            # A test of its own, or it would act together with an event of the same time, and not before it.
            times = [number(never if time is None else time) for time, _ in periods]
            when = self._for_each(f"period_{index + 1}", times)
            test = Call("<=", (when, self.time)) if self.model.events else Call(">=", (self.time, when))
            found = {}
            for name in names:
                cells = [self._changed(name, changes) for _, changes in periods]
                found[name] = self._for_each(f"{name}_in_period_{index + 1}", cells)
            yield test, found

    def _changed(self, name: str, changes: Changes) -> Node:
        value = changes.get(name, Name(name))
        return self.now(value) if value else self._cell(name, [])

    def _assignments(self, event: Event) -> dict[str, Node]:
        """With the concentrations in any compartment that it resizes."""
        model, found = self.model, dict(event.assignments)
        for name, size in ((name, size) for name, size in model.compartments.items() if name not in model.rules):
            if size in event.assignments and name not in event.assignments:
                found[name] = call("/", call("*", Name(name), Name(size)), event.assignments[size])
            elif _closure([size], model.rules) & set(event.assignments):
                raise ProblemError(
                    f"Event {event.name} resizes {size} through a rule, or while it sets {name}, which is not "
                    "supported. State the species as amounts."
                )
        return found

    def _event(self, event: Event) -> tuple[Node, dict[str, Node]]:
        assignments = {name: self.now(value) for name, value in self._assignments(event).items()}
        test = self._as_test(self.now(event.test))
        moving = {self.time.name, *(name.name for name in self._names.values())}
        match test:
            case Call("<" | "<=" as sign, (when, time)) if time is self.time:
                test = Call(sign.replace("<", ">"), (time, when))
        if is_call(test, ">", ">=", "==") and test.args[0] is self.time and not self._reached(test.args[1:]) & moving:
            # A test that is true from the start has not become so.
            is_later = call(">=" if test.function == ">" else ">", test.args[1], self.start)
            return test, {
                name: call("where", is_later, value, self._names[name]) for name, value in assignments.items()
            }
        if isinstance(self.start, Name) and self.time.name in self._reached([test]):
            raise ProblemError(
                f"Event {event.name} depends on time in experiments that start apart. Start them together."
            )
        return test, assignments

    def _as_test(self, root: Node) -> Node:
        if isinstance(root, Name) and root.name in self.draft.define:
            return self._as_test(self.draft.define[root.name])
        if is_call(root, *LOGIC):
            return Call(root.function, tuple(map(self._as_test, root.args)))
        return root if is_call(root, *COMPARISONS) else Call(">", (call("abs", root), ZERO))


def _every(experiment: Experiment) -> list[Changes]:
    return [*([] if experiment.rest is None else [experiment.rest]), *(changes for _, changes in experiment.periods)]


def _translated(root: Node, meaning: Callable[[str], Node]) -> Node:
    return plug_in(root, {Name(name): meaning(name) for name in names_in(root)})


def _closure(names: Iterable[str], definitions: dict[str, Node]) -> set[str]:
    """The names, and those that their definitions use."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += names_in(definitions[name]) if name in definitions else []
    return found
