"""Hash-consed expression trees: equal trees are one object, so they compare at once and are computed once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

_NODES: WeakValueDictionary[tuple[Any, ...], "Node"] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        node = super().__call__(*args, **keywords)
        return _NODES.setdefault((cls, *vars(node).values()), node)


class Node(metaclass=_Interned):
    """Any expression."""

    @property
    def children(self) -> tuple["Node", ...]:
        return getattr(self, "args", ())

    def __reduce__(self) -> tuple[Any, ...]:
        # Sent to a worker, a node must be interned there too.
        return type(self), tuple(vars(self).values())


@dataclass(frozen=True, eq=False)
class Number(Node):
    value: float


@dataclass(frozen=True, eq=False)
class Text(Node):
    value: str


@dataclass(frozen=True, eq=False)
class Name(Node):
    name: str


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An operator or a built-in function. `keywords` name the last arguments."""

    function: str
    args: tuple[Node, ...]
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """A function that the problem declares (a state, output, field, input or per-group parameter).

    It is differentiated `orders[i]` times in its i-th argument, then taken at `args`.
    """

    name: str
    args: tuple[Node, ...]
    orders: tuple[int, ...]


class Routine(str):
    """The `function` of a call that loops over a variable: an integral, a sum or a root.

    The call's arguments are its two limits, and then those that `body` knows as `placeholders`. The body is no child
    of the call, so nothing that walks a tree meets the variable. An integrand is multiplied by the input `weight`.
    """

    kind: str
    body: Node
    variable: str
    """Its name, for messages."""
    weight: str

    def __new__(cls, kind: str, body: Node, variable: str, weight: str) -> "Routine":
        routine = super().__new__(cls, kind)
        routine.kind, routine.body, routine.variable, routine.weight = kind, body, variable, weight
        return routine

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.kind, self.body, self.variable, self.weight

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routine) and self.__getnewargs__() == other.__getnewargs__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__getnewargs__())

    @property
    def inputs(self) -> list[str]:
        """Those that it reads, itself or through the routines in its body."""
        nodes = walk(self.body)
        inner = [name for node in nodes if (routine := routine_of(node)) for name in routine.inputs]
        return sorted({self.weight, *inner, *(node.name for node in nodes if isinstance(node, Apply))} - {""})

    def opened(self, tree: Node, variable: Node, args: Sequence[Node]) -> Node:
        """A tree like its body, times the weight, for a call with these arguments and at a value of the variable."""
        tree = Call("*", (tree, Apply(self.weight, (VARIABLE,), (0,)))) if self.weight else tree
        return substitute(tree, {VARIABLE: variable, **dict(zip(placeholders(len(args)), args[2:], strict=False))})


ZERO, ONE = Number(0.0), Number(1.0)
VARIABLE: Node = Name("variable:")  # No name of a user's has a colon in it.


def placeholders(count: int) -> tuple[Node, ...]:
    return tuple(Name(f"argument:{index}") for index in range(count))


def routine_of(node: Node) -> Routine | None:
    return node.function if isinstance(node, Call) and isinstance(node.function, Routine) else None


def is_call(node: Node, *functions: str) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.function in functions


def walk(*roots: Node, stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every distinct node once, children before parents, without entering the nodes that `stop` picks."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, entered = stack.pop()
        if node in done:
            continue
        if entered or (stop and stop(node)):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children))
    return list(done)


def largest_without(roots: Sequence[Node], excluded: Iterable[Node]) -> list[Node]:
    """The largest subtrees that hold none of the excluded nodes, which a loop over those need not compute again."""
    excluded = set(excluded)
    free: set[Node] = set()
    for node in walk(*roots, stop=excluded.__contains__):
        if node not in excluded and free.issuperset(node.children):
            free.add(node)
    return [node for node in walk(*roots, stop=lambda node: node in free or node in excluded) if node in free]


def with_children(node: Node, children: tuple[Node, ...]) -> Node:
    return replace(node, args=children) if isinstance(node, Call | Apply) and children != node.args else node


def transform(root: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuild a tree from the leaves up. `change` sees each node with its children already changed."""
    changed: dict[Node, Node] = {}
    for node in walk(root):
        changed[node] = change(with_children(node, tuple(changed[child] for child in node.children)))
    return changed[root]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """Swap whole subtrees, the outermost first."""
    changed = dict(replacements)
    for node in walk(root, stop=replacements.__contains__):
        if node not in changed:
            changed[node] = with_children(node, tuple(changed[child] for child in node.children))
    return changed[root]


def names_in(*roots: Node) -> list[str]:
    """The plain names, in order of appearance."""
    return [node.name for node in walk(*roots) if isinstance(node, Name)]


def symbols_in(*roots: Node) -> set[str]:
    """The plain names and the declared functions."""
    return {node.name for node in walk(*roots) if isinstance(node, Name | Apply)}


def applications(roots: Iterable[Node], names: Iterable[str]) -> list[Apply]:
    """Each distinct use of the named functions, such as the states and their derivatives."""
    wanted = set(names)
    return [node for node in walk(*roots) if isinstance(node, Apply) and node.name in wanted]
