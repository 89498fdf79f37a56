"""The unit of any name in a problem. Units are labels: nothing is converted."""

import re
from collections.abc import Mapping

from retrodict.problem.problem import Problem

_IN_HEADER = re.compile(r".*\S\s*(?:\(([^()]{1,20})\)|\[([^\[\]]{1,20})\])\s*")


def unit_of(problem: Problem, label: str) -> str:
    """From `[units]`, from a parameter's `unit`, or from a renamed column's header, as in "Time (s)". Else empty."""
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


def with_unit(problem: Problem, label: str) -> str:
    return f"{label} ({unit})" if (unit := unit_of(problem, label)) else label
