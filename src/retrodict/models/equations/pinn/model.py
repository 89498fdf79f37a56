"""The default B-PINN as a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.model import Forward, Probe
from retrodict.core.plain import State
from retrodict.core.problem import Problem
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.pinn import storage
from retrodict.models.equations.pinn.formulation import Formulation
from retrodict.models.equations.pinn.growth import fit_automatic
from retrodict.models.equations.pinn.prediction import Predictor, checked
from retrodict.models.equations.pinn.rivals import find_rivals
from retrodict.models.equations.pinn.search import Anchor, anchored
from retrodict.models.equations.pinn.stated import fit_stated
from retrodict.models.equations.pinn.target import PinnTarget
from retrodict.models.equations.pinn.task import Task
from retrodict.models.equations.pinn.trainer import Fit, Trainer, unsolvable
from retrodict.models.equations.settings import PinnSettings
from retrodict.models.equations.solver.isolation import Unsolvable
from retrodict.models.equations.solver.model import Solver


class Pinn(EquationModel):
    method = "pinn"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.settings = PinnSettings.of(problem)
        self.formulation = Formulation(self.system, self.settings)
        self.parameters |= self.formulation.ansatz_symbols & set(problem.parameters)
        self._state: State = {}
        self._built: tuple[State, Setup, Anchor] | None = None

    def task(self, setup: Setup) -> Task:
        return Task(self.formulation, setup.prior, setup.likelihood, self.solves(setup.likelihood.probes)[0], self)

    def target(self, setup: Setup, context: Context) -> Target:
        self.check(setup.likelihood.probes)
        self.refuse_nonlinear_rest()

        def train(_: Generator) -> State:
            trainer = Trainer(self.task(setup), setup.prior.start(), progress=context.progress)
            return self.kept(self.fit(trainer), trainer.losses)

        with np.errstate(all="ignore"):
            return PinnTarget(self, setup, context, context.once("network", train))

    def fit(self, trainer: Trainer) -> Fit:
        fit = fit_stated(trainer) if self.formulation.is_stated else fit_automatic(trainer)
        if self.settings.physics != "penalty":
            return fit
        # Its bias grows with the network, so the one that suits the conditioned form is taken as given.
        anchor = anchored(replace(fit.anchor.output, rule="penalty"), fit.anchor.z, fit.anchor.weights)
        if anchor is None:
            raise unsolvable()
        anchor = trainer.climbed(anchor)
        return Fit(anchor, None, find_rivals(anchor, anchor) if fit.rivals else ())

    def kept(self, fit: Fit, losses: Sequence[float]) -> State:
        anchor, other = fit.anchor, fit.other
        return {
            "anchor": storage.to_plain(anchor),
            "other": storage.to_plain(other) if other else None,
            "can_grow": bool(other and other.output.network.size > anchor.output.network.size),
            "rivals": [
                {"z": rival.z, "axes": rival.axes, "log_posterior": rival.log_posterior} for rival in fit.rivals
            ],
            "losses": np.array(losses),
        }

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        self.check(probes)
        predictor = Predictor(self, probes, setup)
        return predictor if context.is_for_plot else checked(predictor, self._solver(setup), probes, setup)

    def _solver(self, setup: Setup) -> Solver | None:
        """Where the equations settle the state and the solver applies, it can refine itself for any point."""
        if self._state and self.anchor(setup).output.rule == "pinned" and not self.formulation.is_stated:
            with suppress(Unsolvable):
                return Solver(setup.problem)
        return None

    def anchor(self, setup: Setup) -> Anchor:
        """The fitted network. It is built once, since a report asks for many predictions."""
        plain = self._state["anchor"]
        if not (self._built and self._built[0] is plain and self._built[1] is setup):
            self._built = plain, setup, storage.from_plain(plain, self.task(setup))
        return self._built[2]

    def state(self) -> State:
        return self._state

    def restore(self, state: State) -> None:
        self._state = state
