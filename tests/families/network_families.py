"""Families for the B-PINN: oscillations that a coarse network would lose, and flows whose pressure nothing observes."""

import numpy as np
from families import Case, _log_uniform, _simulated
from numpy import cos, pi, sin
from quadrature import Separable, loguniform, uniform


def _frequencies(rng):
    span, highest = _log_uniform(rng, 8, 50), _log_uniform(rng, 4, 14)
    t = np.sort(rng.uniform(0, span, rng.integers(25, 80)))
    axis = (uniform if rng.random() < 0.5 else loguniform)(0.5, highest, np.arange(0.5, highest, 0.3 / span))
    return t, {"t": [0, span]}, axis, rng.uniform(0.8, 0.95 * highest)


def open_oscillator(rng):
    """No initial condition. The amplitudes get a prior of the readings' own size, as the network gives them."""
    t, domain, axis, w = _frequencies(rng)
    phase, is_noise_known = rng.uniform(0, 2 * pi), rng.random() < 0.5
    truth = {"w": w, "_a": cos(phase), "_b": sin(phase)}
    coefficients, sd = dict.fromkeys(["_a", "_b"], (0, 1)), _log_uniform(rng, 0.03, 0.4)
    separable = _simulated(
        rng, {"w": axis}, coefficients, lambda w: [sin(w * t), cos(w * t)], truth, sd, is_noise_known
    )
    return Case(separable, "u", {"t": t}, {"domain": domain, "states": ["u"], "equations": ["d(u, t, t) + w^2*u = 0"]})


def plucked_oscillator(rng):
    """Every condition is known, and the velocity is a state that nothing observes."""
    t, domain, axis, w = _frequencies(rng)
    decay = _log_uniform(rng, 0.3, 2) / domain["t"][1]
    equations = [f"d(u, t) = w*v - {decay}*u", f"d(v, t) = -w*u - {decay}*v", "u = first at t = 0", "v = 0 at t = 0"]
    truth, sd = {"w": w, "first": 1}, _log_uniform(rng, 0.03, 0.3)
    separable = _simulated(
        rng, {"w": axis}, {"first": (1, 0.3)}, lambda w: [np.exp(-decay * t) * cos(w * t)], truth, sd
    )
    return Case(
        separable, "u", {"t": t}, {"domain": domain, "states": ["u", "v"], "equations": equations, "method": "pinn"}
    )


def _doppler(rng):
    """Each reading is of the velocity along its own beam."""
    count = rng.integers(60, 250)
    return {"x": rng.random(count), "z": rng.random(count), "beam": rng.uniform(0, 2 * pi, count)}


def _flow(rng, at, velocity, equations):
    def columns(nu):
        u, v = velocity(nu, at["x"], at["z"])
        return [cos(at["beam"]) * u + sin(at["beam"]) * v]

    exact = columns(_log_uniform(rng, 0.01, 0.3))[0]
    sd = float(f"{exact.std() * _log_uniform(rng, 0.02, 0.3):.3g}")
    separable = Separable({"nu": loguniform(0.003, 1, 200)}, {"_one": (1, 1e-9)}, columns, rng.normal(exact, sd), sd)
    model = {"domain": {"x": [0, 1], "z": [0, 1]}, "states": ["u", "v", "p"], "equations": equations, "method": "pinn"}
    return Case(separable, "cos(beam)*u + sin(beam)*v", at, model)


def any_viscosity(rng):
    """Poiseuille, Couette, stagnation or rigid flow. The pressure makes up for any viscosity, so it keeps its prior."""
    kind, speed = rng.integers(4), _log_uniform(rng, 0.2, 2)

    def velocity(nu, x, z):
        u, v = [(4 * z * (1 - z), 0), (z, 0), (x - 0.5, -z), (0.5 - z, x - 0.5)][kind]
        return speed * u + 0 * nu, speed * v

    equations = [
        f"u*d({w}, x) + v*d({w}, z) + d(p, {axis}) = nu*(d({w}, x, x) + d({w}, z, z))" for w, axis in ("ux", "vz")
    ]
    return _flow(rng, _doppler(rng), velocity, [*equations, "d(u, x) + d(v, z) = 0"])


def stirred_cell(rng):
    """Stokes flow in a box with slippery walls. The pressure balances a part of the force, which may be most of it."""
    push = _log_uniform(rng, 0.1, 30)
    equations = [
        f"d(p, x) = nu*(d(u, x, x) + d(u, z, z)) + sin(pi*x)*cos(pi*z) + {push}*z",
        f"d(p, z) = nu*(d(v, x, x) + d(v, z, z)) - cos(pi*x)*sin(pi*z) + {push}*x",
        "d(u, x) + d(v, z) = 0",
        *(f"{line} at x = {end}" for line in ("u = 0", "d(v, x) = 0") for end in (0, 1)),
        *(f"{line} at z = {end}" for line in ("v = 0", "d(u, z) = 0") for end in (0, 1)),
    ]

    def velocity(nu, x, z):
        return sin(pi * x) * cos(pi * z) / (2 * pi**2 * nu), -cos(pi * x) * sin(pi * z) / (2 * pi**2 * nu)

    return _flow(rng, _doppler(rng), velocity, equations)


FAMILIES = {each.__name__: each for each in (open_oscillator, plucked_oscillator, any_viscosity, stirred_cell)}
UNSETTLED = {"any_viscosity"}
"""Families whose readings say nothing, where "not converged" is as good an answer as the prior."""
