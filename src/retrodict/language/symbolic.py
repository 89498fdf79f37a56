"""An array namespace that builds trees, so that a density written for NumPy can be compiled and differentiated."""

from collections.abc import Callable, Mapping
from functools import partial
from types import EllipsisType
from typing import Any

from retrodict.language.algebra import call
from retrodict.language.functions import ALIASES, OPERATIONS
from retrodict.language.tree import Call, Node, Number, substitute


def tree_of(value: "Symbol | float") -> Node:
    return value.tree if isinstance(value, Symbol) else Number(float(value))


def _applied(function: str, *args: "Symbol | float") -> "Symbol":
    """Only what is exact for NaN and infinity too is folded."""
    trees = tuple(map(tree_of, args))
    is_known = all(isinstance(tree, Number) for tree in (trees[:1] if function == "where" else trees))
    return Symbol(call(function, *trees) if is_known else Call(function, trees))


def _operator(function: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: _applied(function, *(reversed(args) if is_reflected else args))


class Symbol:
    """Stands for an array. Arithmetic on it extends its tree."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(self, tree: Node) -> None:
        self.tree = tree

    def __bool__(self) -> bool:
        raise TypeError("A symbol has no value yet. Use xp.where.")

    __add__, __sub__, __mul__, __pow__, __and__, __or__ = map(_operator, ("+", "-", "*", "^", "and", "or"))
    __radd__, __rsub__, __rmul__, __rand__, __ror__ = (_operator(name, True) for name in ("+", "-", "*", "and", "or"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("<", "<=", ">", ">=", "==", "!="))
    __neg__, __rtruediv__ = _operator("neg"), _operator("/", True)

    def __getitem__(self, index: tuple[EllipsisType, Mapping[Node, Node]]) -> "Symbol":
        """The same at other rows, which `[..., swaps]` picks by saying what each column is called there."""
        return Symbol(substitute(self.tree, index[1]))

    def __truediv__(self, other: "Symbol | float") -> "Symbol":
        # A scale is seldom different in each row, and then its reciprocal is taken outside the loop.
        return self * _applied("/", 1.0, other)


class _Namespace:
    """Serves as both `xp` and `special(xp)`."""

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if (function := ALIASES.get(name, name)) not in OPERATIONS:
            raise AttributeError(name)
        return partial(_applied, function)

    @property
    def special(self) -> "_Namespace":
        return self

    def asarray(self, value: Symbol | float, dtype: type) -> Symbol:
        return Symbol(tree_of(value))

    def clip(self, x: Symbol, low: Symbol | float, high: Symbol | float) -> Symbol:
        return self.minimum(self.maximum(x, low), high)


SYMBOLIC = _Namespace()
