"""The sizes that absolute tolerances follow, as machine code: guessed at the start, and checked at the end."""

from retrodict.compiled.code import MASK, REALS, Value
from retrodict.models.solver.stepping.step import Step

_SMALL_START = 1e-3  # A component that starts at zero is held to this share of its guessed size, until it grows.


def guess_sizes(step: Step, is_first: Value) -> Value:
    """From the first state and its slope, unless they were mended. It gives the length of the first step."""
    code, span = step.code, step.real("span")
    pace = code.variable(0.0)
    for component in code.range(step.num_components):
        first, rate = step.largest(step.state, component), step.largest(step.slope, component)
        typical = code.cast(code.array("typical")[component], REALS)
        reach = (rate > 0.0).choose((rate * span).at_least(typical * 1e-20).at_most(typical), typical)
        guess = is_first.choose((first > 0.0).choose(first, reach * _SMALL_START), step.guesses[component])
        step.guesses[component], step.peaks[component] = guess, first
        pace.value = pace.value.at_least(rate / (first > 0.0).choose(first, reach))
    return (0.05 / pace.value).at_most(span * 0.01).at_least(span * 1e-30)


def mend_sizes(step: Step) -> Value:
    """The lanes in which a component stayed far smaller than was guessed, and which must be solved again."""
    code = step.code
    largest, is_small = code.variable(0.0), code.variable(False, MASK)
    for component in code.range(step.num_components):
        largest.value = largest.value.at_least(step.peaks[component])
    for component in code.range(step.num_components):
        peak, guess = step.peaks[component], step.guesses[component]
        floor = guess * code.array("floors")[component]
        # What is left when the equations cancel to rounding has no size of its own.
        is_real = (peak > largest.value * 1e-13) | (peak > floor * step.real("absolute") * 1e-3)
        small = is_real & (peak > 0.0) & (peak < floor * step.real("rescale_below"))
        step.guesses[component], is_small.value = small.choose(peak, guess), is_small.value | small
    return is_small.value
