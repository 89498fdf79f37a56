"""What a function's signature asks for, and what its single output is called."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from retrodict.errors import ProblemError
from retrodict.language.parser import NAME
from retrodict.likelihood.signature import Signature
from retrodict.problem.dataset import read_dataset
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple

DEFAULT_OUTPUT = "model"


def argument_names(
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
                headers |= set(
                    read_dataset(data, problem, problem.reaching([data.where]).resolver(), wanted, labels=wanted).unused
                )
                break
        headers -= set(observed)
    return headers


def default_output(function: Callable[..., Any], problem: Problem) -> str:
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
