"""A formula's log likelihood for a sampler in JAX: traced if that is quick and right, else compiled and called back."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from retrodict.compiled.kernel import Threads
from retrodict.inference.differentiation import Differentiable
from retrodict.language.algebra import adjoints
from retrodict.language.arrays import Array, Namespace
from retrodict.language.program import Program
from retrodict.language.tree import Apply, Name, is_call, walk
from retrodict.likelihood.likelihood import Likelihood
from retrodict.numerics.points import NUMBERS_IN_MEMORY
from retrodict.priors.prior import Values

_WORTH_A_CALL = 200_000  # Operations in a draw, from which compiled code repays the call from JAX to Python.
_NUM_TRIED = 64


def traced_log_total(likelihood: Likelihood) -> Callable[[Values, Namespace], Array]:
    """Of the values of one draw."""

    def by_jax(values: Values, xp: Namespace) -> Array:
        return likelihood.log_total(values, likelihood.predictions(values, [], 1, xp), xp)

    if likelihood.has_dense_noise:
        return by_jax
    if likelihood.compilable_operations < _WORTH_A_CALL and not _is_singular(likelihood):
        example = likelihood.prior.values(np.zeros((1, likelihood.prior.dimension)))
        if "callback" not in str(jax.make_jaxpr(lambda values: by_jax(values, jnp))(example)):
            return by_jax
    return _called_back(Differentiable(likelihood, lambda values, xp: [], None, Threads()))


def _is_singular(likelihood: Likelihood) -> bool:
    """Whether the chain rule meets NaN or infinity at draws that have a likelihood. JAX's gradient is then NaN."""
    prior, count = likelihood.prior, min(_NUM_TRIED, 1 + NUMBERS_IN_MEMORY // max(8 * likelihood.size, 1))
    values = prior.values(prior.sample(np.random.default_rng(0), count))
    is_possible = np.isfinite(likelihood.log_total(values, likelihood.predictions(values, [], count)))
    for o in likelihood.observations:
        roots = o.spec.arguments.values()
        uses = [node for node in walk(*roots) if isinstance(node, Name | Apply) and node.name in prior.unknowns]
        slopes = [slope for root in roots for slope in adjoints(root, uses).values()]
        factors = [factor for node in walk(*slopes) if is_call(node, "absorbing*") for factor in node.args]
        found = prior.evaluate(Program(factors), values, o.row_set.columns)
        if any((is_possible[:, None] & ~np.isfinite(x)).any() for x in found):
            return True
    return False


def _called_back(function: Differentiable) -> Callable[[Values, Namespace], Array]:
    prior = function.likelihood.prior

    def fill(_: object, out: Array, table: Array) -> None:
        total, derivatives = function.gradient(prior.from_table(np.asarray(table)))
        np.concatenate([total[:, None], prior.as_table(derivatives)], axis=1, out=np.asarray(out))

    def both(table: Array) -> tuple[Array, Array]:
        found = buffer_callback(
            fill, jax.ShapeDtypeStruct((1, 1 + prior.dimension), table.dtype), vmap_method="sequential"
        )(table)
        return found[:, 0], found[:, 1:]

    log_total = jax.custom_vjp(lambda table: both(table)[0])
    log_total.defvjp(both, lambda gradient, cotangent: (cotangent[:, None] * gradient,))
    return lambda values, xp: log_total(prior.as_table(values, xp))
