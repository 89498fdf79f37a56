"""A Python function as the model."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from retrodict.core import plain
from retrodict.core.context import Context
from retrodict.core.problem import Problem
from retrodict.core.settings import as_tuple, from_mapping
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.errors import ProblemError, did_you_mean
from retrodict.language.parser import NAME
from retrodict.models.simulation.arguments import Arguments
from retrodict.models.simulation.callables import PythonFunction, SourceFile, double_precision
from retrodict.models.simulation.digest import Digest
from retrodict.models.simulation.files import Snapshot
from retrodict.models.simulation.job import explain
from retrodict.models.simulation.model import Simulator, check_settings
from retrodict.models.simulation.sources import JAX_PACKAGES, imported_files
from retrodict.models.simulation.target import SimulatorTarget


@dataclass(frozen=True, kw_only=True)
class FunctionSettings:
    function: str | Callable[..., Any]
    outputs: str | Sequence[str] | None = None
    conditions: str | Sequence[str] = ()
    files: str | Sequence[str | os.PathLike] = ()
    timeout: float | None = None
    version: str | float = ""


class Function(Simulator):
    """Called with the parameters, constants and columns that its signature names."""

    code: PythonFunction

    def __init__(self, problem: Problem) -> None:
        settings = from_mapping(FunctionSettings, problem.model, "[model]")
        files = [problem.path(file) for file in as_tuple(settings.files)]
        source: SourceFile | Callable[..., Any]
        if isinstance(settings.function, str):
            source, packages = _source(problem, settings.function, files)
            self.function = _load(source, bool(packages & JAX_PACKAGES))
            content = [source.file, source.name, source.snapshot.digests]
        else:
            source = self.function = settings.function
            digest = Digest(source)
            packages = digest.packages
            content = [digest.text, Snapshot.take(files, problem.folder, "[model] files").digests]
        name = getattr(self.function, "__name__", "")
        outputs = (
            (name if NAME.fullmatch(name) else "model",) if settings.outputs is None else as_tuple(settings.outputs)
        )
        check_settings(outputs, settings.timeout)
        signature = inspect.signature(self.function).parameters.values()
        declared = [*problem.parameters, *problem.define, *problem.inputs, *as_tuple(settings.conditions)]
        names = [
            p.name
            for p in signature
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and (p.default is p.empty or p.name in declared)
        ]
        positional = tuple(p.name for p in signature if p.kind is p.POSITIONAL_ONLY and p.name in names)
        super().__init__(Arguments(problem, outputs, names))
        self.code = PythonFunction(source, positional, bool(packages & JAX_PACKAGES), settings.timeout)
        self.local = None if isinstance(source, SourceFile) else self.code.calling(source)
        self.digest = plain.fingerprint([content, str(settings.version)])

    def target(self, setup: Setup, context: Context) -> Target:
        return FunctionTarget(self, setup, context)


class FunctionTarget(SimulatorTarget):
    @cached_property
    def slow(self) -> bool:  # type: ignore[override]
        return self.measure_slow()


def _source(problem: Problem, stated: str, files: Sequence[Path]) -> tuple[SourceFile, set[str]]:
    file, _, name = stated.rpartition(":")
    if not file.endswith(".py") or not name:
        raise ProblemError(f'[model] function is {stated!r}, but it must be a file and a name, such as "model.py:run".')
    path = Path(os.path.normpath(problem.path(file)))
    modules, packages = imported_files(path) if path.is_file() else ([path], set())
    paths, folder = [*modules, *(Path(os.path.normpath(file)) for file in files)], os.path.normpath(problem.folder)
    root = Path(os.path.commonpath([folder, *paths]))
    snapshot = Snapshot.take(paths, root, "[model] function and files")
    return SourceFile(root, os.path.relpath(folder, root), os.path.relpath(path, root), name, snapshot), packages


def _load(source: SourceFile, uses_jax: bool) -> Callable[..., Any]:
    try:
        with double_precision(uses_jax), source.importing():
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
