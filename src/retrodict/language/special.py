"""Special functions for either array namespace."""

from functools import cache
from typing import Any

import numpy as np

from retrodict.language.arrays import Namespace


@cache
def special(xp: Namespace) -> Any:
    """`scipy.special`, or its differentiable twin. Imported on first use, because start-up time counts."""
    if xp is np:
        import scipy.special

        return scipy.special
    from retrodict.language.traced_special import TracedSpecial

    return TracedSpecial()
