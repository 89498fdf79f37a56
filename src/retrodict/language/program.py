"""Trees to array functions."""

import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Namespace
from retrodict.language.functions import OPERATIONS, is_text
from retrodict.language.printer import show
from retrodict.language.tree import Apply, Call, Name, Node, Number, Routine, Text, is_call, routine_of, walk

Declared = Mapping[str, Callable[[Sequence[Array], tuple[int, ...]], Array]]
"""How to compute each `Apply`, from its arguments and derivative orders."""
_ROUTINES = "retrodict.compiled.elementwise:compute"
"""Their loops exist only as machine code, and the compiler is loaded only for them."""


class Program:
    """Computes several resolved trees at once, each shared part once. Arrays broadcast as in NumPy.

    The nodes in `given` (states, say) are not computed but passed in, in that order.
    The caller silences NumPy's warnings: a NaN is how a failure is reported.
    """

    def __init__(self, roots: Sequence[Node], given: Collection[Node] = ()) -> None:
        self.roots, self.given = tuple(roots), tuple(given)
        passed = set(given)
        nodes = [*self.given, *(node for node in walk(*roots, stop=passed.__contains__) if node not in passed)]
        slot = {node: index for index, node in enumerate(nodes)}
        computed = nodes[len(self.given) :]
        self._blank = [node.value if isinstance(node, Number | Text) else None for node in computed]
        self._names = [(slot[node], node.name) for node in computed if isinstance(node, Name)]
        self._results = [slot[root] for root in roots]
        steps = [node for node in computed if isinstance(node, Call | Apply)]
        if any(is_call(node, "lag") for node in steps):
            raise ProblemError("lag(column) can be used only in the correlation= of a noise. Remove it elsewhere.")
        self.calls_declared = any(isinstance(node, Apply) or routine_of(node) for node in steps)
        self._in_routines = set(walk(*filter(routine_of, steps)))
        # Dropping each array after its last use keeps long tables in little memory.
        last_use = {child: node for node in steps for child in node.args if child not in self.roots}
        self._steps = [
            (slot[node], node, [slot[c] for c in node.args], [slot[c] for c in node.args if last_use.get(c) is node])
            for node in steps
        ]

    @property
    def names(self) -> list[str]:
        """What `scope` must hold."""
        return [name for _, name in self._names]

    def __call__(
        self,
        scope: Mapping[str, Array],
        given: Sequence[Array] = (),
        declared: Declared | None = None,
        xp: Namespace = np,
    ) -> list[Array]:
        slots: list[Any] = [*given, *self._blank]
        for index, name in self._names:
            slots[index] = scope[name]
        for index, node, inputs, spent in self._steps:
            args = [slots[i] for i in inputs]
            # JAX would call back for a routine at every step, even one that the data alone decide.
            is_known = node in self._in_routines and all(isinstance(arg, float | np.ndarray) for arg in args)
            own = np if is_known else xp
            try:
                if isinstance(node, Call) and isinstance(node.function, Routine):
                    slots[index] = pkgutil.resolve_name(_ROUTINES)(node.function, args, declared, own)
                elif isinstance(node, Call):
                    slots[index] = OPERATIONS[node.function].compute(own, *args)
                else:
                    slots[index] = (declared or {})[node.name](args, node.orders)
            except TypeError:
                refuse_text(node.children, args)
                raise
            for i in spent:
                slots[i] = None
        return [slots[i] for i in self._results]


def refuse_text(nodes: Iterable[Node], arrays: Iterable[Array]) -> None:
    for node, array in zip(nodes, arrays, strict=True):
        if is_text(array):
            raise ProblemError(
                f"{show(node)} is text where a number is needed. Compare it, as in where(name == 'a', 1, 0)."
            )
