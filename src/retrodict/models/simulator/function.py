"""A Python function as the model."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, did_you_mean
from retrodict.inference.model import Model
from retrodict.likelihood.signature import Signature
from retrodict.models.simulator.arguments import Arguments
from retrodict.models.simulator.callables import PythonFunction, jax_settings
from retrodict.models.simulator.files import Snapshot
from retrodict.models.simulator.model import SimulatorModel, check_settings
from retrodict.models.simulator.references import References
from retrodict.models.simulator.rows.layout import Rows
from retrodict.models.simulator.signature import argument_names, default_output
from retrodict.models.simulator.simulator import Simulator
from retrodict.models.simulator.sources import JAX_PACKAGES, SourceFile
from retrodict.models.simulator.workers.job import Request, explain
from retrodict.models.simulator.workers.pool import Batch
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, from_mapping
from retrodict.runtime.serialisation import fingerprint


@dataclass(frozen=True, kw_only=True)
class FunctionSettings:
    function: str | Callable[..., Any]
    outputs: str | Sequence[str] | None = None
    conditions: str | Sequence[str] = ()
    files: str | Sequence[str | os.PathLike] = ()
    rows: Rows = "auto"
    timeout: float | None = None
    version: str | float = ""


def function_model(problem: Problem, stored: Signature | None) -> Model:
    """It is called with the parameters, constants and columns that its signature names."""
    settings = from_mapping(FunctionSettings, problem.model, "[model]")
    files = [problem.path(file) for file in as_tuple(settings.files)]
    source: SourceFile | Callable[..., Any]
    importing: Callable[[], AbstractContextManager[None]] = nullcontext
    if isinstance(settings.function, str):
        source = _source(problem, settings.function, files)
        uses_jax, importing = bool(source.packages & JAX_PACKAGES), source.importing
        function, identity = _load(source, uses_jax), [source.file, source.name, source.snapshot.digests]
    else:
        source = function = settings.function
        references = References(source)
        uses_jax = bool(references.packages & JAX_PACKAGES)
        identity = [Snapshot.take(files, problem.folder, "[model] files").digests, references.sources()]
    outputs = as_tuple(default_output(function, problem) if settings.outputs is None else settings.outputs)
    check_settings(outputs, settings.timeout)
    names, positional = argument_names(function, problem, as_tuple(settings.conditions), stored)
    code = PythonFunction(source, positional, uses_jax, settings.timeout)

    def trace(request: Request) -> Batch | None:
        if not uses_jax:
            return None
        from retrodict.models.simulator.traced import TracedFunction

        return TracedFunction.trace(code, function, request, importing)

    simulator = Simulator(
        code=code,
        arguments=Arguments(problem, outputs, names),
        rows=settings.rows,
        digest=fingerprint([identity, str(settings.version), ""]),  # As stores of format 1 have it.
        local=None if isinstance(source, SourceFile) else code.calling(source),
        trace=trace,
    )
    return SimulatorModel.of(simulator)


def _source(problem: Problem, stated: str, files: Sequence[Path]) -> SourceFile:
    file, _, name = stated.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ProblemError(f'[model] function is {stated!r}, but it must be a file and a name, such as "model.py:run".')
    return SourceFile.find(problem.path(file), name, files, problem.folder)


def _load(source: SourceFile, uses_jax: bool) -> Callable[..., Any]:
    try:
        with jax_settings(uses_jax), source.importing():
            function = source.load(source.root)
    except (Exception, SystemExit) as error:
        if isinstance(error, AttributeError) and error.name == source.name:
            hint = did_you_mean(source.name, dir(error.obj)) or " Check the name."
            raise ProblemError(f"[model] function: {source.file} defines no {source.name!r}.{hint}") from None
        raise ProblemError(
            f"[model] function: {source.file} cannot be imported. Correct it: {explain(error)}"
        ) from None
    if not callable(function):
        raise ProblemError(f"[model] function: {source.name} in {source.file} is not a function. Name one that is.")
    return function
