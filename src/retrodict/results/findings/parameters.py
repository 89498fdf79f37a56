"""Prior sensitivity: what the priors did to the posterior."""

import numpy as np
from scipy import special

from retrodict.errors import Finding, listing
from retrodict.language.arrays import Array, Floats
from retrodict.priors.distributions.spec import DistributionSpec
from retrodict.results.findings.sensitivity import check_sensitivity
from retrodict.results.result import Result

# Heuristics, each of which trades missed faults against needless warnings.
_UNMOVED_SD, _UNMOVED_MEAN, _UNMOVED_GAP = 0.9, 0.3, 0.05  # In `z`, a posterior that is still the standard normal.
_CONFLICT_SDS = 3.0  # From the prior's centre to the posterior's.
_EDGE_WIDTH, _EDGE_MASS = 0.25, 0.04  # A bound cuts a posterior that has this mass within so many sds of it.
_SHORTEST, _LONGEST, _MASS_OUTSIDE = 0.75, 1.3, 0.02  # How far a field's length may stray from its basis's range.
_TURNS = (2 * np.pi, 360)
_FLAT = ("uniform", "loguniform")


def check_priors(result: Result, z: Floats, excused: set[str]) -> list[Finding]:
    """`z` are the draws as standard normals. The `excused` parameters are wide for a reason already reported."""
    prior, findings, unmoved, pulled = result.setup.prior, [], [], []
    for name, unknown in prior.unknowns.items():
        if unknown.spec is None or unknown.needs or unknown.copula or unknown.is_count:
            continue
        for label, draws in zip(unknown.labels, z[:, unknown.axes].T, strict=True):
            stated = result.setup.problem.parameters[name].prior
            if label in excused:
                continue
            if draws.std() > _UNMOVED_SD and abs(draws.mean()) < _UNMOVED_MEAN and _widest_gap(draws) < _UNMOVED_GAP:
                unmoved.append(label)
            elif (edge := _cut_at(unknown.spec, prior.distribution(name, {}).support, draws)) is not None:
                message = f"The posterior of {label} runs into the edge of its prior at {edge:g}."
                remedy = f"Widen {stated}, unless that is a physical limit."
                if np.isclose(np.ptp(prior.distribution(name, {}).support), _TURNS, 1e-3).any():
                    remedy = f"If it is an angle, shift {stated} by half a turn. Otherwise widen it, if it can be."
                findings.append(Finding("prior_cuts", f"{message} {remedy}"))
            elif abs(draws.mean()) > _CONFLICT_SDS and _pulls(unknown.spec, draws):
                message = (
                    f"The posterior of {label} lies {abs(draws.mean()):.1f} sd out in its prior, {stated}, which pulls "
                    "against the data. Check the units, and widen the prior."
                )
                findings.append(Finding("prior_conflict", message))
                pulled.append(label)
    if unmoved:
        message = (
            f"The data hardly narrow {listing(unmoved)}, so what is reported is the prior. Say so when you quote it, "
            "or ask `retrodict suggest` what to measure."
        )
        findings.append(Finding("prior_dominates", message))
    return findings + check_sensitivity(result, {*excused, *unmoved, *pulled})


def _widest_gap(z: Floats) -> float:
    """The largest share of the prior, inside the posterior's range, that holds no draw, as between narrow modes."""
    return float(np.diff(np.sort(special.ndtr(z))).max(initial=0)) * min(1, len(z) / 400)


def is_bounded(spec: DistributionSpec, side: str) -> bool:
    """Whether the user set a "lower" or an "upper" bound."""
    return spec.name in _FLAT or side in spec.arguments


def _cut_at(spec: DistributionSpec, bounds: tuple[Array, Array], z: Floats) -> float | None:
    """The bound that the user set, if the posterior is still dense there."""
    for key, side, bound in zip(("lower", "upper"), (1, -1), bounds, strict=True):
        inset = special.ndtr(side * z)
        if is_bounded(spec, key) and np.mean(inset < _EDGE_WIDTH * inset.std()) > _EDGE_MASS:
            return float(np.ravel(bound)[0])
    return None


def _pulls(spec: DistributionSpec, z: Floats) -> bool:
    """A flat prior does not pull, nor does one that is flat near zero on a small value, however rare it makes it."""
    return spec.name not in _FLAT and (z.mean() > 0 or spec.name not in ("halfnormal", "halfcauchy", "exponential"))


def check_fields(result: Result) -> list[Finding]:
    """A field is exact only for the lengths that its basis was made for."""
    findings = []
    for name, unknown in result.setup.prior.unknowns.items():
        if basis := unknown.basis:
            length = result.setup.prior.evaluate(unknown.program, result.values, {})[2]
            if np.mean((length < _SHORTEST * basis.shortest) | (length > _LONGEST * basis.longest)) > _MASS_OUTSIDE:
                message = (
                    f"The length of the field {name} has gone to {np.median(length):.3g}, outside the range of its "
                    "prior for which the field is accurate. Move that prior to cover it."
                )
                findings.append(Finding("not_converged", message))
    return findings
