"""Families of hard but ordinary problems. Each draws its sizes, truth and signal to noise from a generator."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from quadrature import Axis, Separable, halfcauchy, loguniform, uniform


@dataclass(frozen=True)
class Case:
    separable: Separable
    """The problem as the quadrature knows it."""
    curve: str
    conditions: dict[str, np.ndarray]
    model: dict | None = None
    parameters: dict = field(default_factory=dict)
    """Those that the quadrature integrates under another name."""
    is_slow: bool = False

    @property
    def observe(self):
        noise = self.separable.noise
        return f"y ~ normal({self.curve}, {'sigma' if isinstance(noise, Axis) else noise})"


def _log_uniform(rng, low, high):
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


def _simulated(rng, axes, coefficients, columns, truth, sd, is_noise_known=True):
    at_truth = columns(**{name: np.array([[truth[name]]]) for name in axes})
    curve = sum(truth[name] * column for name, column in zip(coefficients, at_truth, strict=True)).ravel()
    noise = sd if is_noise_known else loguniform(0.001, 10, 24)
    return Separable(axes, coefficients, columns, rng.normal(curve, sd), noise)


def _period_axis(rng, shortest, longest, span):
    cuts = 1 / np.arange(1 / longest, 1 / shortest, 0.1 / span)
    return (uniform if rng.random() < 0.3 else loguniform)(shortest, longest, cuts)


def _sinusoid(rng, t, shortest, longest, is_noise_known):
    def columns(P):
        return [np.sin(2 * np.pi * t / P), np.cos(2 * np.pi * t / P), 1]

    phase = rng.uniform(0, 2 * np.pi)
    truth = {"P": _log_uniform(rng, 1.1 * shortest, longest / 2), "a": np.cos(phase), "b": np.sin(phase), "c": 0.5}
    axes = {"P": _period_axis(rng, shortest, longest, np.ptp(t))}
    coefficients = dict.fromkeys("abc", (0, 2))
    separable = _simulated(rng, axes, coefficients, columns, truth, _log_uniform(rng, 0.1, 1), is_noise_known)
    return Case(separable, "a*sin(2*pi*t/P) + b*cos(2*pi*t/P) + c", {"t": t})


def period(rng, is_noise_known=True):
    t = np.sort(rng.uniform(0, _log_uniform(rng, 30, 400), rng.integers(20, 80)))
    return _sinusoid(rng, t, _log_uniform(rng, 0.5, 2), 100, is_noise_known)


def aliases(rng):
    """Readings at nearly the same hour of some nights, so that frequencies one per day apart fit nearly alike."""
    nights = np.sort(rng.choice(rng.integers(60, 150), rng.integers(20, 50), replace=False))
    t = nights + rng.normal(0, _log_uniform(rng, 0.003, 0.05), len(nights))
    return _sinusoid(rng, t, _log_uniform(rng, 0.3, 0.8), 50, rng.random() < 0.5)


def phase(rng):
    """An amplitude of either sign, so that half a turn of the phase gives a mirror mode."""
    t = np.sort(rng.uniform(-1, 1, rng.integers(15, 35))) * _log_uniform(rng, 8, 25)

    def columns(P, phi):
        return [np.sin(2 * np.pi * t / P) * np.cos(phi) + np.cos(2 * np.pi * t / P) * np.sin(phi)]

    axes = {"P": _period_axis(rng, 1, 30, np.ptp(t)), "phi": uniform(0, 6.2832, 24)}
    truth = {"P": _log_uniform(rng, 1.1, 15), "phi": rng.uniform(0, 6.28), "A": 1}
    coefficients = {"A": (float(rng.integers(2)), 1.5)}
    separable = _simulated(rng, axes, coefficients, columns, truth, _log_uniform(rng, 0.1, 0.7))
    return Case(separable, "A*sin(2*pi*t/P + phi)", {"t": t})


def _bell(x, centre, width):
    return np.exp(-(((x - centre) / width) ** 2) / 2)


def _two_peaks(rng, width, second_width):
    x = np.linspace(0, 10, rng.integers(40, 70))

    def columns(m1, m2):
        return [_bell(x, m1, width), _bell(x, m2, second_width)]

    first = rng.uniform(1, 6)
    truth = {"m1": first, "m2": rng.uniform(first + 2 * width, 9), "h1": 1, "h2": rng.uniform(0.4, 1.5)}
    coefficients = {"h1": (1, 0.5), "h2": (round(rng.uniform(0.6, 1), 1), 0.5)}
    axes = dict.fromkeys(("m1", "m2"), uniform(0, 10, int(15 / width)))
    return _simulated(rng, axes, coefficients, columns, truth, _log_uniform(rng, 0.03, 0.2)), {"x": x}


def swapped_peaks(rng):
    """The labels can be swapped, exactly or nearly, and the priors weigh the two ways unequally."""
    width = _log_uniform(rng, 0.15, 0.5)
    second = round(width * rng.choice([1, 1.05]), 4)
    separable, conditions = _two_peaks(rng, width, second)
    return Case(separable, f"h1*exp(-((x - m1)/{width})^2/2) + h2*exp(-((x - m2)/{second})^2/2)", conditions)


def faint_peak(rng):
    """A narrow line near the limit of detection, which competes with bumps in the noise and with no line at all."""
    x = np.linspace(0, 100, rng.integers(150, 400))
    width = round(x[1] * rng.uniform(0.7, 2), 3)

    def columns(centre):
        return [_bell(x, centre, width), 1, x / 100]

    height = 0.1 * rng.uniform(3, 8) / np.sqrt(np.sqrt(np.pi) * width / x[1])
    truth = {"centre": rng.uniform(5, 95), "h": height, "base": 1, "tilt": rng.normal(0, 0.3)}
    coefficients = {"h": (0, 0.5), "base": (0, 2), "tilt": (0, 1)}
    axes = {"centre": uniform(0, 100, int(300 / width))}
    separable = _simulated(rng, axes, coefficients, columns, truth, 0.1, rng.random() < 0.5)
    return Case(separable, f"h*exp(-((x - centre)/{width})^2/2) + base + tilt*x/100", {"x": x})


def exponentials(rng):
    """Sloppy and swappable, with thin arms where one term does the work of both."""
    t = np.geomspace(0.05, 10, rng.integers(12, 30))

    def columns(k1, k2):
        return [np.exp(-k1 * t), np.exp(-k2 * t)]

    slow = _log_uniform(rng, 0.1, 0.8)
    truth = {
        "k1": slow,
        "k2": slow * _log_uniform(rng, 2, 15),
        "a1": rng.uniform(0.4, 1.5),
        "a2": rng.uniform(0.4, 1.5),
    }
    axes = {"k1": loguniform(0.01, 30, 150), "k2": loguniform(0.01, 30, 150)}
    separable = _simulated(rng, axes, {"a1": (1, 1), "a2": (0.5, 1)}, columns, truth, _log_uniform(rng, 0.01, 0.06))
    return Case(separable, "a1*exp(-k1*t) + a2*exp(-k2*t)", {"t": t})


def threshold(rng):
    """A step, whose likelihood is flat between readings, or a hinge."""
    x, is_step = np.sort(rng.uniform(0, 10, rng.integers(20, 150))), rng.random() < 0.5

    def columns(onset):
        return [x > onset if is_step else np.maximum(x - onset, 0) / 3, 1]

    truth = {"onset": rng.uniform(1, 9), "rise": rng.choice([-1, 1]), "base": rng.normal()}
    axes = {"onset": uniform(0, 10, np.r_[x, np.arange(0, 10, 0.25)])}
    coefficients, sd = {"rise": (0, 2), "base": (0, 2)}, _log_uniform(rng, 0.05, 1.2)
    separable = _simulated(rng, axes, coefficients, columns, truth, sd, rng.random() < 0.5)
    return Case(separable, "base + rise*" + ("(x > onset)" if is_step else "max(x - onset, 0)/3"), {"x": x})


def oscillator(rng):
    """An ODE let go from rest, with a prior on its frequency that spans many cycles."""
    t = np.sort(rng.uniform(0, span := _log_uniform(rng, 8, 25), rng.integers(15, 40)))

    def columns(omega, damping):
        ringing = np.sqrt(omega**2 - damping**2)
        return [np.exp(-damping * t) * (np.cos(ringing * t) + damping / ringing * np.sin(ringing * t))]

    fastest = _log_uniform(rng, 8, 25)
    axes = {
        "omega": loguniform(0.5, fastest, np.arange(0.5, fastest, 0.5 / span)),
        "damping": loguniform(0.01, 0.4, 12),
    }
    truth = {"omega": rng.uniform(1, 0.9 * fastest), "damping": _log_uniform(rng, 0.02, 0.2), "first": 1}
    separable = _simulated(rng, axes, {"first": (1, 1)}, columns, truth, _log_uniform(rng, 0.03, 0.3))
    equations = ["d(u, t, t) + 2*damping*d(u, t) + omega^2*u = 0", "u = first at t = 0", "d(u, t) = 0 at t = 0"]
    return Case(separable, "u", {"t": t}, {"domain": {"t": [0, span]}, "states": ["u"], "equations": equations})


def funnel(rng):
    """Pooled groups with few readings each, whose spread may be far below the noise."""
    count = rng.integers(5, 25)
    group = np.repeat(np.arange(count), rng.integers(1, 5, count))

    def columns(tau):
        return [1, *(tau * (group == each) for each in range(count))]

    coefficients = {"mu": (0, 5)} | {f"_{each}": (0, 1) for each in range(count)}
    truth = {name: rng.normal() for name in coefficients} | {"tau": _log_uniform(rng, 0.05, 2)}
    axes = {"tau": halfcauchy(2) if rng.random() < 0.5 else loguniform(0.01, 10)}
    separable = _simulated(rng, axes, coefficients, columns, truth, 1.0, rng.random() < 0.6)
    levels = {"level": {"prior": "normal(mu, tau)", "per": "group"}}
    return Case(separable, "level", {"group": np.char.add("g", group.astype(str))}, parameters=levels)


def _wave(t, P, a, b, c):
    angle = 2 * np.pi * t / float(P)  # Nothing can trace through `float`.
    return a * np.sin(angle) + b * np.cos(angle) + c


def black_box_period(rng):
    t = np.sort(rng.uniform(0, _log_uniform(rng, 20, 100), rng.integers(20, 50)))
    case = _sinusoid(rng, t, 1, 50, rng.random() < 0.5)
    return Case(case.separable, "f", case.conditions, {"function": _wave, "outputs": ["f"]})


def slow_peaks(rng):
    width = _log_uniform(rng, 0.4, 1)
    separable, conditions = _two_peaks(rng, width, width)

    def spectrum(x, m1, m2, h1, h2):
        return h1 * _bell(x, float(m1), width) + h2 * _bell(x, float(m2), width)

    return Case(separable, "f", conditions, {"function": spectrum, "outputs": ["f"]}, is_slow=True)


def _ringing(t, omega, damping, first):
    return first * np.exp(-damping * t) * np.cos(omega * t)


def slow_ringing(rng):
    """A few cycles, so that the misfit has several minima."""
    t = np.sort(rng.uniform(0, _log_uniform(rng, 2, 8), rng.integers(12, 30)))
    axes = {"omega": uniform(0.5, 6, 80), "damping": loguniform(0.05, 2)}
    truth = {"omega": rng.uniform(1, 5.5), "damping": _log_uniform(rng, 0.1, 0.6), "first": 1}

    def columns(omega, damping):
        return [_ringing(t, omega, damping, 1)]

    separable = _simulated(rng, axes, {"first": (1, 0.5)}, columns, truth, _log_uniform(rng, 0.02, 0.15))
    return Case(separable, "f", {"t": t}, {"function": _ringing, "outputs": ["f"]}, is_slow=True)


def coarse_table(rng):
    """Runs on a grid, of a response that is smooth, has a kink, or has a peak about as wide as the grid's step."""
    x, levels = np.linspace(0.2, 2, rng.integers(5, 12)), np.linspace(0, 4, rng.integers(7, 40))
    place, kind = rng.uniform(1, 3), rng.integers(3)

    def response(p):
        feature = [0, 1.5 * np.maximum(p - place, 0), 0.5 * _bell(p, place, 0.8 * levels[1])][kind]
        return np.exp(-x * p / 4) + (p / 4 + feature) * x / 2

    truth = {"p": place + rng.normal(0, levels[1] / 2), "gain": 1}
    axes, sd = {"p": uniform(0, 4, 200)}, _log_uniform(rng, 0.005, 0.08)
    separable = _simulated(rng, axes, {"gain": (1, 0.1)}, lambda p: [response(p)], truth, sd)
    table = {"p": np.repeat(levels, len(x)), "x": np.tile(x, len(levels)), "f": response(levels[:, None]).ravel()}
    return Case(separable, "gain*f", {"x": x}, {"table": table, "conditions": ["x"], "outputs": ["f"]})


FAMILIES = {
    "period": period,
    "period_unknown_noise": partial(period, is_noise_known=False),
    "aliases": aliases,
    "phase": phase,
    "swapped_peaks": swapped_peaks,
    "faint_peak": faint_peak,
    "exponentials": exponentials,
    "threshold": threshold,
    "oscillator": oscillator,
    "funnel": funnel,
    "black_box_period": black_box_period,
    "slow_peaks": slow_peaks,
    "slow_ringing": slow_ringing,
    "coarse_table": coarse_table,
}
