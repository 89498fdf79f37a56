"""Prior sensitivity and identifiability: what the priors did to the posterior, and what the data cannot separate."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from retrodict.errors import Finding, listing
from retrodict.language.arrays import Array, Floats
from retrodict.priors.distributions.spec import DistributionSpec
from retrodict.results.result import Result

# Heuristics, each of which trades missed faults against needless warnings.
_UNMOVED_SD, _UNMOVED_MEAN, _UNMOVED_GAP = 0.9, 0.3, 0.05  # In `z`, a posterior that is still the standard normal.
_CONFLICT_SDS = 3.0  # From the prior's centre to the posterior's.
_EDGE_WIDTH, _EDGE_MASS = 0.25, 0.04  # A bound cuts a posterior that has this mass within so many sds of it.
_SHORTEST, _LONGEST, _MASS_OUTSIDE = 0.75, 1.3, 0.02  # How far a field's length may stray from its basis's range.
_THIN = 0.01  # An eigenvalue of the correlation matrix. For two parameters it means a correlation beyond 0.99.
_MOST_FINDINGS, _MOST_PARAMETERS = 3, 200
_FLAT = ("uniform", "loguniform")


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
            if draws.std() > _UNMOVED_SD and abs(draws.mean()) < _UNMOVED_MEAN and _widest_gap(draws) < _UNMOVED_GAP:
                unmoved.append(label)
            elif (edge := _cut_at(unknown.spec, prior.distribution(name, {}).support, draws)) is not None:
                message = f"The posterior of {label} runs into the edge of its prior at {edge:g}."
                findings.append(Finding("prior_cuts", f"{message} Widen {stated}, unless that is a physical limit."))
            elif abs(draws.mean()) > _CONFLICT_SDS and _pulls(unknown.spec, draws):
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


def _cut_at(spec: DistributionSpec, bounds: tuple[Array, Array], z: Floats) -> float | None:
    """The bound that the user set, if the posterior is still dense there."""
    for key, side, bound in zip(("lower", "upper"), (1, -1), bounds, strict=True):
        inset = special.ndtr(side * z)
        if (spec.name in _FLAT or key in spec.arguments) and np.mean(inset < _EDGE_WIDTH * inset.std()) > _EDGE_MASS:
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


def check_tradeoffs(draws: Mapping[str, Floats]) -> tuple[list[Finding], set[str]]:
    """The findings, and the parameters that they name."""
    draws = {name: x for name, x in list(draws.items())[:_MOST_PARAMETERS] if 0 < x.std() < np.inf}
    findings: list[Finding] = []
    named: set[str] = set()
    while len(findings) < _MOST_FINDINGS and len(draws) > 1 and _thinnest(draws)[0] < _THIN:
        involved = _fewest(draws)
        findings.append(_finding(involved))
        named |= set(involved)
        draws = {name: x for name, x in draws.items() if name not in involved}
    return findings, named


def _thinnest(draws: Mapping[str, Floats]) -> tuple[float, Floats, Floats, bool]:
    """The least eigenvalue, its vector, its table, and whether that is in logs, where products are straight."""
    table, options = np.array(list(draws.values())), []
    signed = np.all(table > 0, axis=1) | np.all(table < 0, axis=1)
    logs = np.where(signed[:, None], np.log(np.abs(table) + 1e-300), table)
    for form in [table, logs] if signed.any() else [table]:
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(np.corrcoef(form)))
        options.append((float(eigenvalues[0]), eigenvectors[:, 0], form, form is logs))
    return min(options, key=lambda option: option[0] * (2 if option[3] else 1))


def _fewest(draws: Mapping[str, Floats]) -> Mapping[str, Floats]:
    """Drop the parameters that the ridge does not need, the slightest first."""
    names = list(draws)
    for index in np.argsort(np.abs(_thinnest(draws)[1])):
        rest = {name: x for name, x in draws.items() if name != names[index]}
        if len(rest) > 1 and _thinnest(rest)[0] < _THIN:
            draws = rest
    return draws


def _finding(draws: Mapping[str, Floats]) -> Finding:
    names, (_, direction, table, in_logs) = list(draws), _thinnest(draws)
    weights = direction / table.std(axis=1)
    weights /= weights[0]
    logged = [in_logs and bool(np.all(x > 0) or np.all(x < 0)) for x in draws.values()]
    if all(logged):
        factors = (
            f"{'*' if w > 0 else '/'}{name}{_unless_one('^{}', w)}" for name, w in zip(names, weights, strict=True)
        )
        combination = "".join(factors)[1:]
    else:
        terms = [f"log({name})" if log else name for name, log in zip(names, logged, strict=True)]
        parts = (
            f" {'+' if w > 0 else '-'} {_unless_one('{}*', w)}{term}" for term, w in zip(terms, weights, strict=True)
        )
        combination = "".join(parts)[3:]
    strength = f" (correlation {np.ravel(np.corrcoef(table))[1]:.4g})" if len(names) == 2 else ""
    return Finding(
        "correlated",
        f"{', '.join(names[:-1])} and {names[-1]} trade off{strength}: the data fix {combination} far better than "
        "any one of them. Quote them together, fix one, or ask `retrodict suggest` for a reading that separates them.",
    )


def _unless_one(form: str, weight: float) -> str:
    return "" if abs(abs(weight) - 1) < 0.015 else form.format(f"{abs(weight):.3g}")
