"""A builder of LLVM assembly, in which arithmetic on values writes instructions.

Only numbers and fixed words are ever written, so nothing that a user typed can reach the code.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from retrodict.compiled.host import WIDTH
from retrodict.language.arrays import Floats

REAL, WHOLE, FLAG, ADDRESS = "double", "i64", "i1", "ptr"
REALS, WHOLES, MASK = (f"<{WIDTH} x {kind}>" for kind in (REAL, WHOLE, FLAG))
"""One in each lane."""
_IN_LANES = {REAL: REALS, WHOLE: WHOLES, FLAG: MASK}
_OF_LANE = {lanes: kind for kind, lanes in _IN_LANES.items()}

Operand: TypeAlias = "Value | float"


def _operator(on_reals: str, on_wholes: str, is_reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = self.code.alike(other, self) if is_reflected else self.code.alike(self, other)
        name = on_reals if a.kind in (REAL, REALS) else on_wholes
        kind = (MASK if a.kind in _OF_LANE else FLAG) if "cmp" in name else a.kind
        return self.code.emit(kind, f"{name} {a}, {b.text}")

    return apply


class Value:
    """A number or a truth value, or one for each lane. A single one is spread over the lanes where they meet."""

    __slots__ = ("code", "kind", "text")

    def __init__(self, code: "Code", kind: str, text: str) -> None:
        self.code, self.kind, self.text = code, kind, text

    def __str__(self) -> str:
        return f"{self.kind} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the code runs. Use Code.when or Value.choose.")

    __add__ = __radd__ = _operator("fadd contract", "add")
    __mul__ = __rmul__ = _operator("fmul contract", "mul")
    __sub__, __rsub__ = _operator("fsub contract", "sub"), _operator("fsub contract", "sub", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __floordiv__, __mod__ = _operator("", "sdiv"), _operator("frem", "srem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Value":
        return self.code.emit(self.kind, f"fneg {self}")

    def __invert__(self) -> "Value":
        return self ^ True

    def __abs__(self) -> "Value":
        return self.apply("fabs")

    def __getitem__(self, lane: Operand) -> "Value":
        return self.code.emit(_OF_LANE[self.kind], f"extractelement {self}, {self.code.cast(lane, WHOLE)}")

    def with_lane(self, lane: Operand, value: "Value") -> "Value":
        return self.code.emit(self.kind, f"insertelement {self}, {value}, {self.code.cast(lane, WHOLE)}")

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        """One of LLVM's functions of reals, such as "sqrt"."""
        args = [self.code.cast(each, REALS) for each in (self, *others)]
        return self.code.call(f"llvm.{intrinsic}.v{WIDTH}f64", args, REALS)

    def choose(self, chosen: Operand, other: Operand) -> "Value":
        """`where`, with this as the condition. Two plain numbers are taken as reals."""
        kinds = [each.kind for each in (chosen, other) if isinstance(each, Value)] or [REAL]
        kind = max(kinds, key=len) if self.kind == FLAG else _IN_LANES.get(kinds[0], kinds[0])
        return self.code.emit(kind, f"select {self}, {self.code.cast(chosen, kind)}, {self.code.cast(other, kind)}")

    def at_least(self, least: Operand) -> "Value":
        """A NaN here stays, and one in `least` is ignored."""
        return (self < least).choose(least, self)

    def at_most(self, most: Operand) -> "Value":
        return (self > most).choose(most, self)

    def is_finite(self) -> "Value":
        return abs(self) < float("inf")

    def any(self) -> "Value":
        return self.convert("bitcast", f"i{WIDTH}").differs(0)

    def sum(self) -> "Value":
        """Over the lanes, in order."""
        return self.code.call(f"llvm.vector.reduce.fadd.v{WIDTH}f64", [self.code.cast(0.0, REAL), self], REAL)

    def convert(self, instruction: str, kind: str) -> "Value":
        return self.code.emit(kind, f"{instruction} {self} to {kind}")


class Memory:
    """An array that the code indexes. Adding to it moves its start."""

    def __init__(self, address: Value, kind: str) -> None:
        self.code, self.address, self.kind = address.code, address, kind

    def __add__(self, offset: Operand) -> "Memory":
        if isinstance(offset, int) and not offset:
            return self
        moved = f"getelementptr {self.kind}, {self.address}, {self.code.cast(offset, WHOLE)}"
        return Memory(self.code.emit(ADDRESS, moved), self.kind)

    def __getitem__(self, index: Operand) -> Value:
        """With an index for each lane, it gathers."""
        if isinstance(index, Value) and index.kind == WHOLES:
            return self.code.lanes([self[index[lane]] for lane in range(WIDTH)])
        return self.code.emit(self.kind, f"load {self.kind}, {(self + index).address}{self._alignment}")

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.code.do(f"store {self.code.cast(value, self.kind)}, {(self + index).address}{self._alignment}")

    def viewed_as(self, kind: str) -> "Memory":
        return Memory(self.address, kind)

    @property
    def _alignment(self) -> str:
        return "" if self.kind in (FLAG, MASK) else ", align 8"


class Variable(Memory):
    """A value that changes in a loop or a branch."""

    @property
    def value(self) -> Value:
        return self[0]

    @value.setter
    def value(self, new: Operand) -> None:
        self[0] = new

    def update(self, where: Value, new: Operand) -> None:
        self.value = where.choose(new, self.value)


class Code:
    """The body of one function. Its first parameter is the table of its module's arguments."""

    def __init__(self, module: "Module", kinds: Sequence[str]) -> None:
        self.module, self._entry, self._body, self._count = module, list[str](), list[str](), itertools.count()
        self.table, *self.parameters = (Value(self, kind, f"%p{i}") for i, kind in enumerate([ADDRESS, *kinds]))

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, kind: str, instruction: str) -> Value:
        name = f"%v{next(self._count)}"
        self._body.append(f"{name} = {instruction}")
        return Value(self, kind, name)

    def cast(self, value: Operand, kind: str) -> Value:
        """A number as a constant of that kind, or a single value in every lane."""
        if not isinstance(value, Value):
            single = _OF_LANE.get(kind, kind)
            text = f"0x{struct.pack('>d', value).hex()}" if single == REAL else str(int(value))
            return Value(self, kind, text if single == kind else f"splat ({single} {text})")
        if value.kind == kind:
            return value
        first = Value(self, kind, "poison").with_lane(0, value)
        return self.emit(kind, f"shufflevector {first}, {kind} poison, <{WIDTH} x i32> zeroinitializer")

    def alike(self, a: Operand, b: Operand) -> tuple[Value, Value]:
        kind = max((each.kind for each in (a, b) if isinstance(each, Value)), key=len)
        return self.cast(a, kind), self.cast(b, kind)

    def lanes(self, singles: Sequence[Value]) -> Value:
        joined = Value(self, _IN_LANES[singles[0].kind], "poison")
        for lane, single in enumerate(singles):
            joined = joined.with_lane(lane, single)
        return joined

    def variable(self, first: Operand, kind: str = REALS) -> Variable:
        address = Value(self, ADDRESS, f"%v{next(self._count)}")
        self._entry.append(f"{address.text} = alloca {kind}")
        variable = Variable(address, kind)
        variable.value = first
        return variable

    def argument(self, name: str, kind: str = WHOLE) -> Value:
        """A single number or an address, given by name when the code is run."""
        return self._slot(name, kind, kind)

    def array(self, name: str, kind: str = REAL) -> Memory:
        """An argument that is an array."""
        return Memory(self._slot(name, f"{kind}*", ADDRESS), kind)

    def constant(self, name: str, table: Floats) -> Memory:
        """An array that comes with the code, so that no caller need give it."""
        self.module.constants[name] = table
        return self.array(name)

    def _slot(self, name: str, declared: str, kind: str) -> Value:
        index = self.module.slots.setdefault(name, (len(self.module.slots), declared))[0]
        return self.emit(kind, f"load {kind}, {(Memory(self.table, WHOLE) + index).address}, !invariant.load !{{}}")

    def call(self, function: "str | Value", args: Sequence[Value], kind: str = "void") -> Value:
        """Of a function at an address, in this module, or in the C library."""
        if isinstance(function, str):
            self.module.declarations[function] = f"declare {kind} @{function}({', '.join(a.kind for a in args)})"
        text = f"call {kind} {f'@{function}' if isinstance(function, str) else function.text}"
        text += f"({', '.join(map(str, args))})"
        if kind != "void":
            return self.emit(kind, text)
        self.do(text)
        return Value(self, kind, "")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """For a mask, when it holds in any lane."""
        end = self._label()
        self._go_on_if(condition, end)
        yield
        self._body += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A loop. It yields a function that leaves the loop unless a condition holds, in any lane."""
        start, end = self._label(), self._label()
        self._body += [f"br label %{start}", f"{start}:"]
        yield lambda condition: self._go_on_if(condition, end)
        self._body += [f"br label %{start}", f"{end}:"]

    def range(self, stop: "Value | int", start: "Value | int" = 0, unrolled: int = 1) -> Iterator["Value | int"]:
        """The body of a Python loop over this is written once, in a loop; or outright for up to `unrolled` turns."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= unrolled:
            yield from range(start, stop)
            return
        counter = self.variable(start, WHOLE)
        with self.when(counter.value < stop), self.repeat() as go_on_if:
            yield (index := counter.value)
            counter.value = following = index + 1
            go_on_if(following < stop)

    def _go_on_if(self, condition: Value, otherwise: str) -> None:
        flag, onward = condition.any() if condition.kind == MASK else condition, self._label()
        self._body += [f"br {flag}, label %{onward}, label %{otherwise}", f"{onward}:"]

    def _label(self) -> str:
        return f"b{next(self._count)}"

    def text(self, name: str) -> str:
        parameters = ", ".join(map(str, [self.table, *self.parameters]))
        return "\n".join([f"define void @{name}({parameters}) nounwind {{", *self._entry, *self._body, "ret void }"])


class Module:
    """Functions that share a table of arguments."""

    def __init__(self) -> None:
        self.slots: dict[str, tuple[int, str]] = {}
        """The place and kind of each argument."""
        self.constants: dict[str, Floats] = {}
        self.declarations: dict[str, str] = {}
        self._functions: dict[str, str] = {}

    @contextmanager
    def function(self, name: str, *kinds: str) -> Iterator[Code]:
        code = Code(self, kinds)
        yield code
        self._functions[name] = code.text(name)

    def __str__(self) -> str:
        outside = [text for name, text in self.declarations.items() if name not in self._functions]
        return "\n".join([*outside, *self._functions.values()])


def dot(weights: Sequence[Operand], values: Sequence[Value], start: "Value | None" = None) -> Value:
    """The weighted sum, without the terms whose weight is the number zero."""
    for weight, value in zip(weights, values, strict=True):
        if isinstance(weight, Value) or weight:
            term = value if not isinstance(weight, Value) and weight == 1 else value * weight
            start = term if start is None else start + term
    return values[0].code.cast(0.0, REALS) if start is None else start
