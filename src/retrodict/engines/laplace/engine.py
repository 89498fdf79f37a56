"""The `laplace` engine: the modes, a normal distribution about each, and a test of those by importance sampling."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.engines.laplace.gauss_newton import Peak
from retrodict.engines.laplace.search import find_peaks
from retrodict.engines.optimise.objective import affordable
from retrodict.inference.engine import Draws, num_kept, only_nuts
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Floats
from retrodict.numerics import weights
from retrodict.numerics.rows import in_batches, joined
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOST_SEARCHED = 60
"""Unknowns, up to which the full search for modes is made. Beyond, a few Gauss-Newton climbs stand in."""
_DEGREES, _WIDENING = 4, 1.5  # Of the Student's t whose draws look for mass that the normal misses.
_SAME = 0.04  # The sd of the log weights, which bounds the shift of any mean in sds, below which none are needed.
_LEAST_EFFICIENCY, _MOST_ROUNDS, _MOST_REJECTIONS = 0.15, 12, 200
_FIRST_SECONDS, _SECONDS, _LEAST_TRIED = 2.0, 30.0, 16
_BATCH = 4_000_000  # Numbers in the draws of one call.


@dataclass(frozen=True, kw_only=True)
class Laplace:
    """A quick look at any model. It has converged only if runs at its draws show it to be near the posterior."""

    def refuses(self, target: Target) -> str | None:
        if target.latent:
            return only_nuts("laplace")
        if target.prior.discrete:
            return 'A whole-number parameter has no Laplace approximation. Leave the engine to "auto".'
        return None

    def run(self, target: Target, context: Context) -> Draws:
        peaks, doubt = find_peaks(Derivatives(target), context, MOST_SEARCHED)
        doubt = doubt or (None if peaks[0].is_reached else _UNREACHED)
        mixture = _Mixture(target, peaks)
        count = min(
            affordable(target, _FIRST_SECONDS, _LEAST_TRIED, 400), context.runs_left, num_kept(target.dimension)
        )
        details: State = {"modes": len(peaks), "rank": len(peaks[0].normal.sds)}
        faults = [doubt or _UNTESTED]
        if count >= _LEAST_TRIED and not doubt:
            context.progress("Testing the approximation", 0, None)
            first = context.once("trial", lambda rng: mixture.weighed(count, rng))
            spread = float(np.nan_to_num(np.std(np.fmax(first["ratios"], -1e9))))
            details["log_weight_sd"] = spread
            if spread < _SAME:
                evidence = weights.log_mean(first["ratios"]), spread / math.sqrt(count) + spread**2 + 1e-6
                return mixture.draws(context, details, [], evidence)
            if corrected := _corrected(mixture, first, context, details):
                return corrected
            faults = [
                "These are draws from a normal approximation, which sampling did not confirm: the log of its ratio to "
                f"the posterior has an sd of {min(spread, 1e6):.2g}. Take its intervals as rough. "
                'For the posterior itself, leave the engine to "auto".'
            ]
        return mixture.draws(context, details, faults, (None, None))


_UNTESTED = "No runs were left to test the normal approximation. Raise max_runs, or remove it."
_UNREACHED = 'The climb stopped short of a mode, as at a cliff or a corner. Leave the engine to "auto".'


class _Mixture:
    def __init__(self, target: Target, peaks: list[Peak]) -> None:
        self.target, self._normals = target, [peak.normal for peak in peaks]
        self._shares = weights.normalised(np.array([peak.log_mass for peak in peaks]))
        # Among very many axes, draws from a wider distribution would get no weight at all.
        self._wide_share = 0.2 * (target.dimension <= MOST_SEARCHED)

    def sample(self, count: int, rng: Generator, wide_share: float = 0.0) -> Floats:
        z = rng.standard_normal((count, self.target.dimension))
        if wide_share:
            scales = _WIDENING * np.sqrt(_DEGREES / rng.chisquare(_DEGREES, count))
            z *= np.where(rng.random(count) < wide_share, scales, 1.0)[:, None]
        chosen = weights.resample(self._shares, count, rng)
        for index, normal in enumerate(self._normals):
            z[chosen == index] = normal.coloured(z[chosen == index])
        return z

    def weighed(self, count: int, rng: Generator) -> State:
        """Draws, the log ratios of the posterior to the normals there, and the draws' log importance weights."""
        z, size = self.sample(count, rng, self._wide_share), self.target.dimension
        squares = np.array([np.square(normal.whitened(z)).sum(1) for normal in self._normals])
        heights = np.log(self._shares + 1e-300) - [normal.log_determinant for normal in self._normals]
        constant = math.lgamma((_DEGREES + size) / 2) - math.lgamma(_DEGREES / 2)
        constant -= size / 2 * math.log(_DEGREES * _WIDENING**2 / 2)
        wide = constant - (_DEGREES + size) / 2 * np.log1p(squares / (_DEGREES * _WIDENING**2))
        narrow, wide = (weights.log_sum_exp(heights[:, None] + shape, 0) for shape in (-squares / 2, wide))
        with np.errstate(divide="ignore"):
            proposal = np.logaddexp(np.log1p(-self._wide_share) + narrow, np.log(self._wide_share) + wide)
        posterior = self.target.log_likelihood(z) - np.square(z).sum(1) / 2
        return {"z": z, "ratios": posterior - narrow, "log_weights": posterior - proposal}

    def draws(self, context: Context, details: State, faults: list[str], evidence: tuple[float | None, ...]) -> Draws:
        """From the normals themselves. Of very many axes only some draws are kept, but all are summarised."""
        target, rng, count = self.target, context.rng("draws"), 2 * context.ess
        z, figures = self._allowed(min(count, num_kept(target.dimension)), rng), None
        if len(z) < count and target.dimension > MOST_SEARCHED and not target.likelihood.derived_needs_model:

            def summarised(some: np.ndarray) -> dict[str, Floats]:
                z = self._allowed(len(some), rng)
                return reported(target, z, completed(target, z, rng))

            is_wanted = bool(target.likelihood.derived_names or len(target.prior.axes_without_fields))
            found = in_batches(summarised, _BATCH // target.dimension, np.arange(count)) if is_wanted else {}
            figures = {name: x[None] for name, x in found.items()}
        return Draws(
            z=z[None],
            reported=figures,
            ess=min((x.size for x in (figures or {}).values()), default=len(z)),
            faults=faults,
            log_evidence=evidence[0],
            log_evidence_error=evidence[1],
            details=details,
        )

    def _allowed(self, count: int, rng: Generator) -> Floats:
        """By rejection. Where `require` leaves next to none of the normals, a mode stands in."""
        z = self.sample(count, rng)
        cut = np.flatnonzero(~self.target.allowed(z))
        for _ in range(_MOST_REJECTIONS):
            if not len(cut):
                break
            z[cut] = self.sample(len(cut), rng)
            cut = cut[~self.target.allowed(z[cut])]
        z[cut] = self._normals[0].mean
        return z


def _corrected(mixture: _Mixture, first: State, context: Context, details: State) -> Draws | None:
    """Importance resampling, if the weights are even enough to reach the effective size cheaply."""
    target, found = mixture.target, first
    most = min(
        affordable(target, _SECONDS, 0, round(3 * context.ess / _LEAST_EFFICIENCY)), 20 * _BATCH // target.dimension
    )
    for number in range(_MOST_ROUNDS):
        log_weights, z = found["log_weights"], found["z"]
        if weights.effective_size(log_weights) < _LEAST_EFFICIENCY * len(z):
            return None
        watched = z[:, :MOST_SEARCHED] if target.prior.num_terms else z
        shares, rng = weights.normalised(log_weights), context.rng("resampling", number)
        chosen = weights.resample(shares, max(len(z) // 2, 2 * context.ess), rng)
        if (size := weights.resampled_size(watched, chosen)) >= context.ess:
            k = weights.pareto_k(log_weights)
            if not k < 0.5:
                return None
            return Draws(
                z=z[chosen][None],
                ess=size,
                log_evidence=weights.log_mean(log_weights),
                log_evidence_error=weights.log_mean_error(log_weights),
                details=details | {"pareto_k": k},
            )
        more = math.ceil(len(z) * (1.15 * context.ess / size - 1))
        if len(z) + more > most or more > context.runs_left:
            return None
        found = joined([found, context.once(f"round {number}", partial(mixture.weighed, more))])
    return None
