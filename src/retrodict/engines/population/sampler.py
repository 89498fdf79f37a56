"""Two runs of tempering, one from the prior and one from the modes, and then chains from all their particles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.population.chains import Chains
from retrodict.engines.population.evidence import Proposal, bridged
from retrodict.engines.population.moves import Mover
from retrodict.engines.population.scattering import scattered
from retrodict.engines.population.tempering import temper
from retrodict.inference.costs import draw_seconds
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.numerics.weights import normalised
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOST_SECONDS, LEAST_MOVES, MOVES_PER_AXIS = 700.0, 200, 1800
"""The limits on the chains: in time on one core as `draw_seconds` reckons it, and in length."""
_BESIDE_MODEL, _PER_PAIR = 6e-6, 1.4e-8  # A flow's own seconds for a draw, and more for each pair of axes.
_FAR_DRAWS = 1.6  # How much slower its draws run.
OUTWEIGHED = 7.0  # In nats of evidence, which a run of tempering gives only roughly.
_NUM_CHECKED = 100  # Particles, for the model's own error.
_WEIGHING_DRAWS = 12  # For each particle.
TEMPERING_SECONDS = 15.0  # For each run.
WARM = 0.4  # The power from which points about the modes are cooled, so that those which fit poorly are dropped.
MOST_SEEDED, SEEDED_SHARE = 8, 1 / 64
"""So many modes each start this share of the chains, in case tempering has lost them."""
MISSED_SHARE = 1 / 16  # Of the chains, which start again at places that the proposals do not reach.


@dataclass(frozen=True, kw_only=True, eq=False)
class PopulationSampler:
    target: Target
    context: Context
    modes: Sequence[Mode]
    """Heaviest first."""
    peaks: Sequence[State] = ()
    count: int
    """Of the particles in each run of tempering."""
    needs_prior: bool
    """Whether the modes are so doubtful that only tempering from the prior can vouch for them."""
    fold: Callable[[Floats], Floats]
    """Takes draws to where the target is not cut away."""
    unreached: Callable[[Callable[[Floats, Floats], Floats], float, float], tuple[Floats, Floats]]
    """Known places that are out of reach, and their masses: from a function that weighs points of known density,
    the log evidence and the heaviest particles."""

    def run(self) -> Draws | None:
        """None if the runs that are left do not suffice, or the prior is needed and cannot be cooled."""
        target, context, count = self.target, self.context, self.count
        seconds = _BESIDE_MODEL + _PER_PAIR * target.dimension**2 + _FAR_DRAWS * draw_seconds(target)
        moves = np.clip(MOST_SECONDS / (2 * count * seconds), LEAST_MOVES, MOVES_PER_AXIS * max(target.dimension, 4))
        most, mover = int(2 * count * moves), Mover(target, self.modes, self.peaks)
        budget = self._allowance("tempering", 2 * affordable(target, TEMPERING_SECONDS, 500 * count, 1500 * count)) // 2
        from_prior = self.fold(target.prior.sample(context.rng("prior"), count))
        first = temper(Mover(target), context.within("from the prior"), from_prior, 0.0, budget)
        if not (second := self._from_modes(context.within("from the modes"), budget)):
            return None
        # If the prior is not cooled in time, or to a place of no weight, another run from the modes can still disagree.
        if not first or context.once("weighing", partial(self._weighed, first, second))["gap"] > OUTWEIGHED:
            first = None if self.needs_prior else self._from_modes(context.within("in its place"), budget)
        if not first:
            return None
        runs = [first, second]
        start = context.once("start of the chains", lambda rng: self._joined(mover, runs, rng))
        z = start["population"]["z"]
        if (refinable := target.refinable) and context.once(
            "accuracy", lambda rng: {"is_poor": refinable.is_too_coarse(z[:_NUM_CHECKED])}
        )["is_poor"]:
            return Draws(z=z[None], ess=1, faults=["the model is solved too coarsely"], is_provisional=True)
        chains = Chains(mover, context, start["origins"], self._allowance("chains", most))
        if not (found := chains.run(start["population"])):
            return None
        draws, population = found
        if draws.faults:
            return draws
        places, masses = self._unreached(mover, population, float(draws.log_evidence or 0))
        if not len(places):
            return draws
        # Chains are reversible: if those that start at such places forget them, the others come as often as is due.
        again = context.within("with the places missed")
        start = again.once("start", lambda rng: self._with_chains_from(mover, population, places, masses, rng))
        left = max(most - population["spent"], min(most, 2 * count * LEAST_MOVES))
        found = Chains(mover, again, start["origins"], self._allowance("further chains", left)).run(start["population"])
        return found[0] if found else replace(draws, faults=["the draws miss a peak or ridge"])

    def _weighed(self, first: State, second: State, rng: Generator) -> State:
        evidences = [bridged(Mover(self.target), run, _WEIGHING_DRAWS, rng)[0] for run in (first, second)]
        return {"gap": evidences[1] - evidences[0]}

    def _with_chains_from(
        self, mover: Mover, population: State, places: Floats, masses: Floats, rng: Generator
    ) -> State:
        z, log_likelihood = population["z"].copy(), population["log_likelihood"].copy()
        moved = rng.choice(len(z), int(MISSED_SHARE * len(z)), replace=False)
        z[moved] = rng.choice(places, len(moved), p=masses / masses.sum())
        log_likelihood[moved] = self.target.log_likelihood(z[moved])
        origins = np.isin(np.arange(len(z)), moved).astype(int)
        return {"population": population | {"z": z, "log_likelihood": log_likelihood}, "origins": origins}

    def _from_modes(self, context: Context, budget: int) -> State | None:
        rng = context.rng("starts")
        z = self._at_modes(self._spread_over_modes(self.count // 2 + 1, rng), 0.01, rng)
        z = self.fold(scattered(Objective(self.target), context, z, 3 * budget // 4))
        return temper(Mover(self.target), context, np.repeat(z, 2, axis=0)[: self.count], WARM, budget // 4)

    def _allowance(self, stage: str, most: int) -> int:
        """Recorded, so that a resumed stage plans with the runs that were left when it began."""
        context = self.context
        return int(context.once(f"runs for {stage}", lambda rng: {"runs": min(most, context.runs_left)})["runs"])

    def _spread_over_modes(self, count: int, rng: Generator) -> np.ndarray:
        """The light get more than their due, as the estimates may be far off."""
        return rng.choice(len(self.modes), count, p=normalised(np.array([mode.log_mass for mode in self.modes]) / 4))

    def _at_modes(self, index: np.ndarray, scale: float, rng: Generator) -> Floats:
        """About those modes. A Laplace approximation can be far too wide, so the scales vary."""
        centres, roots = (np.array([getattr(mode, name) for mode in self.modes])[index] for name in ("z", "root"))
        noise = rng.standard_normal(centres.shape) * scale * 100 ** -rng.random((len(index), 1))
        return self.fold(centres + np.einsum("nij,nj->ni", roots, noise))

    def _joined(self, mover: Mover, runs: Sequence[State], rng: Generator) -> State:
        """In random order, so that each half has chains of every origin."""
        z, log_likelihood = (np.concatenate([run[name] for run in runs]) for name in ("z", "log_likelihood"))
        origins, each = np.repeat(np.arange(len(runs)), self.count), int(SEEDED_SHARE * len(z))
        index = np.repeat(np.arange(min(len(self.modes), MOST_SEEDED)), each)
        found = self.target.log_likelihood(seeds := self._at_modes(index, 0.3, rng))
        is_usable = np.isfinite(found)
        places = rng.choice(len(z), int(is_usable.sum()), replace=False)
        z[places], log_likelihood[places], origins[places] = (
            seeds[is_usable],
            found[is_usable],
            len(runs) + index[is_usable],
        )
        order = rng.permutation(len(z))
        population = mover.population(z[order], log_likelihood[order]) | {"steps": runs[0]["steps"]}
        return {"population": population, "origins": origins[order]}

    def _unreached(self, mover: Mover, population: State, log_evidence: float) -> tuple[Floats, Floats]:
        """By the proposal that reaches the most."""

        def missed_by(proposal: Proposal) -> tuple[Floats, Floats]:
            def weigh(z: Floats, log_density: Floats) -> Floats:
                return proposal.log_weights(z, log_density - log_standard_normal(z)).min(0)

            return self.unreached(weigh, log_evidence, float(np.quantile(proposal.own_log_weights(population), 0.995)))

        return min(map(missed_by, Proposal.all_of(mover, population)), key=lambda pair: pair[1].sum())
