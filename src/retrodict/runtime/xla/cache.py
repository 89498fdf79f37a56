"""Compiling through a cache on disk, so that a second fit of the same shape compiles nothing."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from platformdirs import user_cache_path

# Halves the time to compile a sampler for the CPU, and the result runs as fast. Later JAX refuses the option.
_OPTIONS: dict[str, str | bool] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_SETTINGS_LOCK = threading.Lock()


def cache_folder() -> Path | None:
    """The user's own, since the cache holds machine code. RETRODICT_CACHE names another folder, or is "off"."""
    choice = os.environ.get("RETRODICT_CACHE")
    if choice == "off":
        return None
    return Path(choice).expanduser() if choice else user_cache_path("retrodict")


def compile_cached(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """JAX writes entries in place, so a killed fit can leave half of one, which JAX itself would never replace."""
    if (folder := cache_folder()) and os.access(folder, os.W_OK):
        # An error that is not the cache's comes again below.
        with suppress(Exception), _cache_in(folder, strict=True):
            return lowered.compile(_OPTIONS)
        _remove_truncated(folder)
    with _cache_in(folder, strict=False):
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
