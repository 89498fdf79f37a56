"""The engine for any model that is cheap to run."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retrodict.engines.importance.coverage import coverage_points, unreached_points
from retrodict.engines.importance.degenerate import (
    fits_exactly,
    has_readings_to_spare,
    ignored_parameters,
    without_peaks,
)
from retrodict.engines.importance.folding import Folding
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.sampler import ImportanceSampler
from retrodict.engines.importance.sweep import Product, Sweep, fit_sweeps
from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.search import ModeSearch, find_modes
from retrodict.engines.optimise.separation import MAX_SEPARATED, separate_modes
from retrodict.engines.optimise.symmetry import Group
from retrodict.engines.population.sampler import PopulationSampler
from retrodict.errors import ProblemError, listing
from retrodict.inference.engine import Draws, only_nuts
from retrodict.inference.target import Target
from retrodict.numerics.modes import Mode
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_DIMENSION, MAX_BESIDE_SWEEPS, MAX_AVERAGED = 200, 6, 24
MIN_PARTICLES, MAX_PARTICLES = 200, 200_000
SURPLUS_SECONDS, IMPORTANCE_SECONDS = 2.0, 30.0
"""As `affordable` reckons them: for draws beyond the size asked for, and for importance sampling to give up."""
_SPREAD = (
    "The posterior is spread over many peaks along several parameters at once, and two independent searches did not "
    "agree on them. Narrow the priors of periods and positions, or leave out a term that the data do not need."
)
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
        draws, doubt = self._sample(target, context, found)
        if not len(draws.flat):
            draws = replace(draws, z=np.array([[mode.z for mode in found.modes]]))
        draws = replace(draws, z=found.group.scattered(draws.flat, context.rng("mirror images"))[None])
        unresolved = doubt or _needle(target, context, found, draws)
        faults = [unresolved] if unresolved else [_advice(fault, context) for fault in draws.faults]
        modes, findings = list[State](), found.group.findings(target.prior)
        if draws.converged and len(found.group) <= MAX_SEPARATED:
            modes, separate = separate_modes(target.prior, found.every_mode, draws.flat)
            findings = separate + findings
        details = draws.details | {"starts": found.num_starts, "modes": modes, "unresolved_modes": bool(unresolved)}
        draws = replace(draws, faults=faults, findings=findings, details=details, margin=found.margin)
        is_beyond_chains = unresolved or found.lines or len(found.group) > 1 or (faults and len(found.modes) > 1)
        return replace(draws, has_unresolved_modes=True) if is_beyond_chains else replace(draws, alternatives=["nuts"])

    def _sample(self, target: Target, context: Context, found: ModeSearch) -> tuple[Draws, str | None]:
        """The draws, in any one labelling; and the search's doubt, unless tempering has settled it."""
        folding = Folding(target, found.group, found.modes[0].z)
        whole = _sampler(target, context, found.group)
        folded = replace(whole, target=folding.target, group=Group.of(target.dimension))
        # Averaging over mirror images suits mass that is spread across them, but its cost grows with their number.
        is_folded = len(found.group) > MAX_AVERAGED
        modes = folding.modes(found.modes) if is_folded else found.modes
        mixture, log_copies, is_covered = _first_proposal(target, context, found, modes)
        coverage = coverage_points(modes)
        coverage["log_mass"] += log_copies  # A mode off the lines may have as many kin as they do.
        first = replace(folded if is_folded else whole, modes=() if found.lines else modes)
        draws, coverage = first.run(mixture, coverage)
        doubt = found.doubt or (_SPREAD if found.lines and (is_folded or not is_covered) else None)
        is_blind = target.prior.discrete or found.flat_axes  # As the optimiser is, along counts and steps.
        if target.start or (found.doubt and not found.is_smooth) or (draws.converged and not (is_blind or doubt)):
            return draws, doubt
        if not is_folded:
            gain = np.log(len(found.group))
            coverage = {name: folding.fold(x) if name == "z" else x + gain for name, x in coverage.items()}
        sampler = PopulationSampler(
            target=folding.target,
            context=context.within("population"),
            modes=folding.modes(found.modes),
            peaks=found.peaks,
            count=max(self.num_particles // 2, context.ess // 2, 16 * target.dimension),
            needs_prior=bool(doubt) and not found.is_smooth,
            fold=folding.fold,
            unreached=partial(unreached_points, coverage),
        )
        chains = sampler.run()
        return chains or draws, None if chains and chains.converged else doubt


def _sampler(target: Target, context: Context, group: Group) -> ImportanceSampler:
    # Beyond the size asked for, more draws make the quantiles steadier; they are taken where they are cheap.
    goal = affordable(target, SURPLUS_SECONDS, int(1.25 * context.ess), int(2.3 * context.ess))
    budget = max(affordable(target, IMPORTANCE_SECONDS, 60_000, 250_000), 30 * goal)
    return ImportanceSampler(target=target, context=context, modes=(), group=group, goal=goal, budget=budget)


def _first_proposal(
    target: Target, context: Context, found: ModeSearch, modes: list[Mode]
) -> tuple[Mixture, float, bool]:
    """With the log of how many modes like the best the lines hold, and whether it has all their combinations."""
    parts = [(mode.log_mass, Mixture.of_mode(mode)) for mode in modes[: MAX_BESIDE_SWEEPS if found.lines else None]]
    best, swept, shares = found.modes[0], [], np.array([0.8, 0.2])
    for index, line in enumerate(found.lines):
        context.progress("Sweeping", index, len(found.lines))
        swept.append(
            context.once(f"sweep {index}", partial(fit_sweeps, target, line, most_runs=context.runs_left // 4))
        )
        parts.append((swept[-1]["log_mass"], Mixture([Sweep(**each) for each in swept[-1]["sweeps"]], shares)))
    log_copies = sum(max(each["log_mass"] - best.log_mass, 0.0) for each in swept)
    if len(swept) < 2:
        return Mixture.of_parts(parts), log_copies, True
    products = [p for kind in (0, 1) if (p := Product.of(found.lines, [each["sweeps"][kind] for each in swept], best))]
    parts += [(best.log_mass + log_copies, Mixture(products, shares))] if products else []
    return Mixture.of_parts(parts), log_copies, bool(products)


def _needle(target: Target, context: Context, found: ModeSearch, draws: Draws) -> str | None:
    """Why a mode may have been missed where nothing points to it, however well those found were sampled."""

    def check(rng: np.random.Generator) -> State:
        return {"names": ignored_parameters(target, found.flat_axes, draws.flat, rng)}

    # Interpolated runs are flat where there are none, and their model gives its own verdict.
    suspect = found.flat_axes and draws.converged and not (target.runs and target.runs.is_closed)
    if suspect and (names := context.once("needle", check)["names"]):
        return (
            f"No value tried for {listing(names)} changes the fit, so a narrow range that explains the data may have "
            "been missed. Narrow the priors to where the data lie, or set its `start` there. If the data really say "
            "nothing about it, move it to [define]."
        )
    return None


def _advice(fault: str, context: Context) -> str:
    if context.max_runs and context.runs_left < context.max_runs / 2:
        return f"The budget of {context.max_runs:,} model runs was too small: {fault}. Raise max_runs, or remove it."
    return (
        f"Sampling did not settle: {fault}. Narrow the priors, fix parameters that the data cannot tell apart, or "
        "fit the combinations that they do determine."
    )
