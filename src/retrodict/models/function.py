"""A Python function as the model."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.core import plain
from retrodict.core.context import Context
from retrodict.core.devices import Gpu, gpu_for
from retrodict.core.prior import Values
from retrodict.core.problem import Problem
from retrodict.core.settings import as_tuple, from_mapping
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.errors import ProblemError, did_you_mean
from retrodict.language.arrays import Array, Namespace
from retrodict.models.simulation.arguments import Arguments
from retrodict.models.simulation.callables import PythonFunction, jax_settings
from retrodict.models.simulation.files import Snapshot
from retrodict.models.simulation.job import Request, explain
from retrodict.models.simulation.layout import Rows
from retrodict.models.simulation.model import Simulator, check_settings
from retrodict.models.simulation.pool import RunMany
from retrodict.models.simulation.references import References
from retrodict.models.simulation.signature import argument_names, default_output
from retrodict.models.simulation.sources import JAX_PACKAGES, SourceFile
from retrodict.models.simulation.target import SimulatorTarget

if TYPE_CHECKING:
    from retrodict.models.simulation.traced import TracedFunction


@dataclass(frozen=True, kw_only=True)
class FunctionSettings:
    function: str | Callable[..., Any]
    outputs: str | Sequence[str] | None = None
    conditions: str | Sequence[str] = ()
    files: str | Sequence[str | os.PathLike] = ()
    rows: Rows = "auto"
    timeout: float | None = None
    version: str | float = ""


class Function(Simulator):
    """Called with the parameters, constants and columns that its signature names."""

    code: PythonFunction
    _importing: Callable[[], AbstractContextManager[None]]

    def __init__(self, problem: Problem) -> None:
        settings = from_mapping(FunctionSettings, problem.model, "[model]")
        files = [problem.path(file) for file in as_tuple(settings.files)]
        source: SourceFile | Callable[..., Any]
        if isinstance(settings.function, str):
            source = _source(problem, settings.function, files)
            uses_jax = bool(source.packages & JAX_PACKAGES)
            self.function, self._importing = _load(source, uses_jax), source.importing
            self._files = [source.file, source.name, source.snapshot.digests]
        else:
            source = self.function = settings.function
            references, self.is_callable = References(source), True
            uses_jax, self._importing = bool(references.packages & JAX_PACKAGES), nullcontext
            self._files = [Snapshot.take(files, problem.folder, "[model] files").digests, references.sources()]
        stated = default_output(self.function, problem) if settings.outputs is None else settings.outputs
        check_settings(outputs := as_tuple(stated), settings.timeout)
        self._names, positional = argument_names(self.function, problem, as_tuple(settings.conditions))
        super().__init__(Arguments(problem, outputs, self._names), settings.rows)
        self.code = PythonFunction(source, positional, uses_jax, settings.timeout)
        self.local = None if isinstance(source, SourceFile) else self.code.calling(source)
        self._version = str(settings.version)
        self._traced: dict[Request, TracedFunction | None] = {}

    def digest(self) -> str:
        return plain.fingerprint([self._files, self._version, ""])  # As stores of format 1 have it.

    def state(self) -> plain.State:
        return super().state() | {"arguments": self._names}

    def restore(self, state: plain.State) -> None:
        """An argument with a default was passed if the data had such a column, and they may no longer be at hand."""
        super().restore(state)
        taken = inspect.signature(self.function).parameters
        self._names = list(dict.fromkeys([*self._names, *filter(taken.__contains__, state.get("arguments", ()))]))
        self.bind(Arguments(self.arguments.problem, self.outputs, self._names))

    def traced(self, request: Request) -> "TracedFunction | None":
        if self.code.uses_jax and request not in self._traced:
            from retrodict.models.simulation.traced import TracedFunction

            self._traced[request] = TracedFunction.trace(self.code, self.function, request, self._importing)
        return self._traced.get(request)

    def batched(self, request: Request) -> RunMany | None:
        return traced.run if (traced := self.traced(request)) else None

    def close(self) -> None:
        super().close()
        self._traced.clear()

    def target(self, setup: Setup, context: Context) -> Target:
        return FunctionTarget(self, setup, context)


class FunctionTarget(SimulatorTarget):
    model: Function
    is_large = True

    @cached_property
    def gpu(self) -> Gpu:
        return gpu_for(self.is_large) if self.model.code.uses_jax else None

    @cached_property
    def slow(self) -> bool:  # type: ignore[override]
        return self.measure_slow()

    @cached_property
    def traceable(self) -> bool:  # type: ignore[override]
        if self.prior.discrete or not all(self.model.traced(group.request) for group in self.plan.groups):
            return False
        # Gradients make no run, but a fit that resumes needs one to know the model by.
        self.bench.run(self.prior.values(self._central_draws()[:1]))
        return True

    def _run(self, values: Values, xp: Namespace) -> list[Array]:
        if xp is np:
            return super()._run(values, xp)
        outputs = []
        for group in self.plan.groups:
            traced = self.model.traced(group.request)
            assert traced, "only a traceable target is traced"
            outputs.append(xp.stack([traced.one(row) for row in self.plan.rows(values, group, xp)]))
        return self.plan.answers(outputs, xp)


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
