"""What a stored posterior holds, key by key, and how earlier formats are brought up to date."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from retrodict.errors import ProblemError
from retrodict.inference.model import Model, Scope, Traits
from retrodict.inference.setup import assemble
from retrodict.likelihood.signature import Probe, Signature
from retrodict.models.kinds import PROGRAMS, build_model
from retrodict.problem.dataset import Dataset
from retrodict.problem.problem import Problem, StoredFile
from retrodict.results.result import Result
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import Schema, State

FORMAT_VERSION = 2
_DATASET = Schema(
    Dataset, "label", "columns", "rows", "notes", "unused", "cautions", "num_filtered", "unfiltered", "updates", "clock"
)
_RESULT = Schema(Result, "summary", "values", "reported", "fitted", "record", "next_runs")


@dataclass(frozen=True, kw_only=True, eq=False)
class AbsentModel(Model):
    """Stands in for a function or command, which opening a posterior must never run."""

    traits: Traits = Traits(runs_user_code=True, answers_anywhere=False)

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> NoReturn:
        self.prepare(scope, state, context)

    def prepare(self, scope: Scope, state: State, context: Context) -> NoReturn:
        raise ProblemError(
            "This needs the model, which is a program, and a stored posterior runs none by itself. Name it: "
            "--problem FILE on the command line, or rd.load(folder, model=...) with the function or the problem file."
        )


def dump(result: Result) -> State:
    signature = result.setup.signature
    model = {
        "outputs": signature.outputs,
        "conditions": signature.conditions,
        "parameters": sorted(signature.parameters),
        "text_conditions": sorted(signature.text_conditions),
        "state": result.state,
    }
    if "mesh" in result.setup.problem.model:
        model["mesh"] = result.setup.model.identity()["mesh"]
    return {
        "problem": result.setup.problem.stated(),
        "datasets": list(map(_DATASET.dump, result.setup.datasets)),
        "inputs": {name: _DATASET.dump(table) for name, table in result.setup.input_tables.items()},
        "model": model,
        "result": _RESULT.dump(result),
    }


def load(stored: State, version: int, model: Callable[..., Any] | Problem | None) -> Result:
    """`model` supplies a function or command, or the folder that a table of runs lies in."""
    problem, saved = Problem(**stored["problem"]), stored["model"]
    if isinstance(model, Problem):
        problem = problem.replace(model=model.model, folder=model.folder)
    elif model:
        problem = problem.replace(model={**problem.model, "function": model})
    if "mesh" in saved and "mesh" in problem.model:
        stated = problem.model["mesh"]
        mesh = dict(stated) if isinstance(stated, dict) else {"file": stated}
        mesh["file"] = StoredFile(str(mesh["file"]), saved["mesh"])
        problem = problem.replace(model={**problem.model, "mesh": mesh})
    signature = Signature(
        outputs=tuple(saved["outputs"]),
        conditions=tuple(saved["conditions"]),
        parameters=frozenset(saved["parameters"]),
        text_conditions=frozenset((saved["state"] if version == 1 else saved).get("text_conditions", ())),
    )
    # The kind is judged from the problem, never from a flag in the file, which anyone could have written.
    is_program = model is None and not PROGRAMS.isdisjoint(problem.model)
    rebuilt = AbsentModel(signature=signature) if is_program else build_model(problem, signature)
    was_network = stored["result"]["summary"].get("method") == "pinn"
    if was_network and rebuilt.traits.method != "pinn":  # Today's choice may differ.
        problem = problem.replace(model={**problem.model, "method": "pinn"})
        rebuilt = build_model(problem, signature)
    given = rebuilt.signature
    if (set(given.conditions), given.parameters) != (set(signature.conditions), signature.parameters):
        raise ProblemError(
            "The model given is not the one that this posterior was fitted with, which took "
            f"{', '.join(saved['parameters'] + saved['conditions'])}. Pass that one."
        )
    inputs = {name: _DATASET.load(table) for name, table in stored["inputs"].items()}
    setup = assemble(problem, rebuilt, list(map(_DATASET.load, stored["datasets"])), inputs)
    return _RESULT.load(stored["result"], setup=setup, state=saved["state"])
