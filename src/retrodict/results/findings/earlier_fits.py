"""Whether an earlier fit's draws settle the prior where the new posterior lies."""

from collections.abc import Iterator

import numpy as np

from retrodict.errors import Finding, listing
from retrodict.numerics.rows import thinned
from retrodict.numerics.weights import normalised
from retrodict.priors.earlier import EarlierCopula
from retrodict.results.result import Result

_TAIL, _MOST_IN_TAIL = 2e-3, 0.25  # The earlier fit has only a few draws in so thin a tail.
_MOST_SHIFT = 0.25  # Of a mean or an sd, in sds, from one density that suits those draws to another.


def check_earlier_fits(result: Result) -> Iterator[Finding]:
    prior, values = result.setup.prior, thinned(result.values, 4000)
    last = {
        u.copula.folder: (name, u.copula) for name, u in prior.unknowns.items() if isinstance(u.copula, EarlierCopula)
    }
    for folder, (name, copula) in last.items():
        names = [*copula.partners, name]
        with np.errstate(all="ignore"):
            scores = np.hstack([prior.score(each, values) for each in names])
        logs = copula.mixture.log_density(scores)
        usual = copula.mixture.log_density(copula.mixture.sample(np.random.default_rng(0), 20_000))
        weights = normalised(copula.rival.log_density(scores) - logs)
        standard = (scores - scores.mean(0)) / scores.std(0)
        means = weights @ standard
        shift = max(np.abs(means).max(), np.abs(np.sqrt(weights @ (standard - means) ** 2) - 1).max())
        if np.mean(logs < np.quantile(usual, _TAIL)) > _MOST_IN_TAIL or shift > _MOST_SHIFT:
            yield Finding(
                "not_converged",
                f"The new data put {listing(names)} where the fit in {folder} has too few draws to give the prior's "
                "shape. Check that the two experiments agree, and fit both sets of data together.",
            )
