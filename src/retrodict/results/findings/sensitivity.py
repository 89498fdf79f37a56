"""Whether a prior twice or half as wide would change a conclusion, by Pareto-smoothed reweighting of the draws."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from retrodict.errors import Finding, listing
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import take, thinned
from retrodict.numerics.weights import PARETO_K_LIMIT, normalised, pareto_smooth
from retrodict.priors.prior import Prior, Unknown, Values
from retrodict.results.result import Result
from retrodict.results.summary import rounded

_POWERS = {
    "normal": {"sd": 1},
    "lognormal": {"sd_of_log": 1},
    "halfnormal": {"sd": 1},
    "halfcauchy": {"scale": 1},
    "student_t": {"scale": 1},
    "laplace": {"scale": 1},
    "exponential": {"rate": -1},
    "gamma": {"shape": -2, "rate": -2},
    "beta": {"a": -2, "b": -2},
}
"""How each argument goes with a prior's width. A flat prior acts only at its edges, which have a check of their own."""
_FACTORS = {2.0: "twice", 0.5: "half"}
_LEVELS = np.array([0.16, 0.5, 0.84])
_NOTABLE = 0.5
"""In posterior sds: the shift of the median, or of an end of the 68% interval."""
_NUM_DRAWS, _MOST_PRIORS, _MOST_QUANTITIES, _MOST_FINDINGS = 4000, 100, 200, 3


class _Shift(NamedTuple):
    size: float
    message: str


def check_sensitivity(result: Result, excused: Collection[str]) -> list[Finding]:
    """The `excused` quantities are known to follow their priors already, but others that follow them are not."""
    prior, index = result.setup.prior, thinned(np.arange(result.num_draws), _NUM_DRAWS)
    tied = {name for unknown in prior.unknowns.values() if unknown.copula for name in unknown.copula.partners}
    scalable = [u for u in prior.unknowns.values() if u.spec and u.spec.name in _POWERS and not u.needs]
    unknowns = [unknown for unknown in scalable if unknown.name not in tied][:_MOST_PRIORS]
    names = sorted((name for name in result.reported if name not in excused), key=lambda name: "[" in name)
    draws = {name: result.reported[name].ravel()[index] for name in names[:_MOST_QUANTITIES] if unknowns}
    draws = {name: x for name, x in draws.items() if np.isfinite(x).all()}
    if not draws:
        return []
    table = np.array(list(draws.values()))
    below = (table <= np.quantile(table, _LEVELS, axis=1)[..., None]).astype(float)
    values, ess = take(result.values, index), float(min(result.summary["ess_target"], len(index)))
    options = [list(_shifts(result, unknown, values, draws, below, ess)) for unknown in unknowns]
    messages = [shift.message for shift in sorted(map(max, filter(None, options)), reverse=True)]
    if len(messages) > _MOST_FINDINGS:
        messages[0] += f" {len(messages) - _MOST_FINDINGS} other priors matter too."
    return [Finding("prior_sensitive", message) for message in messages[:_MOST_FINDINGS]]


def _shifts(
    result: Result, unknown: Unknown, values: Values, draws: Mapping[str, Floats], below: Floats, ess: float
) -> Iterator[_Shift]:
    """`below` is (level, quantity, draw). Shifts are in normal scores, since a quantile may jump between modes."""
    for factor, words in _FACTORS.items():
        log_weights = _log_ratio(result.setup.prior, unknown, values, factor)
        if not np.isfinite(log_weights).all() or log_weights.std() < _NOTABLE / 4:  # Too even to move anything.
            continue
        log_weights, k = pareto_smooth(log_weights)
        weights = normalised(log_weights)
        before, after = (np.clip(share, 0.01, 0.99) for share in (below.mean(-1), below @ weights))
        error = 1.5 * math.sqrt(max(len(weights) * float(weights @ weights) - 1, 0) / ess)
        sizes = np.abs(ndtri(after) - ndtri(before)).max(0)
        if moved := [list(draws)[i] for i in np.argsort(-sizes) if sizes[i] > _NOTABLE + 2 * min(error, 0.4)]:
            old, new = (_estimate(draws[moved[0]], w) for w in (np.ones_like(weights), weights))
            stated = result.setup.problem.parameters[unknown.name].prior
            message = (
                f"Were the prior of {unknown.name}, {stated}, {words} as wide, {moved[0]} would go from {old} to "
                f"about {new}"
                f"{' or beyond' if k > PARETO_K_LIMIT else ''}, as median and 90% interval."
                f"{f' It also moves {listing(moved[1:], 4)}.' if moved[1:] else ''}"
                " Justify that prior, or report both fits."
            )
            yield _Shift(float(sizes.max()), message)


def _log_ratio(prior: Prior, unknown: Unknown, values: Values, factor: float) -> Floats:
    """Of the prior at `factor` times its width to the stated one, at each draw."""
    assert unknown.spec
    stated, powers = prior.evaluate(unknown.program, {}, unknown.group_columns), _POWERS[unknown.spec.name]
    scaled = [x * factor ** powers.get(key, 0) for key, x in zip(unknown.spec.arguments, stated, strict=True)]
    x = values[unknown.name].reshape(len(values[unknown.name]), -1)
    with np.errstate(all="ignore"):
        return (unknown.spec.bind(scaled, np).log_density(x) - unknown.spec.bind(stated, np).log_density(x)).sum(1)


def _estimate(draws: Floats, weights: Floats) -> str:
    low, median, high = np.quantile(draws, [0.05, 0.5, 0.95], weights=weights, method="inverted_cdf")
    return "{1} ({0} to {2})".format(*(rounded(x, (high - low) / 4) for x in (low, median, high)))
