"""Pseudo-transient continuation (Kelley and Keyes 1998): implicit Euler steps that grow into Newton's."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Floats

MAX_ITERATIONS = 600
NONLINEARITY = 0.1  # The share by which a step may depart from its linearisation. More could leap into another basin.
SETTLED = 1e-9  # The relative change at which a root is taken.
# Pseudo-time steps, in durations of the experiment. A long one is as good as Newton's.
SHORTEST, FIRST, LONG, LONGEST = 1e-40, 1e-3, 1e15, 1e30

Linearised: TypeAlias = Callable[[Floats], tuple[Floats, Floats]]
"""From points (point, component) to f and its Jacobian."""


def find_roots(system_of: Callable[[np.ndarray], Linearised], x: Floats, duration: float | None) -> Floats:
    """From each `x`, the stable state that dx/dt = f(x) comes to, or NaN. `system_of` serves some of the points.

    Without a `duration`, any root of f, by Newton's method with damping.
    """
    ends, active, step = np.full(x.shape, np.nan), np.arange(len(x)), np.full(len(x), FIRST)
    linearised, unit = system_of(active), np.eye(x.shape[1])
    (f, jacobian), done = linearised(x), np.zeros(len(x), bool)
    for _ in range(MAX_ITERATIONS):
        inertia = 1 / step[:, None, None]
        matrix = unit * inertia / duration - jacobian if duration else -jacobian * (1 + inertia)
        # A step longer than a growing mode's time would lead to the unstable root.
        signs = np.linalg.slogdet(np.nan_to_num(matrix))[0]
        usable = np.isfinite(matrix).all((1, 2)) & (signs > 0 if duration else signs != 0)
        # In units of each component, so that rounding in a large one does not swamp a small one.
        ratios = np.where(x == 0, 1, np.abs(x))
        ratios = ratios[:, None] / ratios[..., None]
        scaled = np.where(usable[:, None, None], matrix * ratios, unit)
        usable &= np.isfinite(np.linalg.slogdet(scaled)[1])
        inverse = np.linalg.inv(np.where(usable[:, None, None], scaled, unit)) / ratios
        change = _times(inverse, f)
        new_f, new_jacobian = linearised(x + change)
        error = np.abs(_times(inverse, new_f - f - _times(jacobian, change)))
        rounding = 1e-14 * _times(np.abs(inverse), _times(np.abs(jacobian), np.abs(x)) + np.abs(f)) + 1e-150
        # Against where it lands, so that a population is not carried through zero.
        excess = (error / (NONLINEARITY * np.abs(x + change) + rounding)).max(1)
        excess = np.where(usable, np.nan_to_num(excess, nan=np.inf), np.inf)
        accepted = (excess <= 1) & ~done
        settled = accepted & (step >= LONG) & (np.abs(change) <= SETTLED * np.abs(x) + rounding).all(1)
        found = settled
        if duration and settled.any():
            found = settled & is_stable(np.where(settled[:, None, None], jacobian, 0))
        ends[active[found]] = np.where(np.abs(x + change) > 10 * rounding, x + change, 0)[found]
        x, f = np.where(accepted[:, None], x + change, x), np.where(accepted[:, None], new_f, f)
        jacobian = np.where(accepted[:, None, None], new_jacobian, jacobian)
        step = np.minimum(step * np.clip(0.8 / np.sqrt(excess), 0.3, np.where(excess < 1e-4, 30, 3)), LONGEST)
        done |= settled | (step < SHORTEST) | ~(np.abs(x) < 1e100).all(1) | ~np.isfinite(f).all(1)
        if done.all():
            break
        if done.mean() > 0.3:
            active, step = active[~done], step[~done]
            x, f, jacobian, done = x[~done], f[~done], jacobian[~done], done[~done]
            linearised = system_of(active)
    return ends


def is_stable(jacobian: Floats) -> np.ndarray:
    """Linear stability: no small disturbance grows. One that only circles, as without friction, is allowed."""
    jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0)
    rates = jacobian[..., 0] if jacobian.shape[-1] == 1 else np.linalg.eigvals(jacobian)
    return rates.real.max(-1) <= 1e-10 * np.abs(rates).max(-1)


def _times(matrix: Floats, vector: Floats) -> Floats:
    return np.vecdot(matrix, vector[..., None, :])
