"""Solver against B-PINN on the same equations."""

from dataclasses import replace

from retrodict.errors import Finding, ProblemError
from retrodict.fitting.conclusion import with_findings
from retrodict.inference.setup import Setup, assemble
from retrodict.models.kinds import build_model
from retrodict.results.result import Result
from retrodict.results.summary import half_width

_NOTABLE = 0.3
"""In posterior sds. Two right answers at an effective size of 2,000 differ by about 0.07 in a tail quantile."""


def by_other_method(setup: Setup) -> Setup:
    if not (problem := setup.model.by_other_method(setup.problem)):
        raise ProblemError("An audit compares the solver with the B-PINN, so it needs a [model] with equations.")
    return assemble(problem, build_model(problem), setup.datasets, setup.input_tables)


def audited(result: Result, other: Result) -> Result:
    differences = {}
    for name, line in result.summary["parameters"].items():
        theirs = other.summary["parameters"][name]
        if None in (line["q50"], theirs["q50"]):
            continue
        own_sd, their_sd = (each["sd"] or half_width(each) for each in (line, theirs))
        if own_sd and their_sd:
            shifts = {key: (theirs[key] - line[key]) / own_sd for key in ("q05", "q50", "q95")}
            differences[name] = shifts | {"sd_ratio": their_sd / own_sd, "largest": max(map(abs, shifts.values()))}
    worst = max(differences, key=lambda name: differences[name]["largest"], default=None)
    method, converged = other.summary["method"], other.summary["converged"]
    if not converged:
        verdict = f"The {method} did not converge, so it cannot confirm this fit. Fit with that method to see why."
    elif not result.summary["converged"]:
        verdict = f'This fit did not converge, and that by the {method} did. Set method = "{method}" to use it.'
    elif worst is None:
        verdict = "There are no unknowns to compare. Add one such as u(0.5) under [define]."
    else:
        largest = differences[worst]["largest"]
        verdict = f"Solver and B-PINN differ by at most {largest:.2f} posterior sd, in {worst}. " + (
            "They agree." if largest < _NOTABLE else "Trust the solver, unless the equations are only approximate."
        )
    audit = {"method": method, "converged": converged, "differences": differences}
    return with_findings(replace(result, summary=result.summary | {"audit": audit}), [Finding("audit", verdict)])
