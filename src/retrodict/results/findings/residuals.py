"""Does the model describe the data? Judged on residuals as normal scores, which serve for any noise."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from retrodict.errors import listing
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.printer import show
from retrodict.language.tree import names_in, symbols_in
from retrodict.likelihood.observation import Observation
from retrodict.problem.finding import Finding
from retrodict.results.result import Result

FALSE_ALARMS = 0.01
"""How often each kind of check may speak up about a right model, over all observed columns together."""
_NUM_WAVES = 6
_LARGEST_SCORE = 1e6


@dataclass(frozen=True)
class Residuals:
    observation: Observation
    scores: Floats
    """The posterior mean of each reading's normal score."""
    play: Floats
    """(draw, reading): how the scores move with the draws. `play.T @ play` estimates the fit's hat matrix."""


def residuals(result: Result) -> list[Residuals]:
    values, predictions = result.fitted_draws(200)
    likelihood, found = result.setup.likelihood, []
    if len(predictions) < 2:
        return []
    for o, noise in zip(likelihood.observations, likelihood.noise(values, predictions), strict=True):
        with np.errstate(all="ignore"):
            scores = np.broadcast_to(noise.to_normal(o.observed), (len(predictions), o.size))
            # Far out, a count's tail probability underflows; the plain residual then serves.
            scores = (
                scores
                if np.isfinite(scores).all()
                else np.where(np.isfinite(scores), scores, noise.residual(o.observed))
            )
        scores = np.clip(np.nan_to_num(scores), -_LARGEST_SCORE, _LARGEST_SCORE)
        play = (scores - scores.mean(0)) / np.maximum(scores.std(0, ddof=1), 1) / np.sqrt(len(scores) - 1)
        found.append(Residuals(o, scores.mean(0), play))
    return found


def check_residuals(result: Result) -> list[Finding]:
    every = residuals(result)
    unknowns = set(result.setup.prior.unknowns)
    return [finding for some in every for finding in _check(some, FALSE_ALARMS / len(every), unknowns)]


def _check(found: Residuals, level: float, unknowns: set[str]) -> list[Finding]:
    o, findings = found.observation, []
    coarse = o.spec.family.discrete or any(key.startswith("censored") for key in o.spec.arguments)
    outlying = _outliers(found.scores, level, coarse)
    scores, play = found.scores[~outlying], found.play[:, ~outlying]
    if (freedom := _freedom(play)) < 0.5:
        return []
    size = np.sqrt(scores @ scores / freedom)
    too_big = special.chdtrc(freedom, scores @ scores) < level / 2 and size > 1.1
    too_small = special.chdtr(freedom, scores @ scores) < level / 2 and size < 0.9 and freedom > 3 and not coarse
    columns = {name: o.row_set.columns[name][~outlying] for name in names_in(*o.spec.signal) if name not in unknowns}
    # Where the noise hardly shows, what pattern is left comes from rounding, censoring or the draws themselves.
    pattern = _pattern(o.name, scores, play, columns, level, too_big) if size > (0.7 if coarse else 0.25) else []
    if outlying.any() and o.row_set.rows is not None and not any(finding.kind == "misfit" for finding in pattern):
        worst = np.flatnonzero(outlying)[np.argsort(-np.abs(found.scores[outlying]))]
        rows = listing((f"{o.row_set.rows[i]} ({found.scores[i]:+.1f} sd)" for i in worst[:1000]), 5)
        message = f"{o.row_set.place} lies far from the model in row{'s' * (len(worst) > 1)} {rows}."
        findings.append(Finding("outlier", f"{message} Check the reading; if it is real, use student_t noise."))
    if too_small or (too_big and not pattern):
        findings.append(_wrong_size(o, size, unknowns))
    return pattern + findings


def _freedom(play: Floats) -> float:
    """The number of readings, less what the fit has used up."""
    return play.shape[1] - float(np.sum(play**2))


def _outliers(scores: Floats, level: float, coarse: bool) -> np.ndarray:
    """Far out both for the stated noise and for the scatter of the rest, which one wild reading cannot inflate."""
    chance = level / (2 * len(scores))
    typical = 1.4826 * np.median(np.abs(scores - np.median(scores)))
    limit = -special.ndtri(chance) * max(1.0, typical)
    if len(scores) >= 8 and not coarse:  # An estimated noise level has grown to cover the outlier.
        limit = min(limit, max(2.3, -special.stdtrit(0.37 * len(scores), chance) * typical))
    outlying = np.abs(scores - np.median(scores)) > limit
    return outlying & (np.abs(scores) > 2.3) & (outlying.sum() <= max(1, len(scores) // 10)) & (len(scores) > 3)


def _pattern(
    name: str, scores: Floats, play: Floats, columns: dict[str, np.ndarray], level: float, too_big: bool
) -> list[Finding]:
    """A smooth trend along a condition is a misfit; short runs of like residuals are correlated noise."""
    codes = {key: np.unique(column, return_inverse=True)[1] for key, column in columns.items()}
    codes = {key: code for key, code in codes.items() if code.any()}
    if len(scores) < 8 or not codes:
        return []
    level /= len(codes)
    series = {key: _series(codes, key) for key in codes}
    trends = {key: _trend(scores, play, codes[key], series[key]) for key in codes}
    ordered = [key for key, code in codes.items() if code.max() >= 4 and not is_text(columns[key])]
    links = {key: _excess_link(scores, play, np.lexsort([codes[key], series[key]])) for key in ordered}
    along = [key for key in sorted(trends, key=trends.__getitem__) if trends[key] < level][:3]
    closest = max(links, key=links.__getitem__, default="")
    linked = links.get(closest, 0) > max(0.1, -special.ndtri(level) / np.sqrt(_freedom(play)))
    if along or (linked and too_big):
        message = (
            f"The model misses {name}: the residuals follow a pattern along "
            f"{' and '.join(along) or closest}. The error bars assume that it fits, so they are too "
            "narrow. Look at the residual plot and add what the model lacks."
        )
        return [Finding("misfit", message)]
    if not linked:
        return []
    message = (
        f"Neighbouring residuals of {name} along {closest} are correlated ({links[closest]:.2f}), so the error bars "
        f"are too narrow. If the noise drifts, add correlation=exp(-lag({closest})/tau) with a prior on tau; "
        "if not, the model lacks a term."
    )
    return [Finding("correlated_residuals", message)]


def _series(codes: dict[str, np.ndarray], along: str) -> np.ndarray:
    """Numbers each reading's series: its setting of the conditions with few values, such as wells or experiments."""
    series = np.zeros(len(codes[along]), int)
    for code in codes.values():
        if code.max() < min(codes[along].max(), len(code) / 3):
            series = np.unique(series * len(code) + code, return_inverse=True)[1]
    return series


def _link(scores: Floats) -> float:
    return float(scores[1:] @ scores[:-1] / max(float(scores @ scores), 1e-300))


def _excess_link(scores: Floats, play: Floats, order: np.ndarray) -> float:
    """The correlation of neighbours, less that which the fit itself puts into independent noise."""
    expected = -np.sum(play[:, order[1:]] * play[:, order[:-1]]) / _freedom(play)
    return min(1.0, _link(scores[order]) - float(expected))


def _trend(scores: Floats, play: Floats, code: np.ndarray, series: np.ndarray) -> float:
    """The chance of so much of the residuals lying in a few slow waves along a condition, and in series' offsets."""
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
    in_waves = max(1.0, basis.shape[1] - float(np.sum((play @ basis) ** 2)))
    in_rest = _freedom(play) - in_waves
    if in_rest < 1 or explained < 0.01 * left:  # Among a million readings, even too slight a trend is significant.
        return 1.0
    link = np.clip(_link(rest[np.lexsort([code, series])]), 0, 0.75)  # Correlated noise makes slow waves too.
    ratio = explained / in_waves / (left / in_rest) * (1 - link) / (1 + link)
    return float(special.fdtrc(in_waves, in_rest, ratio))


def _wrong_size(o: Observation, size: float, unknowns: set[str]) -> Finding:
    spread = [node for key, node in o.spec.arguments.items() if key in ("sd", "sd_of_log", "scale")]
    if o.spec.name in ("poisson", "binomial"):
        remedy = "Use negative_binomial noise, or add what the model lacks."
    elif spread and not symbols_in(*spread) & unknowns:
        remedy = f"Have their scale estimated: write s*({show(spread[0])}) with a prior on s."
    else:
        remedy = "Widen the prior on the noise, or give this column a noise level of its own."
    kind, effect = ("small", "narrow") if size > 1 else ("large", "wide")
    return Finding(
        f"uncertainty_too_{kind}",
        f"{o.name} scatters {size:.2g} times as much as its noise says, so the stated uncertainties are too {kind} "
        f"and the error bars too {effect}. {remedy}",
    )
