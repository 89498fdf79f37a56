"""A Python function as the model."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, did_you_mean
from retrodict.extras import EXTRAS, require
from retrodict.inference.model import Model
from retrodict.language.complex_numbers import IMAGINARY, PARTS
from retrodict.language.parser import NAME, parse_observation
from retrodict.language.tree import Node, is_call, walk
from retrodict.likelihood.signature import Signature
from retrodict.models.simulator.arguments import Arguments
from retrodict.models.simulator.callables import PythonFunction, jax_settings
from retrodict.models.simulator.files import FileSnapshot, SourceFile
from retrodict.models.simulator.model import SimulatorModel, SimulatorSettings
from retrodict.models.simulator.references import References
from retrodict.models.simulator.workers.job import RunSpec, explain
from retrodict.models.simulator.workers.pool import Vectorised
from retrodict.problem.dataset import ColumnKinds, read_dataset
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, from_mapping
from retrodict.runtime.serialisation import fingerprint

DEFAULT_OUTPUT = "model"
JAX_PACKAGES = frozenset({"jax", "jaxlib", "diffrax", "equinox", "flax"})


@dataclass(frozen=True, kw_only=True)
class FunctionSettings(SimulatorSettings):
    function: str | Callable[..., Any]
    outputs: str | Sequence[str] | None = None


def function_model(problem: Problem, stored: Signature | None) -> Model:
    """It is called with the parameters, constants and columns that its signature names."""
    settings = from_mapping(FunctionSettings, problem.model, "[model]")
    files = [problem.path(file) for file in as_tuple(settings.files)]
    source: SourceFile | Callable[..., Any]
    importing: Callable[[], AbstractContextManager[None]] = nullcontext
    if isinstance(settings.function, str):
        source = _source(problem, settings.function, files)
        uses_jax, importing = _uses_jax(source.packages), source.importing
        function, identity = _load(source, uses_jax), [source.file, source.name, source.snapshot.digests]
    else:
        source = function = settings.function
        references = References(source)
        uses_jax = _uses_jax(references.packages)
        identity = [FileSnapshot.take(files, problem.folder, "[model] files").digests, references.sources()]
    outputs = as_tuple(_default_output(function, problem) if settings.outputs is None else settings.outputs)
    settings.check(outputs)
    outputs += tuple(name + IMAGINARY for name in _complex_outputs(problem, outputs, stored))
    names, positional = _argument_names(function, problem, as_tuple(settings.conditions), stored)
    digest = fingerprint([identity, str(settings.version), ""])  # As stores of format 1 have it.
    code = PythonFunction(source, positional, uses_jax, digest=digest, timeout=settings.timeout)

    def trace(spec: RunSpec) -> Vectorised | None:
        if not uses_jax:
            return None
        from retrodict.models.simulator.traced import trace_function

        with jax_settings(uses_jax), importing():
            return trace_function(code, function, spec)

    arguments = Arguments(problem, outputs, names)
    return SimulatorModel(
        signature=arguments.signature, code=code, arguments=arguments, rows=settings.rows, trace=trace
    )


def _uses_jax(packages: Collection[str]) -> bool:
    """Without JAX a function may have another way, or else its own import fails."""
    if JAX_PACKAGES.isdisjoint(packages) or not find_spec("jax"):
        return False
    require("[model] function", "jax")
    return True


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
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            require(f"[model] function: {source.file}", error.name)
        if isinstance(error, AttributeError) and error.name == source.name:
            hint = did_you_mean(source.name, dir(error.obj)) or " Check the name."
            raise ProblemError(f"[model] function: {source.file} defines no {source.name!r}.{hint}") from None
        raise ProblemError(
            f"[model] function: {source.file} cannot be imported. Correct it: {explain(error)}"
        ) from None
    if not callable(function):
        raise ProblemError(f"[model] function: {source.name} in {source.file} is not a function. Name one that is.")
    return function


def _argument_names(
    function: Callable[..., Any], problem: Problem, conditions: Collection[str], stored: Signature | None
) -> tuple[list[str], tuple[str, ...]]:
    """The names to pass, and those of them that go by position. A default serves where nothing has its name."""
    try:
        # np.vectorize hides the signature of what it wraps.
        every = list(inspect.signature(getattr(function, "pyfunc", function)).parameters.values())
    except (TypeError, ValueError):
        raise ProblemError(
            "[model] function has no signature to read. Wrap it in a def that names its arguments."
        ) from None
    named = [p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    known = {*problem.parameters, *problem.define, *problem.inputs, *conditions}
    if stored:  # The data, which had these columns, may no longer be at hand.
        known |= set(stored.conditions)
    elif any(p.default is not p.empty and p.name not in known for p in named):
        known |= _headers(problem, [p.name for p in named if p.default is p.empty and p.name not in known])
    names = [p.name for p in named if p.default is p.empty or p.name in known]
    if any(p.kind is p.VAR_KEYWORD for p in every):
        constants = [name for name, entry in problem.define.items() if not isinstance(entry, str)]
        names += [name for name in (*problem.parameters, *constants, *conditions) if name not in names]
    elif unnamed := [name for name in conditions if name not in names]:
        raise ProblemError(f"[model] conditions lists {unnamed[0]}, which the function does not take. Remove it.")
    positional = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
    passed = tuple(name for name in positional if name in names)
    if passed != tuple(positional[: len(passed)]):
        raise ProblemError(
            f"[model] function: {passed[-1]} follows a default and cannot be named. Remove the / after it."
        )
    return names, passed


def _headers(problem: Problem, required: list[str]) -> set[str]:
    """The columns of the data. A table that cannot be read is reported later, when it is read for its readings."""
    headers = set[str]()
    for data in problem.data:
        headers |= set(data.columns)
        observed = [text.partition("~")[0].strip() for text in as_tuple(data.observe)]
        for wanted in (required or observed, []):
            with suppress(ProblemError):
                resolver = problem.reaching([data.where]).resolver()
                headers |= set(read_dataset(data, problem, resolver, wanted, ColumnKinds(labels=wanted)).unused)
                break
        headers -= set(observed)
    return headers


def _complex_outputs(problem: Problem, outputs: Sequence[str], stored: Signature | None) -> list[str]:
    """Those whose parts are taken, or whose size alone is observed. Any other fails a run by being complex."""
    if stored:
        return [name for name in outputs if name + IMAGINARY in stored.outputs]
    definitions, observed = problem.definitions(), []
    with suppress(ProblemError):  # It is reported with its place when the data are read.
        observed = [parse_observation(text)[1] for data in problem.data for text in as_tuple(data.observe)]

    def reached(roots: Sequence[Node], *barriers: str) -> dict[Node, str]:
        """Each node with the word that it stands for, through any definitions."""
        found, pending = dict[Node, str](), list(roots)
        while pending:
            for node in set(walk(pending.pop(), stop=lambda node: is_call(node, *barriers))) - set(found):
                found[node] = word = getattr(node, "name", getattr(node, "function", ""))
                if word in definitions:
                    pending.append(definitions[word])
        return found

    in_parts = set(reached([node for node in walk(*observed, *definitions.values()) if is_call(node, *PARTS)]).values())
    in_size = set(reached(observed).values()) - set(reached(observed, "abs").values())
    return [name for name in outputs if name in in_parts | in_size]


def _default_output(function: Callable[..., Any], problem: Problem) -> str:
    """The function's own name or "model", whichever the problem uses."""
    texts = [text.partition("~")[2] for data in problem.data for text in as_tuple(data.observe)]
    used = {word for text in (*texts, *problem.define.values()) for word in NAME.findall(str(text))}
    own = getattr(function, "__name__", "")
    choices = [name for name in dict.fromkeys([own, DEFAULT_OUTPUT]) if NAME.fullmatch(name)]
    if name := next((name for name in choices if name in used or not problem.data), None):
        return name
    raise ProblemError(
        f"[model] has no outputs, so the function's result is called {' or '.join(choices)}, but `observe` uses no "
        f"such name. Write, say, 'y ~ normal({choices[0]}, sd)', or add outputs = [\"...\"] to [model]."
    )
