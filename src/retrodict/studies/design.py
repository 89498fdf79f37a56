"""What to measure next: the expected information of each candidate reading (Lindley 1956), by nested Monte Carlo."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from retrodict.errors import ProblemError, listing
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import log_sum_exp
from retrodict.posterior import Location, Posterior, as_posterior, frame
from retrodict.priors.distributions.spec import DistributionSpec
from retrodict.results import prediction
from retrodict.results.prediction import Question
from retrodict.results.result import Result, thinning_indices
from retrodict.runtime.context import Context

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_CANDIDATES = 20_000
_MOST_PAIRS = 4e8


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
        return frame(ranking(posterior.result, question, [on] if isinstance(on, str) else on, context))


def ranking(result: Result, question: Question, on: Sequence[str], context: Context) -> dict[str, np.ndarray]:
    result, wanted, columns = prediction.prepare(result, question, context)
    size = prediction.num_rows(columns)
    if size * len(wanted) > MAX_CANDIDATES:
        raise ProblemError(
            f"{size * len(wanted):,} candidates are past the limit of {MAX_CANDIDATES:,}. Thin them out."
        )
    count = prediction.num_prediction_draws(result, question.num_draws)
    if not question.num_draws:
        count = min(count, int(np.clip((_MOST_PAIRS / size / len(wanted)) ** 0.5, 400, 2000)))
    explainer = _explainer(result, on, count) if on else None
    predicted = prediction.predict_draws(result, result.some_values(count), count, wanted, columns, context)
    # The same evenly spread noise for every candidate, so that chance does not reorder them.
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
            bits, error = _information(quantity.spec, [x[:, i] for x in arguments], noise, explainer)
            where = {name: column[i] for name, column in columns.items()}
            rows.append(where | assumed[quantity.name] | {"information_bits": bits, "error_bits": error})
    rows.sort(key=lambda row: -np.nan_to_num(row["information_bits"], nan=-1))
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def _information(
    spec: DistributionSpec, arguments: list[Floats], noise: Floats, explainer: Floats | None
) -> tuple[float, float]:
    """The mean, over simulated readings, of log p(reading | what is to be learnt) - log p(reading)."""
    with np.errstate(all="ignore"):
        readings = spec.bind(arguments, np).from_normal(noise)
        if not np.isfinite(readings).all():
            return np.nan, np.nan
        overall = _log_mean_density(spec, lambda rows: arguments, readings)
        if explainer is None:
            given = spec.bind(arguments, np).log_density(readings)
        else:
            parts = [_split(spec, key, x, explainer) for key, x in zip(spec.arguments, arguments, strict=True)]
            given = _log_mean_density(
                spec, lambda rows: [undo(part[rows, None] + rest) for undo, part, rest in parts], readings
            )
    gains = (given - overall) / np.log(2)
    return max(0.0, float(gains.mean())), float(gains.std() / np.sqrt(len(gains)))


def _log_mean_density(spec: DistributionSpec, arguments_for: Any, readings: Floats) -> Floats:
    blocks = [slice(start, start + 50) for start in range(0, len(readings), 50)]
    densities = (spec.bind(arguments_for(rows), np).log_density(readings[rows, None]) for rows in blocks)
    return np.concatenate([log_sum_exp(each + np.zeros(len(readings))) for each in densities]) - np.log(len(readings))


def _split(spec: DistributionSpec, key: str, x: Floats, explainer: Floats) -> tuple[Any, Floats, Floats]:
    """An argument as the part that the chosen quantities explain plus the rest, on a scale where the two add."""
    if np.ptp(x) == 0:
        return np.positive, x, np.zeros(1)
    do, undo = np.positive, np.positive
    if key == "p":
        do, undo = (lambda p: special.logit(np.clip(p, 1e-15, 1 - 1e-15))), special.expit  # type: ignore[assignment]
    elif key in spec.family.positive or spec.family.discrete:
        do, undo = (lambda x: np.log(x + 1e-300)), np.exp  # type: ignore[assignment]
    explained = explainer @ (explainer.T @ do(x))
    return undo, explained, do(x) - explained


def _explainer(result: Result, on: Sequence[str], count: int) -> Floats | None:
    """An orthonormal basis of low polynomials in the chosen quantities; None if they are all the unknowns."""
    names = result.labels(on)
    if set(names) >= set(result.setup.prior.labels):
        return None
    draws = np.array([result.reported[name].ravel()[thinning_indices(result.num_draws, count)] for name in names])
    for name in np.array(names)[~np.isfinite(draws).all(1)]:
        raise ProblemError(f"{name} is not a finite number at every draw. Ask about another quantity.")
    draws = (draws - draws.mean(1, keepdims=True)) / (draws.std(1, keepdims=True) + 1e-300)
    terms = [np.ones(count), *draws]
    for degree in (2, 3):
        products = list(itertools.combinations_with_replacement(range(len(names)), degree))
        if 50 * (len(terms) + len(products)) <= count:
            terms += [draws[list(factors)].prod(0) for factors in products]
    basis, sizes, _ = np.linalg.svd(np.array(terms).T, full_matrices=False)
    return basis[:, sizes > 1e-9 * sizes[0]]
