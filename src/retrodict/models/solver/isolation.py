"""Solving equations for some of their parts, by algebra."""

from collections.abc import Mapping, Sequence

from retrodict.language.algebra import differentiate, simplify
from retrodict.language.tree import Node, Number, substitute, walk
from retrodict.models.equations.statements import solved_for


class Unsolvable(Exception):
    """The solver does not apply. The message is the reason, as a clause."""


def miscounted(needed: int, given: int, where: str) -> str:
    return f"the equations need {needed} condition{'s' * (needed != 1)} {where}, and have {given or 'none'}"


def filled(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return simplify(substitute(root, replacements))


def isolate(residuals: Sequence[Node], unknowns: Sequence[Node]) -> dict[Node, Node] | None:
    """Each unknown as an expression free of them all, by Gaussian elimination; None where that is not possible."""
    if len(residuals) != len(unknowns):
        return None
    rank = {unknown: index for index, unknown in enumerate(unknowns)}

    def held(root: Node) -> list[Node]:
        return [node for node in walk(root, stop=rank.__contains__) if node in rank]

    pending = {index: (residual, held(residual)) for index, residual in enumerate(residuals)}
    steps: list[tuple[Node, Node]] = []
    while pending:
        pivots = (
            (index, unknown, value)
            for index, (residual, holds) in sorted(pending.items(), key=lambda item: len(item[1][1]))
            for unknown in sorted(holds, key=lambda node: (_may_vanish(residual, node), rank[node] != index))
            if (value := solved_for(residual, unknown))
        )
        if (pivot := next(pivots, None)) is None:
            return None
        index, unknown, value = pivot
        del pending[index]
        steps.append((unknown, value))
        for index, (residual, holds) in pending.items():
            if unknown in holds:
                rest = filled(residual, {unknown: value})
                pending[index] = rest, held(rest)
    solved: dict[Node, Node] = {}
    for unknown, value in reversed(steps):
        solved[unknown] = filled(value, solved)
    return solved


def _may_vanish(residual: Node, unknown: Node) -> bool:
    return not isinstance(differentiate(residual, unknown), Number)
