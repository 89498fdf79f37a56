"""A methods paragraph for the user to adapt."""

from collections.abc import Mapping
from typing import Any

from retrodict.errors import listing
from retrodict.problem.settings import as_tuple
from retrodict.results.result import Result

_ENGINES = {
    "grid": "on an adaptively refined grid (after bayesim; Kurchin, Romano and Buonassisi 2019)",
    "smc": "by adaptive importance sampling and sequential Monte Carlo from a multi-start search for modes, with "
    "weights checked by Pareto k (Vehtari et al. 2024)",
    "nuts": "with the No-U-Turn sampler (Hoffman and Gelman 2014)",
    "emulator": "through an emulator of the model's outputs, whose error was carried into the posterior",
}


def methods_paragraph(result: Result) -> str:
    summary, problem = result.summary, result.setup.problem
    priors = listing((f"{name} ~ {parameter.prior}" for name, parameter in problem.parameters.items()), 20)
    priors += f", restricted to {listing(problem.require)}" * bool(problem.require)
    observed = listing(dict.fromkeys(text for data in problem.data for text in as_tuple(data.observe)), 8)
    sentences = [
        f"We inferred the unknowns from {summary['num_readings']:,} readings with retrodict "
        f"{summary['versions']['retrodict']} (seed {summary['seed']}).",
        f"The priors were {priors}." if priors else "",
        f"The readings were modelled as {observed}." if observed else "",
        result.setup.model.traits.description,
        f"The posterior was computed {_ENGINES[summary['engine']]}." if summary["engine"] else "",
        _checks(summary),
        "Intervals are central credible intervals.",
    ]
    return " ".join(filter(None, sentences))


def _checks(summary: Mapping[str, Any]) -> str:
    if not summary["converged"]:
        return "THE FIT DID NOT CONVERGE, so it should not be published as it stands."
    sizes, r_hats = ([line[key] for line in summary["parameters"].values() if line[key]] for key in ("ess", "r_hat"))
    chains = f", and R-hat over {summary['num_chains']} chains was at most {max(r_hats):.3f}" if r_hats else ""
    return f"The effective sample size was at least {min(sizes):,.0f}{chains}." if sizes else ""
