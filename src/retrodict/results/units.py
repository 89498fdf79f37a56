"""The unit of any name in a problem. Units are labels: nothing is converted."""

import re
from collections.abc import Mapping
from functools import lru_cache

from retrodict.language.parser import parse_observation
from retrodict.language.tree import Name, is_call
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple

_IN_HEADER = re.compile(r".*\S\s*(?:\(([^()]{1,20})\)|\[([^\[\]]{1,20})\])\s*")


def unit_of(problem: Problem, label: str) -> str:
    """The stated unit, or else that of the name which an `observe` line equates with it. Else empty."""
    lines = [text for data in problem.data for text in as_tuple(data.observe) if label in text]
    twins = [twin for pair in map(_equated, lines) if label in pair for twin in pair]
    return next(filter(None, (_stated_unit(problem, name) for name in (label, *twins))), "")


def with_unit(problem: Problem, label: str) -> str:
    return labelled(label, unit_of(problem, label))


def labelled(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def _stated_unit(problem: Problem, label: str) -> str:
    """From `[units]`, from a parameter's `unit`, or from a renamed column's header, as in "Time (s)"."""
    name = label if label in problem.units else label.partition("[")[0]
    if name in problem.units:
        return problem.units[name]
    if name in problem.parameters:
        return problem.parameters[name].unit
    for entry in [data.columns[name] for data in problem.data if name in data.columns]:
        if isinstance(entry, Mapping):
            return str(entry.get("unit", ""))
        if found := _IN_HEADER.fullmatch(str(entry)):
            return found[1] or found[2]
    return ""


@lru_cache(maxsize=4096)
def _equated(line: str) -> tuple[str, ...]:
    """The column and the name in `y ~ normal(u, ...)` or `y ~ lognormal(log(u), ...)`, which share a unit."""
    column, noise = parse_observation(line)
    if is_call(noise, "lognormal") and noise.args and is_call(noise.args[0], "log"):
        centre = noise.args[0].children[0]
    elif is_call(noise, "normal", "laplace", "cauchy") and len(noise.args) > len(noise.keywords):
        centre = noise.args[0]
    else:
        return ()
    return (column, centre.name) if isinstance(centre, Name) else ()
