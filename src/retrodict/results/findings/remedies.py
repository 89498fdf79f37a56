"""What to change in the noise of an `observe` line. Never what it already has, or what its family does not allow."""

from collections.abc import Collection

import numpy as np

from retrodict.language.printer import show
from retrodict.language.tree import Node, symbols_in
from retrodict.likelihood.correlation import MAX_DENSE_READINGS
from retrodict.likelihood.observation import Observation

_ADD_TERM = "add what the model lacks"


def for_outlier(o: Observation) -> str:
    if o.spec.name == "poisson":
        remedy = "use negative_binomial noise"
    elif o.spec.name == "student_t":
        remedy = "allow fewer degrees of freedom"
    elif o.spec.name in ("normal", "laplace") and not o.spec.correlation:
        remedy = "use student_t noise"
    elif o.spec.name == "lognormal" and not o.spec.correlation:
        remedy = "observe its logarithm with student_t noise"
    else:
        remedy = _ADD_TERM
    return f"Check the reading; if it is real, {remedy}."


def for_correlation(o: Observation, along: str, taken: Collection[str]) -> str:
    if o.spec.correlation:
        return (
            f"The stated correlation, {show(o.spec.correlation)}, does not account for it: change that, or {_ADD_TERM}."
        )
    has_ties = len(np.unique(o.row_set.columns[along])) < o.size
    if not o.spec.allows_correlation or (has_ties and o.size > MAX_DENSE_READINGS):
        return f"Keep only readings that lie farther apart, or {_ADD_TERM}."
    tau, share = _unused("tau", taken), "0.9*" if has_ties else ""
    return (
        f"If the noise drifts, add correlation={share}exp(-lag({along})/{tau}) with a prior on {tau}; if not, the "
        "model lacks a term."
    )


def for_scatter(o: Observation, is_too_wide: bool, every: Collection[Observation], unknowns: Collection[str]) -> str:
    """`is_too_wide` is said of the readings, against the noise."""
    if o.spec.name == "poisson" and is_too_wide:
        return f"Use negative_binomial noise, or {_ADD_TERM}."
    if o.covariance:
        return f"Check that {o.spec.covariance} holds variances, not sds. An sd beside it adds independent noise."
    if not (spread := _spread(o)):
        return f"Choose noise with a spread of its own, or {_ADD_TERM}."
    levels = (symbols_in(spread) & set(unknowns)) - symbols_in(*o.spec.signal)
    if not levels:
        scale = _unused("s", [*unknowns, *o.row_set.columns])
        return f"Have their scale estimated: write {scale}*({show(spread)}) with a prior on {scale}."
    others = symbols_in(*(node for other in every if other is not o and (node := _spread(other))))
    if levels <= others:
        return "Give this column a noise level of its own."
    return f"Widen the prior of {' or '.join(sorted(levels))}."


def _spread(o: Observation) -> Node | None:
    return next((node for key, node in o.spec.arguments.items() if key in ("sd", "sd_of_log", "scale", "phi")), None)


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_noise", taken) if name in taken else name
