"""The engine for any model that is cheap to run."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retrodict.engines.importance.chains import run_chains
from retrodict.engines.importance.coverage import coverage_points
from retrodict.engines.importance.degenerate import (
    fits_exactly,
    has_readings_to_spare,
    ignored_parameters,
    without_peaks,
)
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.sampler import ImportanceSampler
from retrodict.engines.importance.sweep import Sweep, fit_sweeps
from retrodict.engines.importance.tempering import temper
from retrodict.engines.importance.transport import draws_needed
from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.search import ModeSearch, find_modes
from retrodict.engines.optimise.separation import MAX_SEPARATED, separate_modes
from retrodict.errors import ProblemError, listing
from retrodict.inference.engine import Draws, only_nuts
from retrodict.inference.target import Target
from retrodict.numerics.modes import log_standard_normal
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_DIMENSION, MAX_BESIDE_SWEEPS = 200, 6
MIN_PARTICLES, MAX_PARTICLES = 200, 200_000
SURPLUS_SECONDS, IMPORTANCE_SECONDS, TEMPERING_SECONDS = 2.0, 30.0, 60.0
"""As `affordable` reckons them: for draws beyond the size asked for, and for each way of sampling to give up."""
_EXACT_FIT = (
    "The model fits the readings exactly, so the noise tends to zero and there is no posterior to sample. "
    "Fix the noise in [define], or give it a prior with a lower bound, such as loguniform."
)


@dataclass(frozen=True, kw_only=True)
class Smc:
    """Find the modes, then weigh draws from a mixture fitted to them; temper where that fails. Needs no gradients."""

    num_particles: int = 2000
    """The least number for tempering. More find smaller modes; more are taken anyway in many dimensions."""

    def __post_init__(self) -> None:
        if not MIN_PARTICLES <= self.num_particles <= MAX_PARTICLES:
            raise ProblemError(
                f"num_particles is {self.num_particles}. Give {MIN_PARTICLES} to {MAX_PARTICLES:,}, or remove it."
            )

    def refuses(self, target: Target) -> str | None:
        if target.latent:
            return only_nuts("smc")
        if target.dimension > MAX_DIMENSION and not target.start:
            return (
                f"smc serves up to {MAX_DIMENSION} unknowns, and this problem has {target.dimension}. "
                "Use nuts, with a model that has gradients."
            )
        return None

    def run(self, target: Target, context: Context) -> Draws:
        found = find_modes(target, context)
        if context.once("exact", lambda rng: {"exact": fits_exactly(target, found.modes[0].z)})["exact"]:
            if has_readings_to_spare(target):
                return Draws(z=found.modes[0].z[None, None], ess=1, faults=[_EXACT_FIT], has_unresolved_modes=True)
            found = without_peaks(target, context)
        draws = self._sample(target, context, found)
        if not len(draws.flat):
            draws = replace(draws, z=np.array([[mode.z for mode in found.modes]]))
        draws = replace(draws, z=found.group.scattered(draws.flat, context.rng("mirror images"))[None])
        unresolved = found.doubt or _needle(target, context, found, draws)
        faults = [unresolved] if unresolved else [_advice(fault, target, context) for fault in draws.faults]
        modes, findings = list[State](), found.group.findings(target.prior)
        if draws.converged and len(found.group) <= MAX_SEPARATED:
            modes, separate = separate_modes(target.prior, found.every_mode, draws.flat)
            findings = separate + findings
        details = draws.details | {"starts": found.num_starts, "modes": modes, "unresolved_modes": bool(unresolved)}
        return replace(draws, faults=faults, has_unresolved_modes=bool(unresolved), findings=findings, details=details)

    def _sample(self, target: Target, context: Context, found: ModeSearch) -> Draws:
        # Beyond the size asked for, more draws make the quantiles steadier; they are taken where they are cheap.
        goal = affordable(target, SURPLUS_SECONDS, int(1.25 * context.ess), int(2.3 * context.ess))
        budget = max(affordable(target, IMPORTANCE_SECONDS, 60_000, 250_000), 30 * goal)
        modes = () if found.lines else found.modes  # Those along which ridges may be followed.
        sampler = ImportanceSampler(
            target=target, context=context, modes=modes, group=found.group, goal=goal, budget=budget
        )
        mixture = _first_proposal(target, context, found)
        draws, mixture, coverage = sampler.run(mixture, coverage_points(found.modes))
        # The optimiser is blind along counts and steps, and a sweep to a second axis of the same kind. There tempering
        # looks for what they missed.
        sighted = not (target.prior.discrete or found.flat_axes or len(found.lines) > 1)
        if (sighted and draws.converged) or target.start or found.doubt:
            return draws

        count = max(self.num_particles, context.ess, 2 * draws_needed(target.dimension))
        most = count * affordable(target, TEMPERING_SECONDS / count, 100, 1600)
        if not (tempered := temper(target, context, count, _allowance(context, "tempering", most))):
            return draws
        particles, fitted = tempered
        sampler = replace(sampler, context=context.within("tempered"), modes=(), budget=budget // 2)
        draws, _, _ = sampler.run(Mixture.of_parts([(0.0, fitted), (-1.0, mixture)]), coverage)
        if draws.converged:
            return draws

        highest = (particles["log_likelihood"] + log_standard_normal(particles["z"])).max()
        if highest < found.modes[0].log_density - 30 - 2 * target.dimension:
            return draws  # Tempering never found the heaviest mode, and its chains would not either.
        return (
            run_chains(target, context, particles, fitted, coverage, found.group, _allowance(context, "chains", most))
            or draws
        )


def _allowance(context: Context, stage: str, most: int) -> int:
    """Recorded, so that a resumed stage plans with the runs that were left when it began."""
    return int(context.once(f"runs for {stage}", lambda rng: {"runs": min(most, context.runs_left)})["runs"])


def _first_proposal(target: Target, context: Context, found: ModeSearch) -> Mixture:
    modes = found.modes[:MAX_BESIDE_SWEEPS] if found.lines else found.modes
    parts = [(mode.log_mass, Mixture.of_mode(mode)) for mode in modes]
    for index, line in enumerate(found.lines):
        fit = partial(fit_sweeps, target, line, found.modes, most_runs=context.runs_left // 4)
        context.progress("Sweeping", index, len(found.lines))
        swept = context.once(f"sweep {index}", fit)
        parts.append((swept["log_mass"], Mixture([Sweep(**each) for each in swept["sweeps"]], np.array([0.8, 0.2]))))
    return Mixture.of_parts(parts)


def _needle(target: Target, context: Context, found: ModeSearch, draws: Draws) -> str | None:
    """Why a mode may have been missed where nothing points to it, however well those found were sampled."""

    def check(rng: np.random.Generator) -> State:
        return {"names": ignored_parameters(target, found.flat_axes, draws.flat, rng)}

    # Interpolated runs are flat where there are none, and their model gives its own verdict.
    suspect = found.flat_axes and draws.converged and not (target.runs and target.runs.is_closed)
    if suspect and (names := context.once("needle", check)["names"]):
        return (
            f"No value tried for {listing(names)} changes the fit, so a narrow range that explains the data may have "
            "been missed. Narrow the priors to where the data lie, or give a `start` there. If the data really say "
            "nothing about it, move it to [define]."
        )
    return None


def _advice(fault: str, target: Target, context: Context) -> str:
    if context.max_runs and context.runs_left < context.max_runs / 2:
        return f"The budget of {context.max_runs:,} model runs was too small: {fault}. Raise max_runs, or remove it."
    return (
        f"Sampling did not settle: {fault}. Narrow the priors, fix parameters that the data cannot tell apart, or "
        f"fit the combinations that they do determine.{' The nuts engine may also serve.' if target.gradient else ''}"
    )
