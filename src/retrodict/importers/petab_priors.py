"""PEtab's priors as ours. Each is cut off at the parameter's bounds, and is a density in its own units."""

import math
from collections.abc import Callable

from retrodict.errors import ProblemError, choices

_FAMILIES: dict[str, Callable[..., tuple[str, list[float]]]] = {
    "normal": lambda mean, sd: ("normal", [mean, sd]),
    "laplace": lambda centre, scale: ("laplace", [centre, scale]),
    "cauchy": lambda centre, scale: ("cauchy", [centre, scale]),
    "lognormal": lambda mean, sd: ("lognormal", [mean, sd]),
    "loglaplace": lambda centre, scale: ("loglaplace", [centre, scale]),
    "chisquare": lambda df: ("gamma", [df / 2, 0.5]),
    "exponential": lambda scale: ("exponential", [1 / scale]),
    "gamma": lambda shape, scale: ("gamma", [shape, 1 / scale]),
    "rayleigh": lambda scale: ("weibull", [2, scale * math.sqrt(2)]),
    "uniform": lambda low, high: ("uniform", [low, high]),
    "loguniform": lambda low, high: ("loguniform", [low, high]),
}
_UNBOUNDED = ("normal", "laplace", "cauchy", "uniform")
_LOG_OF_BASE = {"lin": None, "log": 1.0, "log10": math.log(10)}


def stated_prior(kind: str, arguments: str, scale: str, low: float, high: float) -> tuple[str, tuple[float, float]]:
    """The prior and its support. With no `kind`, it is uniform on the parameter's `scale`."""
    if scale not in _LOG_OF_BASE:
        raise ProblemError(f"{scale!r} is not a parameterScale.{choices(scale, _LOG_OF_BASE)}")
    name, factor = (kind or "parameterScaleUniform").replace("-", "").lower(), _LOG_OF_BASE[scale]
    try:
        numbers = [float(part) for part in arguments.split(";")] if arguments else []
        if name.startswith("parameterscale"):
            name = ("log" if factor else "") + name.removeprefix("parameterscale")
            numbers = [x * (factor or 1) for x in numbers]
            numbers = list(map(math.exp, numbers)) if name == "loguniform" else numbers
        if name not in _FAMILIES:
            raise ProblemError(f"The prior {kind!r} is not supported.{choices(kind, _FAMILIES)}")
        family, numbers = _FAMILIES[name](*numbers or ([low, high] if name.endswith("uniform") else []))
    except (TypeError, ValueError, ArithmeticError):
        raise ProblemError(f"{arguments!r} does not suit a {kind} prior. Correct its parameters.") from None
    least = -math.inf if family in _UNBOUNDED else 0.0
    if family.endswith("uniform"):
        low, high = max(low, numbers[0]), min(high, numbers[1])
        if not least < low < high < math.inf:
            raise ProblemError(f"A {family} prior cannot run from {low:g} to {high:g}. Give other bounds, or a prior.")
        return f"{family}({low:.15g}, {high:.15g})", (float(f"{low:.15g}"), float(f"{high:.15g}"))
    limits = [
        f"{key}={x:.15g}" for key, x, end in (("lower", low, least), ("upper", high, math.inf)) if least < x != end
    ]
    support = max(float(f"{low:.15g}"), math.nextafter(least, 1)), float(f"{high:.15g}")
    return f"{family}({', '.join([*(f'{x:.15g}' for x in numbers), *limits])})", support
