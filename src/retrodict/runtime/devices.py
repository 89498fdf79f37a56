"""Whether a piece of work goes to a GPU."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeAlias

from retrodict.errors import ProblemError
from retrodict.extras import is_installed

Gpu: TypeAlias = Any
"""A JAX device, or None for the CPU."""
SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""For the environment of workers, each of which would otherwise claim three quarters of the GPU's memory."""


def gpu_for(is_large: bool) -> Gpu:
    """Small work stays on the CPU, since each call to a GPU has a fixed cost. RETRODICT_DEVICE overrules that."""
    choice = os.environ.get("RETRODICT_DEVICE", "").lower() or "auto"
    if choice not in ("auto", "cpu", "gpu"):
        raise ProblemError(f"RETRODICT_DEVICE is {choice!r}. Set it to auto, cpu or gpu.")
    if choice == "cpu" or (choice == "auto" and not is_large):
        return None
    if (gpu := find_gpu()) is None and choice == "gpu":
        raise ProblemError("RETRODICT_DEVICE is gpu, but JAX has none. Install JAX's build for your GPU, or unset it.")
    return gpu


@cache
def find_gpu() -> Gpu:
    # JAX reaches a GPU through a plug-in, and without one there is no need to wait for its import.
    if not (("jax" in sys.modules or importlib.util.find_spec("jax_plugins")) and is_installed("jax")):
        return None
    import jax

    return jax.local_devices()[0] if jax.default_backend() == "gpu" else None


@contextmanager
def jax_on(gpu: Gpu) -> Iterator[None]:
    """JAX with 64-bit floats on that device, in this thread alone."""
    import jax

    device = gpu
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        device = gpu or jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield
