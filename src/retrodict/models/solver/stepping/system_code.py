"""The machine code of a semi-discrete system: the functions that the time stepper calls.

Each takes scratch memory and an array. The scratch begins with the buffer of `shared.stages`, and so with the state at
which to evaluate. Before it lie the time and the lane's constants.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from retrodict.compiled.code import ADDRESS, MASK, REALS, WHOLE, WHOLES, Code, Memory, Module, Value, dot
from retrodict.compiled.expressions import Writer
from retrodict.compiled.leaves import Leaves
from retrodict.language.algebra import call
from retrodict.language.tree import ONE, Name, Node, Number, is_call, largest_without, substitute, transform, walk
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.stages import MAX_ITERATIONS, SETTLED, SINCE, SemiDiscrete, Sparse, Stage, Wiring
from retrodict.models.solver.stepping.state_switches import HeldRates, switching_functions
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior

TIME, SECOND_INPUT, HAS_JACOBIAN = -1, -2, -3
"""Places in the scratch. The second input is `SINCE` for a jump, and the shift of a factorisation."""


@dataclass(frozen=True, eq=False)
class Hoisted:
    """A stage after loop-invariant code motion."""

    results: Sequence[Node]
    residuals: Sequence[Node]
    tests: Sequence[Node]
    per_point: Mapping[Node, Node]
    """Names for the parts that do not change in time, which are stored for each point."""


class SystemCode:
    def __init__(self, system: SemiDiscrete, form: Form, prior: Prior, columns: Columns, num_solves: int) -> None:
        self.system, self.form, self.prior, stages = system, form, prior, system.stages
        varying = [form.clock, SINCE, *form.components, *(node for s in stages for node in (*s.gathered, *s.guesses))]
        variables = [name for names in system.variables.values() for name in names if name not in system.extras]
        varying += variables
        placed = [node for stage in stages for node in stage.placed]
        roots = [root for stage in stages for root in stage.trees]
        self.leaves = Leaves(roots, [*varying, *placed, *system.extras], prior, columns, num_solves)
        self._numbers = [*self.leaves.unknowns, *self.leaves.conditions, *system.extras]
        trees = [_with_reciprocals(root, varying) for root in self.leaves.roots]
        constant = [n for n in largest_without(trees, [*varying, *placed]) if not isinstance(n, Number | Name)]
        self._constants: dict[Node, Node] = {node: Name(f"constant:{index}") for index, node in enumerate(constant)}
        self.hoisted: dict[Stage, Hoisted] = {}
        remaining, kept = iter(trees), dict[Node, Node](zip(form.components, form.components, strict=True))
        for stage in stages:
            results = [substitute(next(remaining), self._constants) for _ in stage.trees]
            fixed = [node for node in largest_without(results, varying) if set(walk(node)) & set(stage.placed)]
            names: dict[Node, Node] = {node: Name(f"point:{index}") for index, node in enumerate(fixed)}
            results, count = [substitute(result, names | kept) for result in results], len(stage.results)
            last, per_point = count + len(stage.residuals), {name: node for node, name in names.items()}
            self.hoisted[stage] = Hoisted(results[:count], results[count:last], results[last:], per_point)
        header = [*self._numbers, *self._constants.values(), *variables]
        self.header_size = len(header) - HAS_JACOBIAN
        self.places = {node: index - self.header_size for index, node in enumerate(header)}
        self.places |= {form.clock: TIME, SINCE: SECOND_INPUT}
        self._numbered = {stage: index for index, stage in enumerate(stages)}
        self.held: list[Node] = []
        """For an ODE, names for the branches of the switches that depend on its state."""
        self.watched: dict[Stage, list[Node]] = {}
        """What the function `watch` gives at each point of the stages that have such switches."""
        self.num_tested = 0
        """So many of `held` come first that a trigger's test depends on."""
        for stage in system.rates:
            self._find_switches(stage)
        self.num_switches = len(self.held) or sum(map(len, self.watched.values()))

    def _find_switches(self, stage: Stage) -> None:
        hoisted, state = self.hoisted[stage], [*self.form.components, *stage.gathered, *stage.guesses]
        if self.form.axes:
            watched = switching_functions(hoisted.residuals or hoisted.results, state, self.prior.inputs)
        else:
            tests = self.hoisted[self.system.trigger].tests if self.system.trigger else ()
            of = partial(
                HeldRates, state=[*state, *self.system.delayed], clock=self.form.clock, inputs=self.prior.inputs
            )
            rates, self.num_tested = of([*tests, *hoisted.results]), len(of(tests).names)
            self.hoisted[stage] = replace(hoisted, results=rates.rates[len(tests) :])
            self.held, watched = rates.names, rates.watched
        if watched:
            self.watched[stage] = watched

    def module(self, wiring: Wiring) -> Module:
        """It depends on the wiring only through the widths of the stencils."""
        module, system = Module(), self.system
        with self.function(module, "load") as (writer, work, jobs):
            self._write_load(writer, work, jobs.viewed_as(WHOLES)[0], wiring)
        pipelines = {"first": [system.first], "rates": system.rates, "jump": [system.jump], "read": system.read}
        pipelines |= {"trigger": [system.trigger]}
        for name, stages in pipelines.items():
            with self.function(module, name) as (writer, work, out):
                for stage in filter(None, stages):
                    target = work + self.offset(work.code, stage) if stage in wiring.offsets else out
                    self._write_stage(writer, work, stage, wiring, target)
        if self.watched:
            with self.function(module, "watch") as (writer, work, out):
                self._write_watch(writer, work, wiring, out)
        return module

    def arguments(self, wiring: Wiring, num_extras: int) -> tuple[dict[str, Any], int]:
        """What the code reads of the mesh, and the size of the scratch after the header."""
        end = wiring.buffer_size + num_extras
        found: dict[str, Any] = {"leaves": self.leaves.index, "conditions": self.leaves.condition_table}
        found |= {"num_solves": len(self.leaves.index), "extras_at": wiring.buffer_size, "num_extras": num_extras}
        for role, names in self.system.variables.items():
            found |= {f"num_{role}": len(names), f"{role}_at": self.places[names[0]] if names else 0}
        for stage, number in self._numbered.items():
            count = wiring.num_points[stage]
            found |= {f"{number}:count": count, f"{number}:offset": wiring.offsets.get(stage, 0), f"{number}:own": end}
            end += count * len(self.hoisted[stage].per_point)
            for place, stencil in enumerate(wiring.stencils.get(stage, {}).values()):
                found[f"{number}:{place}:index"], found[f"{number}:{place}:weight"] = _padded_rows(stencil)
        return found, end

    @contextmanager
    def function(self, module: Module, name: str) -> Iterator[tuple[Writer, Memory, Memory]]:
        """With a writer that knows the time and the constants; the scratch; and the function's array."""
        with module.function(name, ADDRESS, ADDRESS) as code:
            work, array = (Memory(parameter, REALS) for parameter in code.parameters)
            fields = {name: work + (start - self.header_size) for name, start in self.leaves.fields.items()}
            sources = {node: partial(work.__getitem__, place) for node, place in self.places.items()}
            sources |= {name: partial(_held_branch, work, index) for index, name in enumerate(self.held)}
            yield Writer(code, self.prior, fields, sources), work, array

    def offset(self, code: Code, stage: Stage) -> Value:
        return code.argument(f"{self._numbered[stage]}:offset")

    def each_point(
        self,
        writer: Writer,
        work: Memory,
        stage: Stage,
        wiring: Wiring,
        roots: Sequence[Node],
        own_inputs: Sequence[Node] = (),
    ) -> Iterator[tuple["Value | int", Writer]]:
        """A loop over the stage's points, with a writer that knows its inputs and has settled any iteration.

        The parts of `roots` that are the same at every point are written before it. The caller supplies `own_inputs`.
        """
        code, hoisted, components = writer.code, self.hoisted[stage], self.form.components
        local = [*components, *stage.gathered, *stage.guesses, *hoisted.per_point, *own_inputs]
        for node in largest_without(roots, local) if self.form.axes else ():
            writer(node)
        own = work + code.argument(f"{self._numbered[stage]}:own")
        for point in self._points(code, stage):
            here, stored = work + point * len(components), own + point * len(hoisted.per_point)
            sources: dict[Node, Callable[[], Value]] = {
                c: partial(here.__getitem__, i) for i, c in enumerate(components)
            }
            sources |= {name: partial(stored.__getitem__, i) for i, name in enumerate(hoisted.per_point)}
            inner = writer.within(
                sources | {n: partial(self.gather, work, stage, wiring, n, point) for n in stage.gathered}
            )
            yield point, _settled(inner, stage, hoisted.results) if stage.guesses else inner

    def gather(self, source: Memory, stage: Stage, wiring: Wiring, node: Node, point: "Value | int") -> Value:
        code, stencils = source.code, wiring.stencils[stage]
        name, width = f"{self._numbered[stage]}:{list(stencils).index(node)}", stencil_width(stencils[node])
        index, weight = code.array(f"{name}:index", WHOLE) + point * width, code.array(f"{name}:weight") + point * width
        return dot([weight[k] for k in range(width)], [source[index[k]] for k in range(width)])

    def _points(self, code: Code, stage: Stage) -> Iterator["Value | int"]:
        return code.range(code.argument(f"{self._numbered[stage]}:count") if self.form.axes else 1)

    def _write_stage(self, writer: Writer, work: Memory, stage: Stage, wiring: Wiring, target: Memory) -> None:
        results = self.hoisted[stage].results
        for point, inner in self.each_point(writer, work, stage, wiring, results):
            here = target + point * len(results)
            for index, result in enumerate(results):
                here[index] = inner(result)

    def _write_watch(self, writer: Writer, work: Memory, wiring: Wiring, out: Memory) -> None:
        """A row for each point, with a column for each tree of any stage. Those of other stages are zero."""
        code, columns = work.code, [(stage, tree) for stage, trees in self.watched.items() for tree in trees]
        for stage in self.system.rates:
            if stage in wiring.offsets:
                self._write_stage(writer, work, stage, wiring, work + self.offset(code, stage))
            if stage in self.watched:
                for point, inner in self.each_point(writer, work, stage, wiring, self.watched[stage]):
                    for index, (owner, tree) in enumerate(columns):
                        out[point * len(columns) + index] = inner(tree) if owner is stage else 0.0
                out = out + code.argument(f"{self._numbered[stage]}:count") * len(columns)

    def _write_load(self, writer: Writer, work: Memory, jobs: Value, wiring: Wiring) -> None:
        """Takes each lane's numbers from the tables, and computes all that does not change in time."""
        code, leaves, numbers = work.code, self.leaves, work + -self.header_size
        draws, solves = jobs // code.argument("num_solves"), jobs % code.argument("num_solves")
        first, count = draws * code.argument("num_numbers"), len(leaves.unknowns)
        for leaf in code.range(count, unrolled=0):
            numbers[leaf] = code.array("numbers")[first + code.array("leaves", WHOLE)[solves * count + leaf]]
        for leaf in code.range(len(leaves.conditions), unrolled=0):
            numbers[leaf + count] = code.array("conditions")[solves * len(leaves.conditions) + leaf]
        extras, row = work + code.argument("extras_at"), draws * code.argument("extras_per_draw") + solves
        for extra in code.range(code.argument("num_extras")):
            extras[extra] = code.array("extras")[row * code.argument("num_extras") + extra]
        for extra in code.range(len(self.system.extras)):
            numbers[extra + count + len(leaves.conditions)] = extras[extra]
        for index, tree in enumerate(self._constants):
            numbers[len(self._numbers) + index] = writer(tree)
        work[HAS_JACOBIAN] = 0.0
        for stage, hoisted in self.hoisted.items():
            own = work + code.argument(f"{self._numbered[stage]}:own")
            for point in self._points(code, stage) if hoisted.per_point else ():
                inner = writer.within({n: partial(self.gather, extras, stage, wiring, n, point) for n in stage.placed})
                for index, tree in enumerate(hoisted.per_point.values()):
                    own[point * len(hoisted.per_point) + index] = inner(tree)


def _held_branch(work: Memory, index: int) -> Value:
    switches = work + work.code.argument("switches_at")
    return switches[index + 1] + switches[0]


def _settled(writer: Writer, stage: Stage, results: Sequence[Node]) -> Writer:
    """A writer whose guesses are the fixed point, or NaN where there is none."""
    code = writer.code
    guesses = {name: code.variable(writer(first)) for name, first in stage.guesses.items()}
    moving, turn = code.variable(True, MASK), code.variable(0, WHOLE)
    with code.repeat() as go_on_if:
        inner = writer.within({name: partial(guess.__getitem__, 0) for name, guess in guesses.items()})
        still = code.cast(False, MASK)
        for guess, new in zip(guesses.values(), list(map(inner, results)), strict=True):
            still = still | (abs(new - guess.value) > abs(new) * SETTLED)
            guess.update(moving.value, new)
        moving.value, turn.value = moving.value & still, turn.value + 1
        go_on_if(moving.value & (turn.value < MAX_ITERATIONS))
    return writer.within({name: partial(moving.value.choose, np.nan, guess.value) for name, guess in guesses.items()})


def _with_reciprocals(root: Node, varying: Sequence[Node]) -> Node:
    """Division by what does not change in time becomes multiplication, which is several times quicker."""
    changing = set(varying)

    def change(node: Node) -> Node:
        if changing.isdisjoint(node.children):
            return node
        if is_call(node, "/") and node.args[1] not in changing:
            node = call("*", node.args[0], call("/", ONE, node.args[1]))
        changing.add(node)
        return node

    return transform(root, change)


def stencil_width(stencil: Sparse) -> int:
    return int(np.diff(stencil.indptr).max(initial=1))


def _padded_rows(stencil: Sparse) -> tuple[np.ndarray, np.ndarray]:
    """The ELLPACK form: indices and weights (point, entry). A short row repeats its last entry, with no weight."""
    places = stencil.indptr[:-1, None] + np.arange(stencil_width(stencil))
    last = stencil.indptr[1:, None] - 1
    within = np.minimum(places, last)
    return np.append(stencil.indices, 0)[within], np.where(places <= last, np.append(stencil.data, 0)[within], 0.0)
