"""The two array namespaces, so that each formula is written once for NumPy and for JAX."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array, or a JAX array when `xp` is `jax.numpy`."""
Floats: TypeAlias = NDArray[np.float64]
Namespace: TypeAlias = Any
"""`numpy` or `jax.numpy`; always called `xp`."""
