"""Bayesian experimental design: each candidate's expected information gain (Lindley 1956), by nested Monte Carlo."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import linalg, special

from retrodict.errors import ProblemError, listing
from retrodict.language.arrays import Floats
from retrodict.numerics.points import monomials
from retrodict.numerics.rows import size_of, thinned
from retrodict.numerics.weights import log_sum_exp
from retrodict.posterior import Location, Posterior, as_posterior, frame
from retrodict.priors.distributions.spec import DistributionSpec
from retrodict.results import prediction
from retrodict.results.prediction import Question
from retrodict.results.result import Result
from retrodict.runtime.context import Context

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_CANDIDATES = 20_000
_MAX_PAIRS = 4e8  # Of draws, over all candidates: the cost of the nested sums.
_MIN_DRAWS, _MAX_DRAWS = 400, 2000
_DRAWS_PER_TERM = 50  # Of the regression on the chosen quantities. Fewer would let it fit noise.


def suggest(
    posterior: Posterior | Location,
    table: Any = None,
    /,
    *,
    on: str | Sequence[str] = (),
    num_draws: int | None = None,
    new_groups: bool = False,
    **conditions: Any,
) -> "DataFrame":
    """Rank candidate measurements, given as for `predict`, by the bits that each alone is expected to tell.

    `on` names the parameters or derived quantities to learn about; by default it is all parameters. One bit halves
    the width of the posterior in one direction.
    """
    posterior = as_posterior(posterior)
    question = Question(table=table, conditions=conditions, num_draws=num_draws, new_groups=new_groups)
    with posterior.running() as context:
        return frame(ranking(posterior.result, question, context, [on] if isinstance(on, str) else on))


def ranking(result: Result, question: Question, context: Context, on: Sequence[str]) -> dict[str, np.ndarray]:
    result, wanted, columns = prediction.prepare(result, question, context)
    size = size_of(columns)
    if size * len(wanted) > MAX_CANDIDATES:
        raise ProblemError(
            f"{size * len(wanted):,} candidates are past the limit of {MAX_CANDIDATES:,}. Thin them out."
        )
    count = prediction.num_prediction_draws(result, question.num_draws)
    if not question.num_draws:
        count = min(count, int(np.clip((_MAX_PAIRS / size / len(wanted)) ** 0.5, _MIN_DRAWS, _MAX_DRAWS)))
    basis = _regression_basis(result, on, count) if on else None
    predicted = prediction.predict_draws(result, count, wanted, columns, context)
    # Common random numbers, stratified, so that chance does not reorder the candidates.
    noise = special.ndtri((context.rng("noise").permutation(count) + 0.5) / count)
    rows: list[dict[str, Any]] = []
    assumed = prediction.assumptions(wanted, columns)
    for quantity in wanted:
        arguments = predicted[quantity.name].arguments
        if quantity.spec is None or not arguments:
            lacking = [name for name in quantity.columns(result.setup) if name not in (*columns, *quantity.defaults)]
            raise ProblemError(
                f"What a reading of {quantity.name} tells depends on its noise. "
                f"Give {listing(lacking) or 'it some [[data]]'}."
            )
        for i in range(size):
            context.progress("Weighing candidates", len(rows), size * len(wanted))
            bits, error = _information_gain(quantity.spec, [x[:, i] for x in arguments], noise, basis)
            where = {name: column[i] for name, column in columns.items()}
            rows.append(where | assumed[quantity.name] | {"information_bits": bits, "error_bits": error})
    rows.sort(key=lambda row: -np.nan_to_num(row["information_bits"], nan=-1))
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def _information_gain(
    spec: DistributionSpec, arguments: list[Floats], noise: Floats, basis: Floats | None
) -> tuple[float, float]:
    """The mean, over simulated readings, of log p(reading | what is to be learnt) - log p(reading)."""
    with np.errstate(all="ignore"):
        readings = spec.bind(arguments, np).from_normal(noise)
        if not np.isfinite(readings).all():
            return np.nan, np.nan
        log_marginal = _log_mean_density(spec, lambda rows: arguments, readings)
        if basis is None:
            given = spec.bind(arguments, np).log_density(readings)
        else:
            parts = [_split(spec, key, x, basis) for key, x in zip(spec.arguments, arguments, strict=True)]
            given = _log_mean_density(spec, lambda rows: [f(x[rows, None] + rest) for f, x, rest in parts], readings)
    gains = (given - log_marginal) / np.log(2)
    return max(0.0, float(gains.mean())), float(gains.std() / np.sqrt(len(gains)))


def _log_mean_density(spec: DistributionSpec, arguments_for: Any, readings: Floats) -> Floats:
    blocks = [slice(start, start + 50) for start in range(0, len(readings), 50)]
    densities = (spec.bind(arguments_for(rows), np).log_density(readings[rows, None]) for rows in blocks)
    return np.concatenate([log_sum_exp(each + np.zeros(len(readings))) for each in densities]) - np.log(len(readings))


def _split(spec: DistributionSpec, key: str, x: Floats, basis: Floats) -> tuple[Any, Floats, Floats]:
    """An argument as the part that the chosen quantities explain plus the rest, on a scale where the two add."""
    if np.ptp(x) == 0:
        return np.positive, x, np.zeros(1)
    link, inverse_link = np.positive, np.positive
    if key == "p":
        link, inverse_link = (lambda p: special.logit(np.clip(p, 1e-15, 1 - 1e-15))), special.expit  # type: ignore[assignment]
    elif key in spec.family.positive or spec.family.discrete:
        link, inverse_link = (lambda x: np.log(x + 1e-300)), np.exp  # type: ignore[assignment]
    explained = basis @ (basis.T @ link(x))
    return inverse_link, explained, link(x) - explained


def _regression_basis(result: Result, on: Sequence[str], count: int) -> Floats | None:
    """An orthonormal basis of low polynomials in the chosen quantities; None if they are all the unknowns."""
    names = result.labels(on)
    if set(names) >= set(result.setup.prior.labels):
        return None
    draws = np.array([thinned(result.reported[name].ravel(), count) for name in names])
    for name, x in zip(names, draws, strict=True):
        if not np.isfinite(x).all():
            raise ProblemError(f"{name} is not a finite number at every draw. Ask about another quantity.")
    draws = (draws - draws.mean(1, keepdims=True)) / (draws.std(1, keepdims=True) + 1e-300)
    degrees = [degree for degree in (2, 3) if _DRAWS_PER_TERM * math.comb(len(names) + degree, degree) <= count]
    return linalg.orth(monomials(draws.T, max(degrees, default=1)), rcond=1e-9)
