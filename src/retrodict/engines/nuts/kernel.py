"""The one compiled program: a short run of NumPyro's NUTS transitions, or of plain HMC where no tree would turn."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from numpy.random import Generator
from numpyro.infer.hmc_util import IntegratorState, build_tree

from retrodict.engines.nuts.metric import Metric
from retrodict.inference.parts import Gradient
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.differences import central_jacobian, stencil
from retrodict.runtime.compilation import Traced, compile_cached
from retrodict.runtime.devices import Gpu, jax_on

MAX_DEPTH = 10  # As in Stan.
RUN_LENGTH = 25
"""The most transitions in one call. Short runs keep Ctrl-C and the progress bar prompt."""
_DIFFERENCE = 1e-4  # In posterior sds.
_UNKNOWN = 1e300
"""The potential of a point not yet evaluated: any real one is preferred to it."""
_DIVERGENCE = 1000.0  # The error in energy at which NumPyro and Stan stop.
LogDensity: TypeAlias = Callable[[Array, Any], Array]


class Tuning(NamedTuple):
    metric: Metric
    centring: Any
    """The further argument of the log density, as arrays."""
    acceptance: float
    depth: float
    """The base-2 log of the most leapfrog steps."""


class Trace(NamedTuple):
    """A row for each transition."""

    positions: Array
    gradients: Array
    log_steps: Array
    """The log step size after each transition's adaptation."""
    num_leapfrogs: Array
    diverged: Array
    ends: Array
    """Both ends of each trajectory, one of which is where it diverged if it did."""


class Transition(NamedTuple):
    state: IntegratorState
    acceptance: Array
    """The mean over the trajectory's points."""
    num_leapfrogs: Array
    diverged: Array
    ends: Array


Leapfrog: TypeAlias = Callable[[Array, Array, IntegratorState], IntegratorState]
Proposal: TypeAlias = Callable[[Leapfrog, IntegratorState, Array, Array, Array], Transition]
"""From the integrator, the start, the step size, the tree depth and a random key."""


def by_tree(leapfrog: Leapfrog, start: IntegratorState, step: Array, depth: Array, key: Array) -> Transition:
    depths = (jnp.asarray(depth, int), MAX_DEPTH)
    tree = build_tree(leapfrog, _kinetic, start, np.ones(len(start.z)), step, key, max_tree_depth=depths)
    state = IntegratorState(tree.z_proposal, start.r, tree.z_proposal_pe, tree.z_proposal_grad)
    acceptance, ends = tree.sum_accept_probs / tree.num_proposals, jnp.stack([tree.z_left, tree.z_right])
    return Transition(state, acceptance, tree.num_proposals, tree.diverging, ends)


def by_fixed_path(leapfrog: Leapfrog, start: IntegratorState, step: Array, depth: Array, key: Array) -> Transition:
    """HMC with a jittered length (Neal 2011). A full tree's draw lies on average half of its length from the start."""
    jitter, threshold = jax.random.uniform(key, (2,))
    length = jnp.floor(2.0**depth * (0.25 + jitter / 2)).clip(1)
    energy = start.potential_energy + _kinetic(None, start.r)

    def advance(carried: tuple[Array, ...]) -> tuple[Array, ...]:
        state, _, total, count = carried
        state = leapfrog(step, None, state)
        error = jnp.nan_to_num(state.potential_energy + _kinetic(None, state.r) - energy, nan=np.inf)
        return state, error, total + jnp.exp(jnp.minimum(-error, 0)), count + 1

    def goes_on(carried: tuple[Array, ...]) -> Array:
        return (carried[3] < length) & (carried[1] < _DIVERGENCE)

    end, error, total, count = jax.lax.while_loop(goes_on, advance, (start, 0.0, 0.0, 0))
    state = jax.tree.map(lambda new, old: jnp.where(jnp.log(threshold) < -error, new, old), end, start)
    return Transition(state, total / count, count, error >= _DIVERGENCE, jnp.stack([start.z, end.z]))


class Kernel:
    """Compiles once, for any number of threads. The density's constants, such as readings, become arguments."""

    def __init__(
        self,
        log_density: LogDensity,
        position: Floats,
        tuning: Tuning,
        by_differences: bool,
        gpu: Gpu,
        proposal: Proposal,
    ) -> None:
        differentiate = _with_differences if by_differences else jax.value_and_grad
        with jax_on(gpu):
            traced = Traced(differentiate(_potential(log_density)), position, position, tuning.metric, tuning.centring)
            self._constants = traced.constants

            def run(constants: list[Array], *args: Any) -> Trace:
                return _run(traced.given(constants), proposal, *args)

            example = _arguments(position, 0.0, tuning, np.zeros(1), np.random.default_rng(0))
            self._run = compile_cached(jax.jit(run).lower(self._constants, *example))

    def __call__(self, position: Floats, log_step: float, tuning: Tuning, gains: Floats, rng: Generator) -> Trace:
        """One transition for each gain. After it the log step moves by the gain times the error in acceptance."""
        with jax.enable_x64(True):
            found = self._run(self._constants, *_arguments(position, log_step, tuning, gains, rng))
            trace = Trace(*(np.asarray(part)[: len(gains)].copy() for part in found))
        return trace._replace(
            positions=position + tuning.metric.unwhiten(trace.positions),
            gradients=tuning.metric.unwhiten_gradients(trace.gradients),
            ends=position + tuning.metric.unwhiten(trace.ends),
        )


def differentiable(gradient: Gradient) -> Callable[[Array], Array]:
    """The log likelihood as JAX can differentiate it, whoever supplies the gradient."""

    # Written in place, since on XLA's own threads JAX would round a returned value to 32 bits.
    def fill(_: object, out: tuple[Array, Array], z: Array) -> None:
        np.asarray(out[0])[...], np.asarray(out[1])[...] = gradient.function(np.asarray(z).copy())

    def both(z: Array) -> tuple[Array, Array]:
        if gradient.is_traceable:
            return gradient.function(z)
        shapes = jax.ShapeDtypeStruct((), z.dtype), jax.ShapeDtypeStruct(z.shape, z.dtype)
        return buffer_callback(fill, shapes, vmap_method="sequential")(z)

    function = jax.custom_vjp(lambda z: both(z)[0])
    function.defvjp(both, lambda gradient, cotangent: (cotangent * gradient,))
    return function


def _potential(log_density: LogDensity) -> Callable[..., Array]:
    return lambda x, origin, metric, centring: -log_density(origin + metric.unwhiten(x, jnp), centring)


def _with_differences(potential: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """For gradients that JAX makes NaN. Draws are accepted on exact values, so an inexact one costs only time."""

    def with_gradient(x: Array, *rest: Any) -> tuple[Array, Array]:
        values = jax.lax.map(lambda step: potential(x + step, *rest), _DIFFERENCE * stencil(len(x), False))
        return values[0], jnp.nan_to_num(central_jacobian(values[:, None], _DIFFERENCE)[:, 0], posinf=0.0, neginf=0.0)

    return with_gradient


def _arguments(position: Floats, log_step: float, tuning: Tuning, gains: Floats, rng: Generator) -> tuple[Any, ...]:
    momenta, padded = np.zeros((RUN_LENGTH, len(position))), np.zeros(RUN_LENGTH)
    momenta[: len(gains)], padded[: len(gains)] = rng.standard_normal((len(gains), len(position))), gains
    keys = rng.integers(2**32, size=(RUN_LENGTH, 2), dtype=np.uint32)
    return position, np.float64(log_step), tuning, len(gains), padded, momenta, keys


def _run(
    potential_and_gradient: Callable[..., list[Array]],
    proposal: Proposal,
    origin: Array,
    log_step: Array,
    tuning: Tuning,
    count: Array,
    gains: Array,
    momenta: Array,
    keys: Array,
) -> Trace:
    """Positions and gradients are in whitened coordinates, in which the run starts at zero and the mass is one."""

    def leapfrog(step: Array, _: Array, state: IntegratorState) -> IntegratorState:
        halfway = state[1] - step / 2 * state[3]
        x = state[0] + step * halfway
        potential, gradient = potential_and_gradient(x, origin, tuning.metric, tuning.centring)
        return IntegratorState(x, halfway - step / 2 * gradient, potential, gradient)

    def transition(turn: Array, carried: tuple[IntegratorState, Array, Trace]) -> tuple[IntegratorState, Array, Trace]:
        state, log_step, trace = carried
        # Turn 0 is one leapfrog step of length zero. It evaluates the start, so that the density is compiled only once.
        i, live = jnp.maximum(turn - 1, 0), turn > 0
        key = jax.random.wrap_key_data(keys[i], impl="threefry2x32")
        step, depth = live * jnp.exp(log_step), jnp.where(live, tuning.depth, 1)
        state, acceptance, *rest = proposal(leapfrog, state._replace(r=momenta[i]), step, depth, key)
        log_step += live * gains[i] * (acceptance - tuning.acceptance)
        row = (state.z, jnp.where(state.potential_energy < _UNKNOWN, -state.z_grad, np.nan), log_step, *rest)
        return state, log_step, Trace(*(part.at[i].set(new) for part, new in zip(trace, row, strict=True)))

    rows = jnp.zeros_like(momenta)
    blank = Trace(rows, rows, gains, gains, jnp.zeros(RUN_LENGTH, bool), jnp.stack([rows, rows], axis=1))
    start = IntegratorState(rows[0], rows[0], jnp.float64(_UNKNOWN), rows[0])
    return jax.lax.fori_loop(0, count + 1, transition, (start, log_step, blank))[2]


def _kinetic(_: Array, momentum: Array) -> Array:
    return jnp.sum(momentum * momentum) / 2
