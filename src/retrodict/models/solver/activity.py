"""Which unknowns each experiment's solve depends on, where columns choose among them."""

from collections.abc import Sequence

import numpy as np

from retrodict.language.program import Program
from retrodict.language.tree import Apply, Name, Node, is_call, walk
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior


def used_in(roots: Sequence[Node], prior: Prior, columns: Columns, num_rows: int) -> dict[str, np.ndarray]:
    """For each name in the trees, the rows where it is not times zero, or in a branch of `where` that is not taken."""
    nodes, known = walk(*roots), set[Node]()
    for node in nodes:
        if known.issuperset(node.children) and (not isinstance(node, Name | Apply) or node.name in columns):
            known.add(node)
    gates = [
        child
        for node in nodes
        if node not in known and is_call(node, "*", "where")
        for child in node.args
        if child in known
    ]
    truths = {
        gate: np.asarray(x) != 0 for gate, x in zip(gates, prior.evaluate(Program(gates), {}, columns), strict=True)
    }
    rows, found = dict.fromkeys(roots, np.ones(num_rows, bool)), dict[str, np.ndarray]()
    for node in (node for node in reversed(nodes) if node not in known):
        here = rows[node]
        if isinstance(node, Name | Apply):
            found[node.name] = found.get(node.name, False) | here
        passed = [here] * len(node.children)
        if is_call(node, "*"):
            passed = [here & truths.get(other, True) for other in reversed(node.args)]
        elif is_call(node, "where") and node.args[0] in truths:
            passed = [here, here & truths[node.args[0]], here & ~truths[node.args[0]]]
        for child, own in zip(node.children, passed, strict=True):
            rows[child] = rows.get(child, False) | own
    return found


def coloured(used: np.ndarray) -> list[np.ndarray]:
    """Sets of the columns of `used` (row, column) that share no row, by greedy colouring (Curtis et al. 1974)."""
    taken: list[np.ndarray] = []
    sets: list[list[int]] = []
    for column in np.argsort(-used.sum(0), kind="stable").tolist():
        own = used[:, column]
        colour = next((index for index, rows in enumerate(taken) if not (rows & own).any()), len(taken))
        if colour == len(taken):
            taken.append(np.zeros(len(used), bool))
            sets.append([])
        taken[colour] |= own
        sets[colour].append(column)
    return list(map(np.array, sets))
