"""Identifiability: the combinations of parameters that the data fix, and whose parts they do not."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from retrodict.errors import Finding
from retrodict.language.arrays import Floats
from retrodict.results.findings.ridges import MOST_NAMED, is_tied, product_text, sum_text, thinnest_sum

Named: TypeAlias = Mapping[str, Floats]
_THIN = 0.01  # An eigenvalue of the correlation matrix. For two parameters it means a correlation beyond 0.99.
_THINNER = 5  # By so much a curved ridge must beat a straight one, to be named in its place.
_MOST_FINDINGS, _MOST_PARAMETERS, _MOST_CURVED = 3, 200, 16


def check_tradeoffs(draws: Named) -> tuple[list[Finding], set[str]]:
    """The findings, and the parameters that they name."""
    draws = {name: x for name, x in list(draws.items())[:_MOST_PARAMETERS] if 0 < x.std() < np.inf}
    findings: list[Finding] = []
    named: set[str] = set()
    while len(findings) < _MOST_FINDINGS and len(draws) > 1:
        if not (is_ridge := next((test for test in (_is_straight, _is_curved) if test(draws)), None)):
            break
        involved = _fewest(draws, is_ridge)
        findings.append(_finding(involved))
        named |= set(involved)
        draws = {name: x for name, x in draws.items() if name not in involved}
    return findings, named


def _is_straight(draws: Named) -> bool:
    return _thinnest(draws)[0] < _THIN


def _is_curved(draws: Named) -> bool:
    return len(draws) <= _MOST_CURVED and any(is_tied(table, _THIN) for table in _scales(draws))


def _scales(draws: Named) -> list[Floats]:
    """The draws (parameter, draw) as they are, and then in logs, where products are straight, if any has one sign."""
    table = np.array(list(draws.values()))
    signed = np.all(table > 0, axis=1) | np.all(table < 0, axis=1)
    return [table, np.where(signed[:, None], np.log(np.abs(table) + 1e-300), table)] if signed.any() else [table]


def _thinnest(draws: Named) -> tuple[float, Floats, Floats, bool]:
    """The least eigenvalue, its vector, its table, and whether that is in logs."""
    options = []
    for in_logs, table in zip((False, True), _scales(draws), strict=False):
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(np.corrcoef(table)))
        options.append((float(eigenvalues[0]), eigenvectors[:, 0], table, in_logs))
    return min(options, key=lambda option: option[0] * (2 if option[3] else 1))


def _fewest(draws: Named, is_ridge: Callable[[Named], bool]) -> Named:
    """Drop the parameters that the ridge does not need, the slightest first."""
    names = list(draws)
    for index in np.argsort(np.abs(_thinnest(draws)[1])):
        rest = {name: x for name, x in draws.items() if name != names[index]}
        if len(rest) > 1 and is_ridge(rest):
            draws = rest
    return draws


def _finding(draws: Named) -> Finding:
    names, (straight, direction, table, in_logs) = list(draws), _thinnest(draws)
    curved, terms, weights = thinnest_sum(names, _scales(draws)[0]) if len(names) <= MOST_NAMED else (1, [], direction)
    combination, strength = "a curved combination of them", ""
    if curved < _THIN and (straight >= _THIN or _THINNER * curved < straight):
        combination = sum_text(terms, weights)
    elif straight < _THIN:
        weights = direction / table.std(axis=1)
        logged = [in_logs and bool(np.all(x > 0) or np.all(x < 0)) for x in draws.values()]
        terms = [f"log({name})" if log else name for name, log in zip(names, logged, strict=True)]
        combination = product_text(names, weights / weights[0]) if all(logged) else sum_text(terms, weights)
        strength = f" (correlation {np.ravel(np.corrcoef(table))[1]:.4g})" if len(names) == 2 else ""
    return Finding(
        "correlated",
        f"{', '.join(names[:-1])} and {names[-1]} trade off{strength}: the data fix {combination} far better than "
        "any one of them. Quote them together, fix one, or ask `retrodict suggest` whether any reading separates them.",
    )
