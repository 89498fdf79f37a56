"""A function of arrays as a compiled program."""

from collections.abc import Callable
from typing import Any

import jax

from retrodict.language.arrays import Array
from retrodict.runtime.devices import Gpu, jax_on
from retrodict.runtime.xla.cache import compile_cached
from retrodict.runtime.xla.tracing import Traced


class Compiled:
    """For arguments shaped like `example`. Its results come as a flat list, and stay on the device until read."""

    def __init__(self, function: Callable[..., Any], *example: Any, gpu: Gpu) -> None:
        with jax_on(gpu):
            traced = Traced(function, *example)
            program = jax.jit(lambda constants, *arguments: traced.given(constants)(*arguments))
            self._program, self._constants = compile_cached(program.lower(traced.constants, *example)), traced.constants

    def __call__(self, *arguments: Any) -> list[Array]:
        with jax.enable_x64(True):
            return self._program(self._constants, *arguments)
