"""Steps in initial values, averaged over each cell, for an axis that cannot be cut into layers."""

from retrodict.language.algebra import call, differentiate
from retrodict.language.printer import show
from retrodict.language.tree import ONE, ZERO, Call, Name, Node, Number, names_in, transform
from retrodict.models.solver.shared.form import Form, Unsolvable


def cell_averaged(root: Node, form: Form, axis: str, width: Node) -> Node:
    """Each comparison becomes the share of the cell in which it holds, so that the state moves smoothly with a step."""
    shares: set[Node] = set()

    def change(node: Node) -> Node:
        match node:
            case Call("<" | "<=", (a, b)) | Call(">" | ">=", (b, a)) if axis in names_in(node):
                gap = call("-", b, a)
                rise = call("*", call("abs", differentiate(gap, Name(axis))), width)
                ramp = call("min", call("max", call("+", Number(0.5), call("/", gap, rise)), ZERO), ONE)
                found = call("where", rise, ramp, node)
            case Call("and" | "or" as function, args) if not shares.isdisjoint(args):
                a, b = (arg if arg in shares else call("!=", arg, ZERO) for arg in args)
                found = call("min" if function == "and" else "max", a, b)
            case Call("not", (a,)) if a in shares:
                found = call("-", ONE, a)
            case Call("where", (share, a, b)) if share in shares:
                rest = call("-", ONE, share)
                return call(
                    "+", *(call("where", part, call("*", part, x), ZERO) for part, x in ((share, a), (rest, b)))
                )
            case _:
                return node
        shares.add(found)
        return found

    for step in form.system.steps([root], axis):
        if not (isinstance(step, Call) and step.function in ("<", "<=", ">", ">=")):
            raise Unsolvable(
                f"above second order in {axis}, a step at the start must be a comparison, not {show(step)}"
            )
    return transform(root, change)
