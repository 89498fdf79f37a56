"""Batches of runs, one after another, until fresh runs confirm the emulation or the budget ends."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.emulator.ledger import ADOPTED, Ledger
from retrodict.engines.importance.engine import Smc
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.surrogate.accuracy import TOLERANCE, border_error, expected_error, share_for
from retrodict.surrogate.acquisition import MAX_RELATIVE_ERROR, POPULATION_SIZE, Planner
from retrodict.surrogate.design import initial_design
from retrodict.surrogate.emulation import Emulation

BATCH = 8
"""Fixed, so that the answer does not depend on the number of workers."""
CONFIRMED = 1.5 * TOLERANCE
"""The error that fresh runs may show. They are then learnt too, which leaves far less."""
EXPLORE_UNTIL = 48
"""Runs up to this number, and one batch for each such number, may go on a mere chance of another mode."""
MAX_BARREN = 4
"""Batches to try over the prior before concluding that the model gives nothing."""


@dataclass(frozen=True, eq=False)
class Campaign:
    """Its state holds the ledger, the last rough draws, and what the last batches showed."""

    target: Target
    context: Context
    budget: int

    def start(self, rng: Generator) -> State:
        ledger = Ledger.stored(self.target)
        return {"ledger": vars(ledger), "crowd": ledger.z[:0], "confirmed": np.inf, "surprise": np.inf, "explored": 0}

    def step(self, state: State, rng: Generator) -> State:
        ledger = Ledger(**state["ledger"])
        self.context.progress("Running the model", ledger.num_made, self.context.max_runs)
        count, spent = self._batch_size(ledger), ledger.num_made >= self.budget
        if not (spent or ledger.num_made or len(ledger.z) >= count):
            return self._run(state, initial_design(self.target, count, rng))[0]
        emulation = ledger.emulation(self.target)
        if emulation is None:
            if spent or ledger.num_made >= MAX_BARREN * count:
                return state | {"done": True}
            return self._run(state, self.target.prior.sample(rng, count))[0]
        planner = Planner(emulation, rng)
        need = self._need(state, planner, exploring=not spent)
        if spent or not need:
            state = state | self._conclude(state, planner, need, spent)
            if state["done"]:
                return state
        if need == "search":
            return self._run(state, planner.search(count))[0] | {"confirmed": np.inf}
        if need in ("rival", "unexplored") or not len(population := planner.population(state["crowd"])):
            return self._explore(state, planner, count)
        state, z, predictions = self._run(state, planner.refine(population, count))
        return state | {"crowd": population, "confirmed": planner.confirmed_error(population, z, predictions)}

    def _need(self, state: State, planner: Planner, exploring: bool) -> str:
        """What stands in the way of a verdict, if anything."""
        if planner.searching:
            return "search"
        if state["confirmed"] > CONFIRMED:
            return "emulator"
        if expected_error(planner.emulation, planner.narrowed(state["crowd"]), planner.rng) > TOLERANCE:
            return "emulator"
        if any(candidate.is_likely for candidate in planner.unresolved_modes):
            return "rival"
        if self.target.start:
            return ""
        ledger = Ledger(**state["ledger"])
        allowed = len(ledger.z) < EXPLORE_UNTIL or state["explored"] < ledger.num_made // EXPLORE_UNTIL
        spare = not state["explored"] or (exploring and allowed)
        if spare and planner.unresolved_modes:
            return "rival"
        return "unexplored" if state["surprise"] > MAX_RELATIVE_ERROR and (spare or planner.fits_poorly) else ""

    def _explore(self, state: State, planner: Planner, count: int) -> State:
        """Look for other modes: at the rivals that the emulation shows, or else over the prior."""
        state, z, predictions = self._run(
            state, planner.challenge(count) if planner.unresolved_modes else planner.explore(count)
        )
        if planner.has_contender(z, predictions):
            state = state | {"confirmed": np.inf}
        if not planner.unresolved_modes:
            state = state | {"surprise": planner.relative_error(planner.emulation.mean(z), predictions)}
        return state | {"explored": state["explored"] + 1}

    def _run(self, state: State, z: Floats) -> tuple[State, Floats, Floats]:
        ledger = Ledger(**state["ledger"])
        z = z[: self.budget - ledger.num_made]
        predictions = self.target.predict(z)
        ledger = ledger.plus(z, predictions, int(ledger.batch.max(initial=ADOPTED)) + 1)
        return state | {"ledger": vars(ledger)}, z, predictions

    def _conclude(self, state: State, planner: Planner, need: str, spent: bool) -> State:
        """Draw in earnest, and check the emulation again where those draws lie."""
        emulation, rng = planner.emulation, planner.rng
        population = planner.population(state["crowd"])
        errors = {"border": border_error(emulation, population)}
        errors["emulator"] = expected_error(
            emulation, planner.narrowed(population) if len(population) else emulation.z[:1], rng
        )
        if not spent and math.hypot(*errors.values()) > TOLERANCE:
            return {"done": False}
        share = share_for(errors["emulator"])
        draws = self._sample(emulation, share, len(state["ledger"]["z"]))
        z = draws.flat[:1000]
        if share > 0.9:
            errors["emulator"] = expected_error(emulation, z, rng)
        accurate = math.hypot(*errors.values()) <= TOLERANCE
        if not (spent or accurate):
            return {"done": False, "crowd": z[:POPULATION_SIZE]}
        fault = need if accurate or need == "search" else max(errors, key=errors.__getitem__)
        kept = {key: getattr(draws, key) for key in ("z", "ess", "converged", "log_evidence", "log_evidence_error")}
        findings = [vars(finding) for finding in draws.findings]
        return {"done": True, "draws": kept, "findings": findings, "errors": errors, "share": share, "fault": fault}

    def _sample(self, emulation: Emulation, share: float, num_runs: int) -> Draws:
        # Sampling is cheap to repeat, and is no charge on the budget of runs.
        context = replace(self.context, checkpoint=Checkpoint(), max_runs=None).within(f"after {num_runs}")
        return Smc().run(emulation.as_target(share), context)

    def _batch_size(self, ledger: Ledger) -> int:
        """Enough to learn a slope from, and more as the campaign grows long."""
        return BATCH * max(math.ceil((len(self.target.model_axes) + 3) / BATCH), ledger.num_made // 64)
