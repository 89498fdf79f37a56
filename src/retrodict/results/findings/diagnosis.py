"""Every check, in the order in which a reader should see them."""

import numpy as np

from retrodict.problem.finding import Finding
from retrodict.results.findings.parameters import check_fields, check_priors, check_tradeoffs
from retrodict.results.findings.residuals import check_residuals
from retrodict.results.result import Result


def diagnose(result: Result) -> list[Finding]:
    """Draws that are not the posterior say nothing reliable about the problem, so they get no such findings."""
    if not result.summary["converged"] or not result.setup.prior.dimension or not result.setup.problem.data:
        return []
    prior, values = result.setup.prior, result.some_values(2000)
    # Between separate modes everything looks correlated.
    one_mode = all(finding.kind != "modes" for finding in result.findings)
    tradeoffs, named = check_tradeoffs(prior.reported(values)) if one_mode else ([], set())
    priors = check_priors(result, np.clip(prior.to_z(values), -1e6, 1e6), named)
    return [*check_fields(result), *check_residuals(result), *priors, *tradeoffs]
