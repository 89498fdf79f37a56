"""Active learning: batches of runs, one after another, until fresh runs confirm the emulation or the budget ends."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.emulator.mirrors import Mirrors
from retrodict.engines.emulator.sampling import sample
from retrodict.engines.emulator.training_set import TrainingSet
from retrodict.engines.optimise.symmetry import Symmetry, candidates
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.surrogate.accuracy import TOLERANCE, border_error, expected_error, share_for
from retrodict.surrogate.acquisition import POPULATION_SIZE, Planner, initial_design
from retrodict.surrogate.emulation import NEARLY_ALL

BATCH = 8
"""Fixed, so that the answer does not depend on the number of workers."""
CONFIRMED = 1.5 * TOLERANCE
"""The error that fresh runs may show. They are then learnt too, which leaves far less."""
EASY_RUNS = 48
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
        return {"runs": runs.state, "population": runs.z[:0], "confirmed": np.inf, "surveyed": False}

    def step(self, state: State, rng: Generator) -> State:
        runs = TrainingSet(**state["runs"])
        self.context.progress("Running the model", runs.num_made, self.context.max_runs)
        self.context.expect_runs(self.budget - runs.num_made, "up to")
        state = self._with_outlook(state, runs)
        count, spent = self._batch_size(runs), runs.num_made >= self.budget or state.get("is_hopeless", False)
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
        mirrors = Mirrors(planner.survey)
        need = self._need(state, planner, mirrors)
        if spent or not need:
            state = state | self._conclude(state, planner, need, spent)
            if state["done"]:
                return state
        if need == "search":
            return self._run(state, planner.search(count))[0] | {"confirmed": np.inf, "surveyed": False}
        if need == "modes":
            return self._explore(state, planner, planner.resolve_modes(count))[0] | {"surveyed": state["surveyed"]}
        if need == "open" or not len(population := planner.population(state["population"])):
            return self._survey(state, planner, mirrors, count)
        state, z, predictions = self._run(state, planner.refine(population, count))
        return state | {"population": population, "confirmed": planner.confirmed_error(population, z, predictions)}

    def _with_outlook(self, state: State, runs: TrainingSet) -> State:
        """The model is asked once, when an easy fit would have ended."""
        is_hopeless, population = self.target.predictor.is_hopeless, state["population"]
        if not is_hopeless or "is_hopeless" in state or runs.num_made < EASY_RUNS or not len(population):
            return state
        return state | {"is_hopeless": is_hopeless(population)}

    def _need(self, state: State, planner: Planner, mirrors: Mirrors) -> str:
        """What stands in the way of a verdict, if anything."""
        if planner.searching:
            return "search"
        is_only_mode = self.target.start is not None
        # No use refining what may be a false mode.
        if not is_only_mode and planner.fits_poorly and planner.leaves_open:
            return "open"
        if state["confirmed"] > CONFIRMED:
            return "emulator"
        if expected_error(planner.emulation, planner.narrowed(state["population"]), planner.rng) > TOLERANCE:
            return "emulator"
        if is_only_mode:
            return ""
        if state["surveyed"] and any(candidate.is_likely for candidate in planner.unresolved_modes):
            return "modes"
        is_open = not state["surveyed"] or planner.leaves_gaps or planner.leaves_open or mirrors.are_in_doubt
        return "open" if is_open else ""

    def _survey(self, state: State, planner: Planner, mirrors: Mirrors, count: int) -> State:
        """Run mirror images of the best run and the regions that are open, and confirm any symmetry that shows."""
        symmetries, images = mirrors.untested(0 if state["surveyed"] else count // 2)
        state, predictions = self._explore(state, planner, planner.explore(count, images))
        same = mirrors.repeat(np.zeros(1, int), predictions[: len(images)])
        if self.target.prior.requirements:  # They may bar the image of a run.
            return state
        for symmetry in [each for each, holds in zip(symmetries, same, strict=False) if holds]:
            state = self._confirm(state, mirrors, symmetry)
        return state

    def _confirm(self, state: State, mirrors: Mirrors, symmetry: Symmetry) -> State:
        runs, emulation, witnesses = TrainingSet(**state["runs"]), mirrors.survey.emulation, mirrors.witnesses()
        is_new = len(runs.with_symmetry(symmetry, emulation.z[0]).group) > len(runs.group)
        if not is_new or symmetry not in candidates(self.target.prior) or runs.num_made + len(witnesses) > self.budget:
            return state
        state, _, predictions = self._run(state, symmetry.apply(emulation.z[witnesses]))
        if not mirrors.repeat(witnesses, predictions).all():
            return state
        return state | {"runs": TrainingSet(**state["runs"]).with_symmetry(symmetry, emulation.z[0]).state}

    def _explore(self, state: State, planner: Planner, z: Floats) -> tuple[State, Floats]:
        """Runs that look for other modes, and their predictions. They also test the survey, which has not seen them."""
        state, z, predictions = self._run(state, z)
        if planner.has_contender(z, predictions):
            state = state | {"confirmed": np.inf}
        return state | {"surveyed": not planner.survey.is_refuted(z, predictions)}, predictions

    def _run(self, state: State, z: Floats) -> tuple[State, Floats, Floats]:
        runs = TrainingSet(**state["runs"])
        z = z[: self.budget - runs.num_made]
        runs = runs.plus(z, self.target.predict(z))
        return state | {"runs": runs.state}, z, runs.usable(self.target)[len(runs.z) - len(z) :]

    def _conclude(self, state: State, planner: Planner, need: str, spent: bool) -> State:
        """Draw in earnest, and check the emulation again where those draws lie."""
        emulation, rng = planner.emulation, planner.rng
        population = planner.population(state["population"])
        errors = {"border": border_error(emulation, population)}
        errors["emulator"] = expected_error(emulation, planner.narrowed(population), rng)
        if not spent and math.hypot(*errors.values()) > TOLERANCE:
            return {"done": False}
        share = share_for(errors["emulator"])
        runs = TrainingSet(**state["runs"])
        context = self.context.within(f"after {len(runs.z)}")
        draws = sample(emulation.as_target(share), planner.modes, runs.group, context)
        z = draws.flat[:1000]
        if share > NEARLY_ALL:
            errors["emulator"] = expected_error(emulation, z, rng)
        accurate = math.hypot(*errors.values()) <= TOLERANCE
        if not (spent or accurate):
            return {"done": False, "population": z[:POPULATION_SIZE]}
        fault = need if accurate or need == "search" else max(errors, key=errors.__getitem__)
        if fault and not self.target.start and planner.is_widely_open:  # That is the first thing to mend.
            fault = "open"
        kept = {key: getattr(draws, key) for key in ("z", "ess", "faults", "log_evidence", "log_evidence_error")}
        findings = [vars(finding) for finding in draws.findings]
        return {"done": True, "draws": kept, "findings": findings, "errors": errors, "share": share, "fault": fault}

    def _batch_size(self, runs: TrainingSet) -> int:
        """Enough to learn a Jacobian from, and more as the runs mount up."""
        return BATCH * max(math.ceil((len(self.target.model_axes) + 3) / BATCH), runs.num_made // 64)
