"""Tracing a function so that its data are arguments, and new data of the same shape give the same program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from retrodict.language.arrays import Array


class Traced:
    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        closed = jax.make_jaxpr(function)(*example)
        self.constants = jax.device_put([x if _is_key(x) else np.asarray(x) for x in closed.consts])
        whole, known, early, late = closed.jaxpr, set(closed.jaxpr.constvars), [], []
        for step in whole.eqns:
            inputs = [x for x in step.invars if isinstance(x, Var)]
            # What is made from numbers alone, such as an array of zeros, is better left for the compiler to fold in.
            if inputs and known.issuperset(inputs) and not step.effects:
                early.append(step)
                known.update(step.outvars)
            else:
                late.append(step)
        used = [x for x in (*(x for step in late for x in step.invars), *whole.outvars) if isinstance(x, Var)]
        handed = [x for x in dict.fromkeys(used) if x in known]
        nameless = whole.debug_info.with_unknown_names()
        self._early = whole.replace(invars=[], outvars=handed, eqns=early, effects=set(), debug_info=nameless)
        self._late = whole.replace(constvars=handed, eqns=late)

    def given(self, constants: Sequence[Array]) -> Callable[..., list[Array]]:
        """The function, with its results flattened. What depends on the constants alone is computed here, once."""
        prepared = jax.core.eval_jaxpr(self._early, constants)
        return lambda *args: jax.core.eval_jaxpr(self._late, prepared, *jax.tree.leaves(args))


def _is_key(constant: Any) -> bool:
    """A user's function may hold a random key, which NumPy cannot."""
    return isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
