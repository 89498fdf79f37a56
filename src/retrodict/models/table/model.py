"""`[model] table`: runs made elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from retrodict.errors import ProblemError, located
from retrodict.inference.model import Model, Prepared, Scope, Traits
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.parser import parse_observation
from retrodict.language.tree import symbols_in
from retrodict.likelihood.signature import Forward, Probe, Signature
from retrodict.models.table.fit import prepared
from retrodict.models.table.interpolation import MatchedRuns
from retrodict.models.table.prediction import bind_fitted, predict_unfitted
from retrodict.models.table.reading import TableContents, TableSettings, read_runs
from retrodict.models.table.rows import TableQuery
from retrodict.models.table.scales import choices_of_scales
from retrodict.priors.prior import Values
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, check_keys, from_mapping
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State, fingerprint
from retrodict.surrogate.emulation import MAX_PARAMETERS


@dataclass(frozen=True, kw_only=True, eq=False)
class RunTable(Model):
    """Runs made elsewhere, in long tables: parameters, conditions, outputs. Its state holds those that a fit used."""

    settings: TableSettings
    contents: Callable[[], TableContents]
    """Reads the files once, when they are first needed."""
    traits: Traits = Traits(answers_anywhere=False)

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        if "rows" in state:
            return bind_fitted(probes, state, is_checked=not context.is_for_plot)
        query = TableQuery(self.contents().rows, probes)
        query.check()
        choices = choices_of_scales(scope.prior, query.rows.values)
        return lambda values, xp: predict_unfitted(query, choices, values)

    def predict_precisely(self, scope: Scope, values: Values, context: Context) -> tuple[Floats, None]:
        return super().predict_precisely(scope, values, context)[0], None

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        if not scope.likelihood.probes:
            output = self.signature.outputs[0]
            raise ProblemError(f"Nothing uses the table's output {output}. Observe it: 'y ~ normal({output}, sd)'.")
        return prepared(MatchedRuns(self.settings, self.contents(), scope))

    def identity(self) -> State:
        return {"runs": fingerprint(vars(self.contents().rows))}


def table_model(problem: Problem, stored: Signature | None) -> Model:
    settings = from_mapping(TableSettings, problem.model, "[model]")
    outputs, conditions = as_tuple(settings.outputs), as_tuple(settings.conditions)
    if not outputs or not as_tuple(settings.table):
        raise ProblemError('[model] needs a table and its outputs, such as table = "runs.csv" and outputs = ["J"].')
    for name in conditions:
        if name in problem.parameters or name in outputs or conditions.count(name) > 1:
            raise ProblemError(f"[model] conditions lists {name}, which is declared twice. Keep one.")
    check_keys(dict.fromkeys(as_tuple(settings.parameters)), problem.parameters, "[model] parameters")
    contents = cache(partial(_read, problem, settings))
    if stored:
        parameters, texts = stored.parameters, stored.text_conditions
    else:
        rows = contents().rows
        parameters, texts = frozenset(rows.values), frozenset(name for name, x in rows.conditions.items() if is_text(x))
    signature = Signature(outputs=outputs, conditions=conditions, parameters=parameters, text_conditions=texts)
    return RunTable(signature=signature, settings=settings, contents=contents)


def _read(problem: Problem, settings: TableSettings) -> TableContents:
    contents = read_runs(problem, settings, _unexplained(problem, settings))
    names = list(contents.rows.values)
    if not 1 <= len(names) <= MAX_PARAMETERS:
        raise ProblemError(
            f"[model] table must have a column for 1 to {MAX_PARAMETERS} of the parameters, but has {len(names)}. "
            "Name the parameters as the table does, or rename its columns with `columns`."
        )
    if shaped := set(names) & set(problem.functions()):
        raise ProblemError(
            f"[parameters] {min(shaped)} is a field or has groups, but a column of a table is one number a run. "
            "Give each value a parameter and a column of its own."
        )
    return contents


def _unexplained(problem: Problem, settings: TableSettings) -> list[str]:
    """The parameters that no `observe`, and no prior, uses. Only the table can."""
    used = set()
    for index, data in enumerate(problem.data):
        with located(f"[[data]] {index + 1} observe"):
            used |= symbols_in(*(parse_observation(text)[1] for text in as_tuple(data.observe)))
    used |= symbols_in(*map(problem.prior_of, problem.parameters))
    definitions = problem.definitions()
    while reached := used & set(definitions):
        used |= symbols_in(*map(definitions.pop, reached))
    return [name for name in problem.parameters if name not in used or name in as_tuple(settings.parameters)]
