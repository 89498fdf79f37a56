"""What the priors did to the posterior."""

import numpy as np
from scipy import special

from retrodict.errors import listing
from retrodict.language.arrays import Floats
from retrodict.priors.prior import Prior, Unknown
from retrodict.problem.finding import Finding
from retrodict.results.result import Result


def check_priors(result: Result, z: Floats, excused: set[str]) -> list[Finding]:
    """`z` are the draws as standard normals. The `excused` parameters are wide for a reason already reported."""
    prior, findings, unmoved = result.setup.prior, [], []
    for name, unknown in prior.unknowns.items():
        if unknown.spec is None or unknown.needs or unknown.spec.family.discrete:
            continue
        for label, draws in zip(unknown.labels, z[:, unknown.axes].T, strict=True):
            stated = result.setup.problem.parameters[name].prior
            if label in excused:
                continue
            if draws.std() > 0.9 and abs(draws.mean()) < 0.3 and _widest_gap(draws) < 0.05:
                unmoved.append(label)
            elif (edge := _cut_at(unknown, draws, prior)) is not None:
                message = f"The posterior of {label} runs into the edge of its prior at {edge:g}."
                findings.append(Finding("prior_cuts", f"{message} Widen {stated}, unless that is a physical limit."))
            elif (
                abs(draws.mean()) > 3 and unknown.spec.name not in ("uniform", "loguniform") and _pulls(unknown, draws)
            ):
                message = (
                    f"The posterior of {label} lies {abs(draws.mean()):.1f} sd out in its prior, {stated}, which pulls "
                    "against the data. Check the units, and widen the prior."
                )
                findings.append(Finding("prior_conflict", message))
    if unmoved:
        message = (
            f"The data hardly narrow {listing(unmoved)}, so what is reported is the prior. Say so when you quote it, "
            "or ask `retrodict suggest` what to measure."
        )
        findings.append(Finding("prior_dominates", message))
    return findings


def _widest_gap(z: Floats) -> float:
    """The largest share of the prior, inside the posterior's range, that holds no draw, as between narrow modes."""
    return float(np.diff(np.sort(special.ndtr(z))).max(initial=0)) * min(1, len(z) / 400)


def _cut_at(unknown: Unknown, z: Floats, prior: Prior) -> float | None:
    """The bound that the user set, if the posterior is still dense there."""
    assert unknown.spec
    boxed = unknown.spec.name in ("uniform", "loguniform")
    bounds = prior.distribution(unknown.name, {}).support
    for key, side, bound in zip(("lower", "upper"), (1, -1), bounds, strict=True):
        inset = special.ndtr(side * z)
        if (boxed or key in unknown.spec.arguments) and np.mean(inset < 0.25 * inset.std()) > 0.04:
            return float(np.ravel(bound)[0])
    return None


def _pulls(unknown: Unknown, z: Floats) -> bool:
    """A prior that is flat near zero does not push on a small value, however rare it makes it."""
    assert unknown.spec
    return z.mean() > 0 or unknown.spec.name not in ("halfnormal", "halfcauchy", "exponential")


def check_fields(result: Result) -> list[Finding]:
    """A field is exact only for the lengths that its basis was made for."""
    findings = []
    for name, unknown in result.setup.prior.unknowns.items():
        if unknown.basis:
            length = result.setup.prior.evaluate(unknown.program, result.values, {})[2]
            if np.mean((length < 0.75 * unknown.basis.shortest) | (length > 1.3 * unknown.basis.longest)) > 0.02:
                message = (
                    f"The length of the field {name} has gone to {np.median(length):.3g}, outside the range of its "
                    "prior for which the field is accurate. Move that prior to cover it."
                )
                findings.append(Finding("not_converged", message))
    return findings
