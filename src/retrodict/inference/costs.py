"""Guesses at how long each engine takes, in seconds. Nothing is timed, so that a seed always gives the same numbers."""

from retrodict.inference.target import Target

_PER_DRAW, _PER_TERM, _IF_SLOW = 3e-6, 2e-8, 0.1  # For a draw of a large batch.
_PER_ROUTINE = 5e-7
_USUAL_CORES = 2  # Whatever the workers are, which must not change the answer.
LONG_FOR_EQUATIONS, LONG_FOR_SIMULATOR = 5.0, 120.0
"""A direct fit is preferred up to this, as an emulator can miss a narrow mode. Least is known of a simulator."""
LONG_AS_LAST_RESORT = 1800.0  # For a direct fit, once the emulator has not converged.
_EMULATOR_SECONDS = 5.0  # With six axes.
_NUTS_START, _NUTS_GRADIENTS = 3.0, 40_000  # Importing JAX and compiling; and warm-up and sampling together.
_DRAWS_PER_GRADIENT = 4  # At least, since chains cannot share work as a batch does.
MANY_GROUPS = 280
"""With more per-group unknowns the usual search for modes is left out, as it costs their number cubed."""
_EASY_IF_POOLED, _EASY_IF_NESTED, _EASY = 3, 14, 40
"""Past so many unknowns, importance weights soon degenerate. Priors that use other unknowns make funnels."""


def draw_seconds(target: Target) -> float:
    run = max(target.predictor.seconds, _IF_SLOW if target.predictor.is_slow else 0)
    return _PER_DRAW + _PER_TERM * target.likelihood.num_terms + _PER_ROUTINE * target.likelihood.num_routines + run


def smc_seconds(target: Target) -> float:
    is_nested = any(unknown.needs for unknown in target.prior.unknowns.values())
    easy = _EASY_IF_POOLED if target.prior.is_pooled else _EASY_IF_NESTED if is_nested else _EASY
    return _num_runs(target.dimension) * (1 + (target.dimension / easy) ** 4) * draw_seconds(target) / _USUAL_CORES


def nuts_seconds(target: Target) -> float:
    assert target.gradient
    gradient = max(_DRAWS_PER_GRADIENT * draw_seconds(target), target.gradient.seconds)
    return (_NUTS_START + _NUTS_GRADIENTS * gradient) / _USUAL_CORES


def is_worth_emulating(run_seconds: float, num_axes: int, long: float = LONG_FOR_EQUATIONS) -> bool:
    """Whether a direct fit would take `long`, and more than an emulator's own work, which grows fast with its axes."""
    own_work = _EMULATOR_SECONDS * (num_axes / 6) ** 4
    return _num_runs(num_axes) * run_seconds / _USUAL_CORES > max(long, own_work)


def _num_runs(dimension: int) -> int:
    return 4000 + 2000 * dimension
