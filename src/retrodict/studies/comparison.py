"""Models side by side, by evidence and by leave-one-out score (Vehtari, Gelman and Gabry 2017)."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import thinned
from retrodict.numerics.weights import PARETO_K_LIMIT, log_sum_exp, pareto_smooth
from retrodict.posterior import Location, Posterior, as_posterior, frame
from retrodict.priors.distributions.limits import Censored
from retrodict.problem.settings import as_tuple
from retrodict.results.result import Result
from retrodict.runtime.context import Context

if TYPE_CHECKING:
    from pandas import DataFrame

_MIN_DRAWS, _MAX_DRAWS = 100, 4000  # For the leave-one-out score, whose Pareto fit needs a tail.
_MAX_NUMBERS = 2**27  # Draws times readings: 1 GB.


def compare(fits: Mapping[str, Posterior | Location] | Sequence[Posterior | Location]) -> "DataFrame":
    """Rank fits of the same readings, the best first. Higher is better for both scores.

    `log_evidence` judges model and priors together, and `probability` follows from it if the models were equally
    likely beforehand. `loo` is the log density of each reading given the rest, summed; it hardly depends on the
    priors. A `loo_difference` under twice its error settles nothing, and `loo_unreliable` counts the readings that
    the estimate cannot be trusted for.
    """
    return frame(comparison(fits)).set_index("model")


def comparison(fits: Mapping[str, Posterior | Location] | Sequence[Posterior | Location]) -> dict[str, np.ndarray]:
    named = fits if isinstance(fits, Mapping) else {_name(fit, i): fit for i, fit in enumerate(as_tuple(fits))}
    results = {name: as_posterior(fit).result for name, fit in named.items()}
    _check_comparable(results)
    evidence = np.array([result.summary["log_evidence"] for result in results.values()], float)
    error = np.array([result.summary["log_evidence_error"] for result in results.values()], float)
    scores, pareto_ks = (np.array(part) for part in zip(*map(_leave_one_out, results.values()), strict=True))
    totals, root_n = scores.sum(1), np.sqrt(scores.shape[1])
    behind = scores - scores[np.argmax(np.nan_to_num(totals, nan=-np.inf))]
    odds = np.exp(evidence - evidence.max())
    columns = {
        "model": np.array(list(results)),
        "log_evidence": evidence,
        "log_evidence_error": error,
        "probability": odds / odds.sum(),
        "loo": totals,
        "loo_error": root_n * scores.std(1),
        "loo_difference": behind.sum(1),
        "loo_difference_error": root_n * behind.std(1),
        "loo_unreliable": np.where(np.isnan(totals), np.nan, (pareto_ks > PARETO_K_LIMIT).sum(1)),
    }
    order = np.argsort(-(evidence if np.isfinite(evidence).all() else totals), kind="stable")
    return {key: column[order] for key, column in columns.items()}


def _name(fit: Posterior | Location, index: int) -> str:
    return f"{index + 1}: {fit.info['title']}".rstrip(": ") if isinstance(fit, Posterior) else str(fit)


def _readings(result: Result) -> Floats:
    return np.concatenate([o.observed for o in result.setup.likelihood.observations] or [np.zeros(0)])


def _check_comparable(results: Mapping[str, Result]) -> None:
    if len(results) < 2:
        raise ProblemError("There is nothing to compare. Give two or more different fits.")
    first = next(iter(results))
    expected = np.sort(_readings(results[first]))
    for name, result in results.items():
        if not result.summary["converged"]:
            raise ProblemError(f"{name} did not converge, so its scores mean nothing. See its findings, and refit it.")
        found = np.sort(_readings(result))
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-12, atol=0):
            raise ProblemError(
                f"{first} and {name} are fits of different data ({len(expected):,} and {len(found):,} readings), so "
                "their scores cannot be compared. Fit both to the same rows, in the same units."
            )
        if _num_probabilities(result) != _num_probabilities(results[first]):
            raise ProblemError(
                f"{first} and {name} differ in which readings are counts or censored, so one gives a probability where "
                "the other gives a density. Treat the readings alike in both."
            )


def _num_probabilities(result: Result) -> int:
    """How many readings are scored by a probability, as counts and censored ones are, and not by a density."""
    likelihood, count = result.setup.likelihood, 0
    for o, noise in likelihood.noise(*result.fitted_draws(1)).items():
        limited = (o.observed <= noise.low) | (o.observed >= noise.high) if isinstance(noise, Censored) else False
        count += o.size if noise.discrete else int(np.sum(limited))
    return count


def _leave_one_out(result: Result) -> tuple[Floats, Floats]:
    """PSIS-LOO: each reading's score and Pareto k, or NaN, in order of the readings' size so that fits line up."""
    likelihood, (values, predictions) = result.setup.likelihood, result.fitted_draws()
    if not result.setup.signature.outputs:  # A formula can be run afresh, on more draws than were stored.
        count = min(result.num_draws, _MAX_DRAWS, _MAX_NUMBERS // likelihood.num_readings)
        values = thinned(result.values, count)
        predictions = likelihood.run(result.setup.model.bind([], result.setup, result.state, Context()), values)
    scores, pareto_ks = np.full((2, likelihood.num_readings), np.nan)
    # With correlated noise the densities are each given the earlier readings, not given all the others.
    if len(predictions) >= _MIN_DRAWS and not any(o.spec.correlation for o in likelihood.observations):
        for i, log_density in enumerate(likelihood.each("log_density", values, predictions).T):
            log_weights, pareto_ks[i] = pareto_smooth(-log_density)
            scores[i] = log_sum_exp(log_weights + log_density) - log_sum_exp(log_weights)
    order = np.argsort(_readings(result), kind="stable")
    return scores[order], pareto_ks[order]
