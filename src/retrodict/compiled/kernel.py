"""Running generated code: its arguments, and blocks of lanes shared among threads."""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from retrodict.compiled.code import ADDRESS, REAL, REALS, WHOLE, Code, Memory, Module, Value
from retrodict.compiled.host import WIDTH, library

_WORTH_A_THREAD = 1e-3  # Seconds. Shorter work is done by the caller, which cannot see a signal meanwhile.
_MOST_THREADS = 4096  # One is started only when none is idle.
_ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class Threads:
    count: int = 1
    stop: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    """Running code polls it, and returns once it is not zero."""


class Arguments:
    """The table that a module's functions read. It keeps alive the arrays and tables that it points to."""

    def __init__(self, slots: Mapping[str, tuple[int, str]], table: np.ndarray, held: dict[str, Any]) -> None:
        self._slots, self._table, self._held = slots, table, held
        self.address = _address(table)

    def given(self, values: Mapping[str, Any]) -> "Arguments":
        """A copy with these set. Names that the code does not use are ignored."""
        table, held = self._table.copy(), dict(self._held)
        for name, value in values.items():
            index, kind = self._slots.get(name, (0, ""))
            if kind.endswith("*"):
                # An array that the code writes to must already be of this type, or it would write to a copy.
                held[name] = np.ascontiguousarray(value, float if REAL in kind else np.int64)
                table[index] = _address(held[name])
            elif isinstance(value, Arguments) and kind:
                held[name], table[index] = value, value.address
            elif kind:
                (table.view(float) if kind == REAL else table)[index] = value
        return Arguments(self._slots, table, held)


class Kernel:
    """A compiled module."""

    def __init__(self, module: Module) -> None:
        self._library = library(str(module))
        self.address = self._library.address
        blank = Arguments(module.slots, np.zeros(len(module.slots), np.int64), {"": self._library})
        self.arguments = blank.given(module.constants)
        """With only its constants set."""
        self._entry = _ENTRY(self.address("blocks"))

    def run(self, arguments: Arguments, num_blocks: int, work_size: int, seconds: float, threads: Threads) -> None:
        """The body of `each_block`, for every block. `seconds` is a guess at the time that one takes.

        A block's results depend on nothing but its number, so they are the same whichever thread takes it.
        """
        counter = np.zeros(1, np.int64)

        def work() -> None:
            scratch = np.empty((work_size + 1) * WIDTH)
            aligned = -(-_address(scratch) // (8 * WIDTH)) * 8 * WIDTH
            self._entry(arguments.address, aligned, _address(counter), _address(threads.stop), num_blocks)

        if seconds * num_blocks < _WORTH_A_THREAD:
            work()
        else:
            _in_threads(work, min(threads.count, num_blocks), threads.stop)
        if threads.stop[0]:
            raise KeyboardInterrupt


def _in_threads(work: Callable[[], None], count: int, stop: np.ndarray) -> None:
    running = list[Future[None]]()
    try:
        running.extend(_pool(os.getpid()).submit(work) for _ in range(count))
        for each in running:
            each.result()
    except BaseException:
        stop[0] = 1
        wait(running)
        stop[0] = 0  # They have ended, and the caller may go on to other work.
        raise


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting threads takes as long as a small batch does, so they are kept. A forked process has none of them."""
    return ThreadPoolExecutor(_MOST_THREADS)


class Block:
    """What the body of a kernel has: the number of its block, and scratch memory of its thread's own."""

    def __init__(self, code: Code, number: Value) -> None:
        self.code, self.number, self.work = code, number, Memory(code.parameters[0], REALS)

    def may_go_on(self) -> Value:
        """A long loop should test it."""
        return self.code.emit(WHOLE, f"load volatile i64, {self.code.parameters[2]}").equals(0)


@contextmanager
def each_block(module: Module) -> Iterator[Block]:
    """Write the function that `Kernel.run` calls. Each thread takes the next block that is not yet begun."""
    with module.function("blocks", ADDRESS, ADDRESS, ADDRESS, WHOLE) as code, code.repeat() as go_on_if:
        _, counter, _, count = code.parameters
        block = Block(code, code.emit(WHOLE, f"atomicrmw add {counter}, i64 1 monotonic"))
        go_on_if((block.number < count) & block.may_go_on())
        yield block


def _address(array: np.ndarray) -> int:
    """`array.ctypes` takes several times as long, which shows in a sampler's loop."""
    if array.size and array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data
