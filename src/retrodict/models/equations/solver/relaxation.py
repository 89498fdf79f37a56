"""Pseudo-transient continuation (Kelley and Keyes 1998): implicit Euler steps that grow into Newton's."""

from collections.abc import Callable

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace

MAX_ITERATIONS = 500
NONLINEARITY = 0.1
"""The share by which a step may miss its own linearisation. Larger steps could leap into another state's basin."""
SETTLED = 1e-9
LONG, LONGEST = 1e3, 1e12
"""Steps, in durations of the experiment: one over which a settled state stays put, and the limit."""


def relax(linearised: Callable[[Floats], tuple[Floats, Floats]], x: Floats, duration: float | None) -> Floats:
    """From each `x` (..., component), the stable state that dx/dt = f(x) comes to, or NaN.

    Without a `duration`, any root of f, by Newton's method with damping.
    """
    unit, (f, jacobian) = np.eye(x.shape[-1]), linearised(x)
    step, done = np.full(x.shape[:-1], 1e-3), np.zeros(x.shape[:-1], bool)
    for _ in range(MAX_ITERATIONS):
        inertia = 1 / step[..., None, None]
        matrix = unit * inertia / duration - jacobian if duration else -jacobian * (1 + inertia)
        # A step longer than a growing mode's time would lead to the unstable root.
        signs = np.linalg.slogdet(np.nan_to_num(matrix))[0]
        usable = np.isfinite(matrix).all((-1, -2)) & (signs > 0 if duration else signs != 0)
        inverse = np.linalg.inv(np.where(usable[..., None, None], matrix, unit))
        change = _times(inverse, f)
        new_f, new_jacobian = linearised(x + change)
        miss = _times(inverse, new_f - f - _times(jacobian, change))
        sizes = np.abs(x) + np.abs(change)
        sizes += 1e-5 * SETTLED * sizes.max(-1, keepdims=True) + 1e-150
        excess = np.where(usable, np.nan_to_num((np.abs(miss) / sizes).max(-1) / NONLINEARITY, nan=np.inf), np.inf)
        accepted = (excess <= 1) & ~done
        rounding = 1e-5 * SETTLED * sizes.max(-1, keepdims=True) + 1e-150
        done |= accepted & (step >= LONG) & (np.abs(change) <= SETTLED * sizes + rounding).all(-1)
        x, f = np.where(accepted[..., None], x + change, x), np.where(accepted[..., None], new_f, f)
        jacobian = np.where(accepted[..., None, None], new_jacobian, jacobian)
        step = np.minimum(step * np.clip(0.8 / np.sqrt(excess), 0.3, 4), LONGEST)
        if (done | (step < 1e-40) | ~(np.abs(x) < 1e100).all(-1) | ~np.isfinite(f).all(-1)).all():
            break
    found = done & is_stable(jacobian) if duration else done
    return np.where(found[..., None], np.where(np.abs(x) < 1e-100, 0, x), np.nan)


def is_stable(jacobian: Array, xp: Namespace = np) -> Array:
    """Whether no small disturbance grows. One that only circles, as without friction, is allowed."""
    if xp is not np:
        from jax.lax import stop_gradient

        jacobian = stop_gradient(jacobian)
    jacobian = xp.nan_to_num(jacobian, posinf=0, neginf=0)
    rates = jacobian[..., 0] if jacobian.shape[-1] == 1 else xp.linalg.eigvals(jacobian)
    return rates.real.max(-1) <= 1e-7 * xp.abs(rates).max(-1)


def _times(matrix: Floats, vector: Floats) -> Floats:
    return np.vecdot(matrix, vector[..., None, :])
