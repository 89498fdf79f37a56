"""Ahead-of-time JAX compilation, cached on disk, so that new data of the same shape compile nothing. It imports JAX."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import Var
from platformdirs import user_cache_path

from retrodict.language.arrays import Array
from retrodict.runtime.devices import Gpu, jax_on
from retrodict.runtime.threads import interruptible_pool

# Halves the time to compile a sampler for the CPU, and the result runs as fast. Later JAX refuses the option.
_OPTIONS: dict[str, str | bool] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_SETTINGS_LOCK = threading.Lock()


class Traced:
    """Closure conversion, with the work on the constants alone hoisted out for a sampler's loop to reuse.

    `jax.closure_convert` leaves concrete arrays in the program, so each new table would be compiled anew. Without the
    hoisting, of log factorials or a field's sines, say, a leapfrog step takes about 1.5 times as long on a CPU.
    """

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        closed = jax.make_jaxpr(function)(*example)
        self.constants = jax.device_put([x if _is_key(x) else np.asarray(x) for x in closed.consts])
        jaxpr, known, hoisted, body = closed.jaxpr, set(closed.jaxpr.constvars), [], []
        for eqn in jaxpr.eqns:
            inputs = [x for x in eqn.invars if isinstance(x, Var)]
            # What is made from numbers alone, such as an array of zeros, is better left for the compiler to fold in.
            if inputs and known.issuperset(inputs) and not eqn.effects:
                hoisted.append(eqn)
                known.update(eqn.outvars)
            else:
                body.append(eqn)
        used = [x for x in (*(x for eqn in body for x in eqn.invars), *jaxpr.outvars) if isinstance(x, Var)]
        boundary = [x for x in dict.fromkeys(used) if x in known]
        nameless = jaxpr.debug_info.with_unknown_names()
        self._hoisted = jaxpr.replace(invars=[], outvars=boundary, eqns=hoisted, effects=set(), debug_info=nameless)
        self._body = jaxpr.replace(constvars=boundary, eqns=body)

    def given(self, constants: Sequence[Array]) -> Callable[..., list[Array]]:
        """The function, with its results flattened. What depends on the constants alone is computed here, once."""
        prepared = jax.core.eval_jaxpr(self._hoisted, constants)
        return lambda *args: jax.core.eval_jaxpr(self._body, prepared, *jax.tree.leaves(args))


def _is_key(constant: Any) -> bool:
    """A user's function may hold a random key, which NumPy cannot."""
    return isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)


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


def cache_folder() -> Path | None:
    """The user's own, since the cache holds machine code. RETRODICT_CACHE names another folder, or is "off"."""
    choice = os.environ.get("RETRODICT_CACHE")
    if choice == "off":
        return None
    return Path(choice).expanduser() if choice else user_cache_path("retrodict")


def compile_cached(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """In another thread, since it can take many seconds and Ctrl-C should not wait for it."""
    with interruptible_pool(1) as pool:
        return pool.submit(_compile, lowered).result()


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """JAX writes entries in place, so a killed fit can leave half of one, which JAX itself would never replace."""
    if (folder := cache_folder()) and os.access(folder, os.W_OK):
        # An error that is not the cache's comes again below.
        with suppress(Exception), jax.enable_x64(True), _cache_in(folder, strict=True):
            return lowered.compile(_OPTIONS)
        _remove_truncated(folder)
    with jax.enable_x64(True), _cache_in(folder, strict=False):
        return lowered.compile(_OPTIONS)


def _remove_truncated(folder: Path) -> None:
    """All entries are tried, since JAX does not say which it read."""
    from jax._src.compilation_cache import decompress_executable

    for entry in folder.glob("jit_*-cache"):
        with suppress(Exception):  # Each of the compressors that JAX may use has its own.
            if decompress_executable(entry.read_bytes()):
                continue
        with suppress(OSError):
            entry.unlink()


@contextmanager
def _cache_in(folder: Path | None, *, strict: bool) -> Iterator[None]:
    """JAX has only global settings for its cache, so they are borrowed for one compilation and put back."""
    wanted = {
        "jax_compilation_cache_dir": folder and str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        "jax_raise_persistent_cache_errors": strict,
    }
    with _SETTINGS_LOCK:
        before = {name: getattr(jax.config, name) for name in wanted}
        try:
            _configure(wanted)
            yield
        finally:
            _configure(before)


def _configure(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
