"""Active learning: batches of runs, one after another, until fresh runs confirm the emulation or the budget ends."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.emulator.training_set import TrainingSet
from retrodict.engines.importance.engine import Smc
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.best_point import BestPoint
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context
from retrodict.runtime.forecast import Forecast
from retrodict.runtime.serialisation import State
from retrodict.surrogate.accuracy import TOLERANCE, border_error, expected_error, share_for
from retrodict.surrogate.acquisition import MAX_RELATIVE_ERROR, POPULATION_SIZE, Planner, initial_design

BATCH = 8
"""Fixed, so that the answer does not depend on the number of workers."""
CONFIRMED = 1.5 * TOLERANCE
"""The error that fresh runs may show. They are then learnt too, which leaves far less."""
EXPLORE_UNTIL = 48
"""Runs up to this number, and one batch for each such number, may go on a mere chance of another mode."""
MAX_BARREN = 4
"""Batches to try over the prior before concluding that the model gives nothing."""


@dataclass(frozen=True, eq=False)
class ActiveLearning:
    """Its state holds the runs, the last rough draws, and what the last batches showed."""

    target: Target
    context: Context
    budget: int

    def start(self, rng: Generator) -> State:
        runs = TrainingSet.stored(self.target)
        errors = {"confirmed": np.inf, "prior_error": np.inf}
        return errors | {"runs": vars(runs), "population": runs.z[:0], "explored": 0}

    def step(self, state: State, rng: Generator) -> State:
        runs = TrainingSet(**state["runs"])
        self.context.progress("Running the model", runs.num_made, self.context.max_runs)
        self.context.expect_runs(self.budget - runs.num_made, "up to")
        count, spent = self._batch_size(runs), runs.num_made >= self.budget
        if not (spent or runs.num_made or len(runs.z) >= count):
            return self._run(state, initial_design(self.target, count, rng))[0]
        emulation = runs.emulation(self.target)
        if emulation is None:
            if spent or runs.num_made >= MAX_BARREN * count:
                return state | {"done": True}
            return self._run(state, self.target.prior.sample(rng, count))[0]
        best = emulation.z[:1]
        self.context.best.offer(best, self.target.log_posterior(best, runs.predictions[emulation.runs[:1]]))
        planner = Planner(emulation, rng)
        need = self._need(state, runs, planner)
        if spent or not need:
            state = state | self._conclude(state, planner, need, spent)
            if state["done"]:
                return state
        if need == "search":
            return self._run(state, planner.search(count))[0] | {"confirmed": np.inf}
        if need in ("modes", "unexplored") or not len(population := planner.population(state["population"])):
            return self._explore(state, planner, count)
        state, z, predictions = self._run(state, planner.refine(population, count))
        return state | {"population": population, "confirmed": planner.confirmed_error(population, z, predictions)}

    def _need(self, state: State, runs: TrainingSet, planner: Planner) -> str:
        """What stands in the way of a verdict, if anything."""
        if planner.searching:
            return "search"
        if state["confirmed"] > CONFIRMED:
            return "emulator"
        if expected_error(planner.emulation, planner.narrowed(state["population"]), planner.rng) > TOLERANCE:
            return "emulator"
        if any(candidate.is_likely for candidate in planner.unresolved_modes):
            return "modes"
        if self.target.start:
            return ""
        allowed = len(runs.z) < EXPLORE_UNTIL or state["explored"] < runs.num_made // EXPLORE_UNTIL
        spare = not state["explored"] or (runs.num_made < self.budget and allowed)
        if spare and planner.unresolved_modes:
            return "modes"
        return "unexplored" if state["prior_error"] > MAX_RELATIVE_ERROR and (spare or planner.fits_poorly) else ""

    def _explore(self, state: State, planner: Planner, count: int) -> State:
        """Look for other modes: at those that the emulation shows, or else over the prior."""
        choose = planner.resolve_modes if planner.unresolved_modes else planner.explore
        state, z, predictions = self._run(state, choose(count))
        if planner.has_contender(z, predictions):
            state = state | {"confirmed": np.inf}
        if not planner.unresolved_modes:
            state = state | {"prior_error": planner.relative_error(planner.emulation.mean(z), predictions)}
        return state | {"explored": state["explored"] + 1}

    def _run(self, state: State, z: Floats) -> tuple[State, Floats, Floats]:
        runs = TrainingSet(**state["runs"])
        z = z[: self.budget - runs.num_made]
        predictions = self.target.predict(z)
        return state | {"runs": vars(runs.plus(z, predictions))}, z, predictions

    def _conclude(self, state: State, planner: Planner, need: str, spent: bool) -> State:
        """Draw in earnest, and check the emulation again where those draws lie."""
        emulation, rng = planner.emulation, planner.rng
        population = planner.population(state["population"])
        errors = {"border": border_error(emulation, population)}
        errors["emulator"] = expected_error(emulation, planner.narrowed(population), rng)
        if not spent and math.hypot(*errors.values()) > TOLERANCE:
            return {"done": False}
        share = share_for(errors["emulator"])
        # Sampling is cheap to repeat, and is no charge on the budget of runs. Its densities may be widened.
        context = replace(self.context, checkpoint=Checkpoint(), max_runs=None, forecast=Forecast(), best=BestPoint())
        draws = Smc().run(emulation.as_target(share), context.within(f"after {len(state['runs']['z'])}"))
        z = draws.flat[:1000]
        if share > 0.9:
            errors["emulator"] = expected_error(emulation, z, rng)
        accurate = math.hypot(*errors.values()) <= TOLERANCE
        if not (spent or accurate):
            return {"done": False, "population": z[:POPULATION_SIZE]}
        fault = need if accurate or need == "search" else max(errors, key=errors.__getitem__)
        kept = {key: getattr(draws, key) for key in ("z", "ess", "faults", "log_evidence", "log_evidence_error")}
        findings = [vars(finding) for finding in draws.findings]
        return {"done": True, "draws": kept, "findings": findings, "errors": errors, "share": share, "fault": fault}

    def _batch_size(self, runs: TrainingSet) -> int:
        """Enough to learn a Jacobian from, and more as the runs mount up."""
        return BATCH * max(math.ceil((len(self.target.model_axes) + 3) / BATCH), runs.num_made // 64)
