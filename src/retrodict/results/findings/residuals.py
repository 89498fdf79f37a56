"""Goodness of fit, judged on quantile residuals: the readings as normal scores, which serve for any noise."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import special

from retrodict.errors import Finding, listing
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.tree import names_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import Columns
from retrodict.results.findings import remedies
from retrodict.results.result import Result

FALSE_ALARMS = 0.01
"""How often each kind of check may speak up about a right model, over all observed columns together."""
_LARGEST_SCORE = 1e6
_MAD_TO_SD, _MAD_EFFICIENCY = 1.4826, 0.37  # Of the median absolute deviation of normal draws.
# The rest are heuristics, each of which trades missed faults against needless warnings.
_NUM_WAVES = 6  # Cosines in the test for a trend.
_MIN_READINGS = 8  # For a pattern, or a robust estimate of the scatter.
_MIN_OUTLIER = 2.3  # In sds.
_TOO_SMALL, _TOO_BIG = 0.9, 1.1  # Scatter over stated noise. Between these it is not reported, however significant.
_MIN_AUTOCORRELATION, _MIN_TREND = 0.1, 0.01  # Likewise for a pattern. The second is a ratio of sums of squares.
_MIN_SCATTER, _MIN_COARSE_SCATTER = 0.25, 0.7  # Below this, a pattern comes from rounding, censoring or the draws.


@dataclass(frozen=True)
class Residuals:
    observation: Observation
    scores: Floats
    """The posterior mean of each reading's normal score."""
    hat_root: Floats
    """(draw, reading): how the scores move with the draws. `hat_root.T @ hat_root` estimates the fit's hat matrix."""


def residuals(result: Result) -> list[Residuals]:
    values, predictions = result.fitted_draws(200)
    likelihood, found = result.setup.likelihood, []
    if len(predictions) < 2:
        return []
    for o, noise in likelihood.noise(values, predictions).items():
        with np.errstate(all="ignore"):
            scores = np.broadcast_to(noise.to_normal(o.observed), (len(predictions), o.size))
            if not np.isfinite(scores).all():  # Far out, a count's tail probability underflows.
                scores = np.where(np.isfinite(scores), scores, noise.residual(o.observed))
        scores = np.clip(np.nan_to_num(scores), -_LARGEST_SCORE, _LARGEST_SCORE)
        hat_root = (scores - scores.mean(0)) / np.maximum(scores.std(0, ddof=1), 1) / np.sqrt(len(scores) - 1)
        found.append(Residuals(o, scores.mean(0), hat_root))
    return found


def check_residuals(result: Result) -> list[Finding]:
    every = residuals(result)
    return [finding for some in every for finding in _check(some, FALSE_ALARMS / len(every), result.setup)]


def _check(found: Residuals, level: float, setup: Setup) -> list[Finding]:
    o, findings, unknowns = found.observation, [], setup.prior.unknowns
    coarse = o.spec.family.discrete or any(key.startswith("censored") for key in o.spec.arguments)
    outlying = _outliers(found.scores, level, coarse)
    scores, hat_root = found.scores[~outlying], found.hat_root[:, ~outlying]
    if (dof := _residual_dof(hat_root)) < 0.5:
        return []
    size = np.sqrt(scores @ scores / dof)
    too_big = special.chdtrc(dof, scores @ scores) < level / 2 and size > _TOO_BIG
    too_small = special.chdtr(dof, scores @ scores) < level / 2 and size < _TOO_SMALL and dof > 3 and not coarse
    columns = {name: o.row_set.columns[name][~outlying] for name in names_in(*o.spec.signal) if name not in unknowns}
    shows_noise = size > (_MIN_COARSE_SCATTER if coarse else _MIN_SCATTER)
    pattern = _pattern(o, scores, hat_root, columns, level, too_big, unknowns) if shows_noise else []
    if outlying.any() and o.row_set.rows is not None and not any(finding.kind == "misfit" for finding in pattern):
        worst = np.flatnonzero(outlying)[np.argsort(-np.abs(found.scores[outlying]))]
        rows = listing((f"{o.row_set.rows[i]} ({found.scores[i]:+.1f} sd)" for i in worst[:1000]), 5)
        message = f"{o.row_set.place} lies far from the model in row{'s' if len(worst) > 1 else ''} {rows}."
        findings.append(Finding("outlier", f"{message} {remedies.for_outlier(o)}"))
    if too_small or (too_big and not pattern):
        findings.append(_wrong_size(o, size, setup))
    return pattern + findings


def _residual_dof(hat_root: Floats) -> float:
    """Residual degrees of freedom: the number of readings less the trace of the hat matrix."""
    return hat_root.shape[1] - float(np.sum(hat_root**2))


def _outliers(scores: Floats, level: float, coarse: bool) -> np.ndarray:
    """Far out both for the stated noise and for the scatter of the rest, which one wild reading cannot inflate."""
    chance = level / (2 * len(scores))
    robust_sd = _MAD_TO_SD * np.median(np.abs(scores - np.median(scores)))
    limit = -special.ndtri(chance) * max(1.0, robust_sd)
    if len(scores) >= _MIN_READINGS and not coarse:  # An estimated noise level has grown to cover the outlier.
        limit = min(limit, max(_MIN_OUTLIER, -special.stdtrit(_MAD_EFFICIENCY * len(scores), chance) * robust_sd))
    outlying = np.abs(scores - np.median(scores)) > limit
    are_few = outlying.sum() <= max(1, len(scores) // 10) and len(scores) > 3
    return outlying & (np.abs(scores) > _MIN_OUTLIER) & are_few


def _pattern(
    o: Observation,
    scores: Floats,
    hat_root: Floats,
    columns: Columns,
    level: float,
    too_big: bool,
    unknowns: Collection[str],
) -> list[Finding]:
    """A smooth trend along a condition is a misfit; short runs of like residuals are correlated noise."""
    codes = {key: np.unique(column, return_inverse=True)[1] for key, column in columns.items()}
    codes = {key: code for key, code in codes.items() if code.any()}
    if len(scores) < _MIN_READINGS or not codes:
        return []
    level /= len(codes)
    series = {key: _series(codes, key) for key in codes}
    trends = {key: _trend_p_value(scores, hat_root, codes[key], series[key]) for key in codes}
    ordered = [key for key, code in codes.items() if code.max() >= 4 and not is_text(columns[key])]
    rhos = {key: _excess_autocorrelation(scores, hat_root, np.lexsort([codes[key], series[key]])) for key in ordered}
    along = [key for key in sorted(trends, key=trends.__getitem__) if trends[key] < level][:3]
    closest = max(rhos, key=rhos.__getitem__, default="")
    by_chance = -special.ndtri(level) / np.sqrt(_residual_dof(hat_root))
    is_correlated = rhos.get(closest, 0) > max(_MIN_AUTOCORRELATION, by_chance)
    if along or (is_correlated and too_big):
        message = (
            f"The model misses {o.name}: the residuals follow a pattern along "
            f"{' and '.join(along) or closest}. The error bars assume that it fits, so they are too "
            "narrow. Look at the residual plot and add what the model lacks."
        )
        return [Finding("misfit", message)]
    if not is_correlated:
        return []
    message = (
        f"Neighbouring residuals of {o.name} along {closest} are correlated ({rhos[closest]:.2f}), so the error bars "
        f"are too narrow. {remedies.for_correlation(o, closest, unknowns)}"
    )
    return [Finding("correlated_residuals", message)]


def _series(codes: dict[str, np.ndarray], along: str) -> np.ndarray:
    """Numbers each reading's series: its setting of the conditions with few values, such as wells or experiments."""
    series = np.zeros(len(codes[along]), int)
    for code in codes.values():
        if code.max() < min(codes[along].max(), len(code) / 3):
            series = np.unique(series * len(code) + code, return_inverse=True)[1]
    return series


def _autocorrelation(scores: Floats) -> float:
    return float(scores[1:] @ scores[:-1] / max(float(scores @ scores), 1e-300))


def _excess_autocorrelation(scores: Floats, hat_root: Floats, order: np.ndarray) -> float:
    """The lag-1 autocorrelation, less that which the fit itself puts into independent noise."""
    expected = -np.sum(hat_root[:, order[1:]] * hat_root[:, order[:-1]]) / _residual_dof(hat_root)
    return min(1.0, _autocorrelation(scores[order]) - float(expected))


def _trend_p_value(scores: Floats, hat_root: Floats, code: np.ndarray, series: np.ndarray) -> float:
    """F-test: the p-value of the residuals' share in a few slow cosines along a condition, and in series' offsets."""
    counts = np.bincount(code)
    position = (np.cumsum(counts) - counts / 2)[code] / len(scores)
    shapes = np.cos(np.pi * position[:, None] * np.arange(min(_NUM_WAVES, len(counts), len(scores) // 3)))
    if series.max() < min(_NUM_WAVES, len(scores) // 6):
        shapes = np.column_stack([shapes, series[:, None] == np.arange(series.max())])
    basis, sizes, _ = np.linalg.svd(shapes, full_matrices=False)
    basis = basis[:, sizes > 1e-5 * sizes[0]]
    rest = scores - basis @ (basis.T @ scores)
    explained, left = scores @ scores - rest @ rest, max(float(rest @ rest), 1e-300)
    # A flexible fit, such as a field or a network, absorbs some shapes and not others. Only the rest count as free.
    trend_dof = max(1.0, basis.shape[1] - float(np.sum((hat_root @ basis) ** 2)))
    rest_dof = _residual_dof(hat_root) - trend_dof
    if rest_dof < 1 or explained < _MIN_TREND * left:
        return 1.0
    rho = np.clip(_autocorrelation(rest[np.lexsort([code, series])]), 0, 0.75)  # Correlated noise makes slow waves too.
    ratio = explained / trend_dof / (left / rest_dof) * (1 - rho) / (1 + rho)
    return float(special.fdtrc(trend_dof, rest_dof, ratio))


def _wrong_size(o: Observation, size: float, setup: Setup) -> Finding:
    remedy = remedies.for_scatter(o, size > 1, setup.likelihood.observations, setup.prior.unknowns)
    kind, effect = ("small", "narrow") if size > 1 else ("large", "wide")
    return Finding(
        f"uncertainty_too_{kind}",
        f"{o.name} scatters {size:.2g} times as much as its noise says, so the stated uncertainties are too {kind} "
        f"and the error bars too {effect}. {remedy}",
    )
