"""The two array namespaces, so that each formula is written once for NumPy and for JAX."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array, or a JAX array when `xp` is `jax.numpy`."""
Floats: TypeAlias = NDArray[np.float64]
Namespace: TypeAlias = Any
"""`numpy`, `jax.numpy` or `symbolic.SYMBOLIC`; always called `xp`."""


@cache
def special(xp: Namespace) -> Any:
    """`scipy.special`, or its differentiable twin. Imported on first use, because start-up time counts."""
    if xp is np:
        import scipy.special

        return scipy.special
    if hasattr(xp, "special"):
        return xp.special
    from retrodict.language.traced_special import TracedSpecial

    return TracedSpecial()
