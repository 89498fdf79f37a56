"""Combinations of parameters that the data cannot separate."""

from collections.abc import Mapping

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.problem.finding import Finding

_THIN = 0.01
"""An eigenvalue of the correlation matrix. For two parameters it means a correlation beyond 0.99."""
_MOST_FINDINGS, _MOST_PARAMETERS = 3, 200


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
    for form, in_logs in [(table, False), (logs, True)][: 1 + signed.any()]:
        sizes, directions = np.linalg.eigh(np.nan_to_num(np.corrcoef(form)))
        options.append((float(sizes[0]), directions[:, 0], form, in_logs))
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
