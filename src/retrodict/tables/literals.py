"""The names and numbers spelt out in a pickle's text. Nothing is unpickled: no module is imported, and no call made."""

import pickletools
from typing import Any, NamedTuple


class Reduce(NamedTuple):
    """A call that the pickle asks for, as inert data."""

    function: Any
    arguments: Any


def literal(text: bytes) -> Any:
    """The lists, tuples, dicts and scalars in a pickle of protocol 0. Raises ValueError for any other text."""
    stacks: list[list[Any]] = [[]]  # Each MARK starts a new one.
    memo = {}
    try:
        for opcode, argument, _ in pickletools.genops(text):
            stack = stacks[-1]
            match opcode.name:
                case "NONE" | "INT" | "LONG" | "FLOAT" | "STRING" | "UNICODE" | "GLOBAL":
                    stack.append(argument)
                case "MARK":
                    stacks.append([])
                case "LIST" | "TUPLE" | "DICT":
                    items = {"LIST": list, "TUPLE": tuple, "DICT": dict}[opcode.name](stacks.pop())
                    stacks[-1].append(items)
                case "APPEND":
                    stack[-2].append(stack.pop())
                case "SETITEM":
                    value, key = stack.pop(), stack.pop()
                    if isinstance(key, str):  # Hashing nested tuples could take for ever.
                        stack[-1][key] = value
                case "PUT":
                    memo[argument] = stack[-1]
                case "GET":
                    stack.append(memo[argument])
                case "REDUCE":
                    stack[-2:] = [Reduce(*stack[-2:])]
                case "BUILD":
                    stack.pop()
                case "STOP":
                    break
                case _:
                    raise ValueError(opcode.name)
        return stacks[0][-1]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(error) from None
