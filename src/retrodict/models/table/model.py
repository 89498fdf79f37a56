"""`[model] table`: what it declares, and what it remembers of a fit."""

from collections.abc import Sequence
from functools import cached_property

from retrodict.core.context import Context
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.plain import State, fingerprint
from retrodict.core.problem import Problem
from retrodict.core.settings import as_tuple, check_keys, from_mapping
from retrodict.core.setup import Setup
from retrodict.core.surrogate.process import Process
from retrodict.core.surrogate.selection import MAX_PARAMETERS
from retrodict.errors import ProblemError, located
from retrodict.language.functions import is_text
from retrodict.language.parser import parse_observation
from retrodict.language.tree import symbols_in
from retrodict.models.table.answers import Fitted, Query, answer_unfitted
from retrodict.models.table.reading import Contents, TableSettings, read_runs
from retrodict.models.table.rows import Rows
from retrodict.models.table.scales import Scales, choices_of_scales
from retrodict.models.table.target import TableTarget


class RunTable(Model):
    """Runs made elsewhere, in long tables: parameters, conditions, outputs. The files are read when first needed."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings = problem, from_mapping(TableSettings, problem.model, "[model]")
        self.outputs, self.conditions = as_tuple(self.settings.outputs), as_tuple(self.settings.conditions)
        if not self.outputs or not as_tuple(self.settings.table):
            raise ProblemError('[model] needs a table and its outputs, such as table = "runs.csv" and outputs = ["J"].')
        for name in self.conditions:
            if name in problem.parameters or name in self.outputs or self.conditions.count(name) > 1:
                raise ProblemError(f"[model] conditions lists {name}, which is declared twice. Keep one.")
        check_keys(dict.fromkeys(as_tuple(self.settings.parameters)), problem.parameters, "[model] parameters")
        self.fitted: Fitted | None = None
        self._remembered: State | None = None

    @cached_property
    def contents(self) -> Contents:
        contents = read_runs(self.problem, self.settings, self._unexplained())
        names = list(contents.rows.values)
        if not 1 <= len(names) <= MAX_PARAMETERS:
            raise ProblemError(
                f"[model] table must have a column for 1 to {MAX_PARAMETERS} of the parameters, but has {len(names)}. "
                "Name the parameters as the table does, or rename its columns with `columns`."
            )
        if shaped := set(names) & set(self.problem.functions()):
            raise ProblemError(
                f"[parameters] {min(shaped)} is a field or has groups, but a column of a table is one number a run. "
                "Give each value a parameter and a column of its own."
            )
        return contents

    @property
    def parameters(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self._remembered["parameters"] if self._remembered else self.contents.rows.values)

    @property
    def text_conditions(self) -> frozenset[str]:  # type: ignore[override]
        if self._remembered:
            return frozenset(self._remembered["text_conditions"])
        return frozenset(name for name, column in self.contents.rows.conditions.items() if is_text(column))

    def _unexplained(self) -> list[str]:
        """The parameters that no `observe`, and no prior, uses. Only the table can."""
        problem, used = self.problem, set()
        for index, data in enumerate(problem.data):
            with located(f"[[data]] {index + 1} observe"):
                used |= symbols_in(*(parse_observation(text)[1] for text in as_tuple(data.observe)))
        used |= symbols_in(*map(problem.prior_of, problem.parameters))
        definitions = problem.definitions()
        while reached := used & set(definitions):
            used |= symbols_in(*map(definitions.pop, reached))
        return [name for name in problem.parameters if name not in used or name in as_tuple(self.settings.parameters)]

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        if not probes:
            return lambda values, xp: []
        fitted = self.fitted
        query = Query(fitted.rows if fitted else self.contents.rows, probes)
        query.check()
        if fitted:
            return lambda values, xp: fitted.answer(query, values, not context.is_for_plot)
        choices = choices_of_scales(setup.prior, query.rows.values)
        return lambda values, xp: answer_unfitted(query, choices, values)

    def target(self, setup: Setup, context: Context) -> TableTarget:
        return TableTarget(self, setup, context)

    def identity(self) -> State:
        return {"runs": fingerprint(vars(self.contents.rows))}

    def state(self) -> State:
        state: State = {"parameters": sorted(self.parameters), "text_conditions": sorted(self.text_conditions)}
        if fitted := self.fitted:
            process = {name: getattr(fitted.process, name) for name in ("x", "centre", "metric", "nuggets")}
            state |= {"rows": vars(fitted.rows), "scales": vars(fitted.scales), "process": process}
        return state

    def restore(self, state: State) -> None:
        self._remembered = state
        if "rows" in state:
            self.fitted = Fitted(Rows(**state["rows"]), Scales(**state["scales"]), Process(**state["process"]))
