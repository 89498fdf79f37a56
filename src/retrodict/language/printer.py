"""Trees back to text, for messages and labels."""

from retrodict.language.parser import BINDING, PAIR, SIGN
from retrodict.language.tree import Apply, Call, Name, Node, Number, Routine, Text, walk

_ATOM = max(BINDING.values()) + 1


def show(root: Node, longest: int = 400) -> str:
    shown: dict[Node, tuple[str, int]] = {}

    def operand(node: Node, least: int) -> str:
        text, binding = shown[node]
        return text if binding >= least else f"({text})"

    for node in walk(root):
        binding = _ATOM
        match node:
            case Number(value):
                text, binding = f"{value:.15g}", _ATOM if value >= 0 else SIGN
            case Text(value):
                text = repr(value)
            case Name(name):
                text = name
            case Call("neg", (inner,)):
                text, binding = f"-{operand(inner, SIGN)}", SIGN
            case Call("not", (inner,)):
                text = f"(not {operand(inner, _ATOM)})"
            case Call("[]", (array, *indices)):
                text = f"{operand(array, _ATOM)}[{', '.join(shown[index][0] for index in indices)}]"
            case Call(Routine() as routine, (low, high, *_) as args):
                body = show(routine.opened(routine.body, Name(routine.variable), args), longest)
                text = f"{routine.kind}({body}, {routine.variable}, {shown[low][0]}, {shown[high][0]})"
            case Call(operator, (Number(0), Number(value))) if operator == PAIR:
                text = f"{value:.15g}j"
            case Call(operator, (left, right)) if operator == PAIR:
                text = f"({shown[left][0]} + 1j*{operand(right, _ATOM)})"
            case Call("index", (inner, _)):
                text, binding = shown[inner]
            case Call(operator, (left, right)) if operator in BINDING:
                binding = BINDING[operator]
                sign = operator if operator in ("*", "/", "^") else f" {operator} "
                chains = operator in ("+", "-", "*", "/", "and", "or")
                text = operand(left, binding + (not chains)) + sign + operand(right, binding + 1)
            case Call(function, args, keywords):
                labels = [""] * (len(args) - len(keywords)) + [f"{keyword}=" for keyword in keywords]
                text = f"{function}({', '.join(key + shown[arg][0] for key, arg in zip(labels, args, strict=True))})"
            case Apply(name, args, orders):
                texts = [shown[arg][0] for arg in args]
                text = name if all(isinstance(arg, Name) for arg in args) else f"{name}({', '.join(texts)})"
                if any(orders):
                    text = f"d({text}, {', '.join(t for t, n in zip(texts, orders, strict=True) for _ in range(n))})"
        shown[node] = (text if len(text) <= longest else f"{text[:longest]}...", binding)
    return shown[root][0]
