"""Give names their meaning: write out definitions, and tell declared functions from built-in ones."""

import copy
import graphlib
from collections.abc import Collection, Mapping
from functools import reduce

from retrodict.errors import ProblemError, did_you_mean, located
from retrodict.language.algebra import check_size, expand_derivatives
from retrodict.language.binders import USAGES, bound
from retrodict.language.complex_numbers import IMAGINARY, PARTS, as_real, complex_call, is_complex, pair
from retrodict.language.functions import ALIASES, CONSTANTS, FUNCTIONS
from retrodict.language.indexing import Shape, check_indices, index_names, shape_of
from retrodict.language.parser import COMPARISONS, LOGIC, NAME, PAIR
from retrodict.language.printer import show
from retrodict.language.tree import (
    Apply,
    Call,
    Name,
    Node,
    Number,
    Text,
    is_call,
    names_in,
    substitute,
    symbols_in,
    transform,
    walk,
)

MAX_DERIVATIVE_ORDER = 8
PART = "part"
"""The name that tests which region of a mesh a point is in."""
_NUM_ARGUMENTS = {name: len(each.partials) for name, each in FUNCTIONS.items()} | dict.fromkeys(PARTS, 1)


class Resolver:
    """After `resolve`, a `Name` is a scalar parameter or a column, and a `Call` is built in, `d` or `lag`.

    `functions` gives each declared function its argument names. Used bare, `u` means `u(x, t)`; arguments left out
    of a call default likewise. `d` is left with one variable at a time, `d(d(u, x), x)`, for `expand_derivatives`.
    A definition may be a complex pair, but what `resolve` gives is real.
    """

    def __init__(
        self,
        definitions: Mapping[str, Node],
        functions: Mapping[str, tuple[str, ...]],
        parameters: Collection[str],
        shapes: Mapping[str, Shape] | None = None,
        inputs: Collection[str] = (),
    ) -> None:
        self.functions, self.parameters, self.shapes = functions, parameters, shapes or {}
        self.inputs = inputs
        self._shape: Shape = ()
        self.definitions: dict[str, Node] = {}
        self.written = definitions
        needs = {name: [w for w in _words_used(root) if w in definitions] for name, root in definitions.items()}
        for name in in_order(needs, "[define]"):
            with located(f"[define] {name}"):
                self.definitions[name] = transform(definitions[name], self._meaning)
                self._check(self.definitions[name])

    def resolve(self, root: Node) -> Node:
        resolved = as_real(transform(root, self._meaning), "This")
        if isinstance(resolved, Text):
            raise ProblemError(f"{show(resolved)} is text where a number is needed. Remove the quotes.")
        self._check(resolved)
        if (shape := shape_of(resolved)) not in ((), self._shape):
            raise ProblemError(
                f"{show(root)} is a whole array, where one number is needed. Index each array in it, as in "
                f"a[{', '.join('0' * len(shape))}]."
            )
        return resolved

    def elementwise(self, shape: Shape) -> "Resolver":
        """One that lets arrays of this shape stand without indices, for each of their elements."""
        other = copy.copy(self)
        other._shape = shape
        return other

    def shape_named(self, name: str) -> Shape:
        return shape_of(self._meaning(Name(name)))

    def _check(self, resolved: Node) -> None:
        check_size(resolved)
        check_indices([resolved], self.shapes, {})
        shape_of(resolved)

    def resolve_test(self, root: Node) -> Node:
        """As `resolve`, for a true-or-false test. Any number would pass as true, so `run == 1 or 2` is refused."""
        for part in walk(root, stop=lambda node: not is_call(node, *LOGIC)):
            meant = self.definitions.get(part.name, part) if isinstance(part, Name) else part
            if not is_call(meant, *COMPARISONS, *LOGIC):
                raise ProblemError(f"{show(part)} is not a comparison. Write each in full, as in run == 1 or run == 2.")
        return self.resolve(root)

    def _meaning(self, node: Node) -> Node:
        if isinstance(node, Name):
            if node.name in self.definitions:
                return self.definitions[node.name]
            if node.name in self.functions:
                return self._applied(Call(node.name, ()))
            if node.name in CONSTANTS and node.name not in self.parameters:
                return Number(CONSTANTS[node.name])
        if not isinstance(node, Call) or node.function == PAIR:
            return node
        if node.function == "[]":
            return self._element(*node.args)
        if node.function in self.shapes and not node.keywords:
            return self._element(self._meaning(Name(node.function)), *node.args)
        if node.function in self.functions:
            return self._applied(node)
        if node.function in self.definitions and node.keywords and len(node.keywords) == len(node.args):
            return self._taken_at(node)
        if node.function == "d":
            return _derivative(node)
        if node.function in USAGES and (len(node.args) > 1 or node.function not in (*self.parameters, *self.written)):
            check_size(found := bound(node, self.inputs, self.parameters))
            return found
        if node.function == "lag" and len(node.args) == 1:
            return Call("lag", (as_real(node.args[0], "lag"),))
        return self._built_in(node)

    def _element(self, array: Node, *indices: Node) -> Node:
        """An index that only a draw can tell gives NaN out of range. Any other is checked beforehand."""
        if not (shape := shape_of(array)):
            raise ProblemError(
                f"{show(array)} is not an array, so it takes no [...]. Give the parameter a `shape`, or use round "
                "brackets."
            )
        if len(indices) != len(shape) or any(isinstance(index, Text) for index in indices):
            raise ProblemError(f"{show(array)} has the shape {list(shape)}. Give it one number for each axis.")
        places: dict[Node, Node] = {}
        for name, index, size in zip(index_names(shape), indices, shape, strict=True):
            is_known = symbols_in(index).isdisjoint([*self.parameters, *self.functions])
            index = as_real(index, "An index")
            places[Name(name)] = index if is_known else Call("index", (index, Number(float(size))))
        return substitute(array, places)

    def _taken_at(self, node: Call) -> Node:
        """A definition at given conditions, such as `flux(x=0)`."""
        places: dict[Node, Node] = {
            Name(key): as_real(arg, key) for key, arg in zip(node.keywords, node.args, strict=True)
        }
        return substitute(expand_derivatives(self.definitions[node.function]), places)

    def _applied(self, node: Call) -> Node:
        names = self.functions[node.function]
        num_plain = len(node.args) - len(node.keywords)
        keys = (*names[:num_plain], *node.keywords)
        if num_plain > len(names) or len(set(keys)) < len(keys) or not set(keys) <= set(names):
            raise ProblemError(
                f"{show(node)} does not match {node.function}({', '.join(names)}). Correct its arguments."
            )
        given = dict(zip(keys, node.args, strict=True))
        args = tuple(as_real(given.get(name) or self._default(name), name) for name in names)
        real, imaginary = (Apply(node.function + part, args, (0,) * len(names)) for part in ("", IMAGINARY))
        return pair(real, imaginary) if imaginary.name in self.functions else real

    def _default(self, name: str) -> Node:
        """For an argument that is left out. A function of a state is taken at that state."""
        if name in self.functions and self.functions.keys().isdisjoint(self.functions[name]):
            return self._applied(Call(name, ()))
        return self.definitions.get(name) or Name(name)

    def _built_in(self, node: Call) -> Node:
        name = ALIASES.get(node.function, node.function)
        if name not in _NUM_ARGUMENTS:
            if name in self.parameters or name in self.written:
                raise ProblemError(
                    f"{name} is called like a function in {show(node)}. To multiply, write {name}*(...)."
                )
            known = [word for word in (*_NUM_ARGUMENTS, *USAGES, *ALIASES, *self.functions) if NAME.fullmatch(word)]
            raise ProblemError(f"There is no function {name!r}.{did_you_mean(name, known) or ' To multiply, write *.'}")
        is_plain_comparison = name in ("==", "!=") and all(map(_may_be_text, node.args))
        if any(isinstance(arg, Text) for arg in node.args) and not is_plain_comparison:
            raise ProblemError(
                f"In {show(node)}, quoted text can only be compared with a column, by == or !=. Remove the quotes or, "
                "for dates, make them a number under `columns` and compare that."
            )
        if name in ("min", "max") and len(node.args) > 2 and not node.keywords:
            return reduce(lambda left, right: complex_call(name, left, right), node.args)
        num_args = _NUM_ARGUMENTS[name]
        if len(node.args) != num_args or node.keywords:
            noun = "argument" if num_args == 1 else "arguments"
            raise ProblemError(f"{show(node)}: {node.function} takes {num_args} unnamed {noun}.")
        return complex_call(name, *node.args)


def _may_be_text(node: Node) -> bool:
    return isinstance(node, Text | Name) or (isinstance(node, Apply) and node.name == PART)


def _derivative(node: Call) -> Node:
    variables = node.args[1:]
    if not variables or node.keywords or not all(isinstance(variable, Name) for variable in variables):
        raise ProblemError(f"{show(node)} is not a derivative. Write d(u, x), or d(u, x, x) for the second.")
    if len(variables) > MAX_DERIVATIVE_ORDER:
        raise ProblemError(f"{show(node)} is past the limit of order {MAX_DERIVATIVE_ORDER}. Add intermediate states.")
    if is_complex(node.args[0]):
        return pair(*(_derivative(Call("d", (part, *variables))) for part in node.args[0].args))
    return reduce(lambda inner, variable: Call("d", (inner, variable)), variables, node.args[0])


def _words_used(root: Node) -> list[str]:
    # `gamma = "gamma(a)"` is no cycle: a definition is called only with keywords.
    return names_in(root) + [node.function for node in walk(root) if isinstance(node, Call) and node.keywords]


def in_order(needs: Mapping[str, Collection[str]], section: str) -> list[str]:
    """The names, each after those that it needs."""
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ProblemError(f"{section} goes in a circle: {cycle}. Write one of these without the others.") from None
