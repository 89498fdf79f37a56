"""An imported problem as files that a person can read and edit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from retrodict.errors import ProblemError
from retrodict.problem.problem import Problem
from retrodict.tables import write_csv


def write_problem(problem: Problem, path: Path) -> list[Path]:
    """The problem file, and beside it the table that its blocks share. Nothing is written over."""
    table, stated = path.with_suffix(".csv"), problem.stated()
    paths = [path, table] if problem.data else [path]
    for taken in (each for each in paths if each.exists()):
        raise ProblemError(f"{taken} exists already. Remove it, or choose another name with --out.")
    sections = ["\n".join(_lines({key: stated[key] for key in ("title", "report") if key in stated}))]
    sections += [
        "\n".join([f"[{key}]", *_lines(stated[key])]) for key in ("parameters", "define", "model") if key in stated
    ]
    sections += ["\n".join(["[[data]]", *_lines(block | {"file": table.name})]) for block in stated.get("data", [])]
    path.parent.mkdir(parents=True, exist_ok=True)
    if problem.data:
        write_csv(table, problem.data[0].file)
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return paths


def _lines(table: Mapping[str, Any]) -> list[str]:
    """tomli-w would give each parameter a section of its own, and each state a line."""
    lines = []
    for key, value in table.items():
        if key == "equations":
            lines.append(tomli_w.dumps({key: value}, indent=2).rstrip())
        else:
            lines.append(f"{tomli_w.dumps({key: 0}).rpartition(' = ')[0]} = {_inline(value)}")
    return lines


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_lines(value))} }}" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip()
