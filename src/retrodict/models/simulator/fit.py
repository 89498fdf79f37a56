"""One fit of a simulator: its tables, how slow it is, the runs already made, and the checks afterwards."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.errors import Finding
from retrodict.inference.costs import LONG_FOR_SIMULATOR, is_worth_emulating
from retrodict.inference.engine import Draws
from retrodict.inference.model import Failures, Prepared, Review, Scope
from retrodict.inference.parts import Gradient, Predictor, RunSource
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.models.simulator.arguments import RunLayout
from retrodict.models.simulator.cache.evaluator import CachedEvaluator, outage_error
from retrodict.models.simulator.cache.failures import failure_example
from retrodict.models.simulator.cache.validation import FIT_TOLERANCE, reference_state, samples
from retrodict.models.simulator.rows.layout import LayoutPlanner
from retrodict.models.simulator.rows.trials import TRIAL_DRAWS
from retrodict.models.simulator.workers.repeats import first_change
from retrodict.numerics.rows import size_of, take, thinned
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State, fingerprint

MAX_OFFERED, MAX_OFFERED_NUMBERS = 4000, 2**24
"""The most stored runs, and numbers in them, that an engine is offered to start from."""
WARM_UP_SECONDS = 2.0
"""A first run that takes less may owe its time to imports and caches, so a second is timed too."""
RUN_SECONDS, SLOW_RUN_SECONDS, COSTLY_RUN_SECONDS = 1e-3, 0.1, 10.0
"""What engines are told of a run, in steps so coarse that the time measured seldom changes the answer: for a function
that is fitted directly, for one that is emulated but takes under three times the second figure, and for all else."""
MAX_REFITS = 2
"""For other tables, or after failures that passed. Each costs a whole fit."""


class SimulatorFit:
    """Raises ProblemError if no table gives the right answer."""

    def __init__(self, planner: LayoutPlanner, scope: Scope, context: Context) -> None:
        self.planner, self.pool, self.context = planner, planner.pool, context
        self.prior, self.likelihood = scope.prior, scope.likelihood
        self._unknowns = [self.prior.unknowns[name] for name in sorted(planner.arguments.signature.parameters)]
        self._num_noted = self._num_refits = 0
        self.evaluator = self._evaluator(self._first_layout())
        self._snapshot_id = self.evaluator.store.snapshot_id(context.checkpoint.key, fresh=context.fresh)
        if context.checkpoint.resumed and not any(self.evaluator.partitions):
            context.start_again()  # What the checkpoint holds rests on runs that the model no longer gives.
            self.evaluator = self._evaluator(self._first_layout())
        elif context.checkpoint.resumed:
            for partition in self.evaluator.partitions:
                partition.recall_failures(self._snapshot_id)

    def prepared(self) -> Prepared:
        failures = Failures(example=lambda: failure_example(each.failures for each in self.evaluator.partitions))
        return Prepared(self._target, review=self._review, failures=failures)

    @cached_property
    def _target(self) -> Target:
        predictor = Predictor.of(self._forward, self.likelihood, self.context, seconds=RUN_SECONDS)
        target = Target(self.prior, self.likelihood, predictor)
        timing: State = {"seconds": COSTLY_RUN_SECONDS, "z": np.empty((0, self.prior.dimension))}
        if not self.pool.code.is_always_slow:
            timing = self.context.once("run time", lambda _: self._time(target))
        is_traced = all(self.pool.traced(group.spec) for group in self.evaluator.plan.groups)
        gradient = Gradient.of(self._forward, self.likelihood, is_large=True) if is_traced else None
        if self._is_slow(timing["seconds"]) or self.pool.code.is_always_slow:
            seconds = SLOW_RUN_SECONDS if timing["seconds"] < 3 * SLOW_RUN_SECONDS else COSTLY_RUN_SECONDS
            predictor = replace(predictor, is_slow=True, seconds=seconds)
        predictor = replace(predictor, gpu=gradient and gradient.gpu)
        runs = RunSource(stored=lambda: self._stored_runs(timing["z"]))
        return replace(target, predictor=predictor, gradient=gradient, runs=runs)

    def _evaluator(self, layout: RunLayout) -> CachedEvaluator:
        return CachedEvaluator(self.planner.plan(layout), self.pool, self.context, may_adopt=True)

    def _central_draws(self) -> Floats:
        """Near the middle of the prior, where a run is most likely to work and to be of use later."""
        z = self.prior.sample(np.random.default_rng(0), 4 * TRIAL_DRAWS)
        return z[np.argsort(np.linalg.norm(z[:, self.likelihood.model_axes], axis=1), kind="stable")[::4]]

    def _first_layout(self) -> RunLayout:
        return self._layout_at(self._central_draws(), self.context, is_posterior=False)

    def _layout_at(self, z: Floats, context: Context, *, is_posterior: bool) -> RunLayout:
        def choose(_: Generator) -> State:
            layout, num_runs = self.planner.layout(self.prior.values(z), is_posterior=is_posterior)
            context.tally["runs"] += num_runs
            return vars(layout)

        return self.planner.compact if self.planner.is_plain else RunLayout(**context.once("layout", choose))

    def _forward(self, values: Values, xp: Namespace) -> list[Array]:
        plan = self.evaluator.plan
        if xp is not np:
            traced = [(self.pool.traced(group.spec), plan.rows(values, group, xp)) for group in plan.groups]
            return plan.answers([xp.stack(list(map(function.one, rows))) for function, rows in traced if function], xp)
        if self._num_noted < MAX_OFFERED:
            with self.evaluator.lock:
                points = self._flat(values)[: MAX_OFFERED - self._num_noted]
                self.evaluator.store.add_points(points)
                self._num_noted += len(points)
        return self.evaluator.run(values)

    def _flat(self, values: Values) -> Floats:
        return np.column_stack([np.empty((size_of(values), 0)), *(values[each.name] for each in self._unknowns)])

    def _named(self, points: Floats) -> Values:
        parts = np.split(points, np.cumsum([len(unknown.labels) for unknown in self._unknowns], dtype=int), axis=1)
        return {u.name: part[:, 0] if u.is_number else part for u, part in zip(self._unknowns, parts, strict=False)}

    def _stored_runs(self, timed: Floats) -> tuple[Values, Floats]:
        """Those from before this fit, and those that timed the model, but none that this fit went on to make."""
        own, evaluator = self._flat(self.prior.values(timed)), self.evaluator
        with evaluator.lock:
            points = np.unique(evaluator.store.points(own.shape[1]), axis=0)
        most = min(MAX_OFFERED, max(1, MAX_OFFERED_NUMBERS // evaluator.plan.needed.size))
        parts = [part for part in np.array_split(points, len(points) // most + 1) if part.size]
        known = np.concatenate([own[:0], *(x[evaluator.stored(self._named(x), self._snapshot_id)[0]] for x in parts)])
        if not (points := np.unique(np.concatenate([thinned(known, most), own]), axis=0)).size:
            return {}, np.empty((0, self.likelihood.num_terms))
        values = self._named(points)
        found, probed = evaluator.stored(values, None)
        return take(values, found), self.likelihood.predictions(values, probed, len(points))[found]

    def _is_slow(self, seconds: float) -> bool:
        return is_worth_emulating(seconds, len(self.likelihood.model_axes), LONG_FOR_SIMULATOR)

    def _time(self, target: Target) -> State:
        """Time one or two runs. They count, and their times are stored, so the answer stays."""
        times, z = list[float](), self._central_draws()
        if not len(target.model_axes):  # Its one run is counted when an engine asks for it.
            target.predictor.function(z[:1])
            return {"seconds": self.evaluator.seconds, "z": z[:1]}
        for count in range(1, len(z) + 1):
            worked = not np.isnan(target.predict(z[count - 1 : count])).any()
            if worked or self.evaluator.seconds > WARM_UP_SECONDS:
                times.append(self.evaluator.seconds)
            if times and (len(times) == 2 or not self._is_slow(times[0]) or times[0] > WARM_UP_SECONDS):
                break
        return {"seconds": min(times, default=self.evaluator.seconds), "z": z[:count]}

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        """Whether the model has stayed the same, and the tables and the failures hold where the posterior lies."""
        evaluator, findings = self.evaluator, self._changes(context)
        if not findings and (self._is_laid_out_anew(draws, context) or evaluator.any_recovers()):
            if self._num_refits < MAX_REFITS:
                self._num_refits, context.tally["failed_runs"] = self._num_refits + 1, 0
                for partition in evaluator.partitions:
                    partition.forget_failures()
                return self.prepared()
            message = "Runs that failed work when repeated, so chance has shaped the posterior. Mend what fails."
            findings.append(Finding("not_converged", message))
        if (path := self.pool.policy.shared_path) and (context.workers > 1 or self.pool.remote):
            message = (
                f"Runs were made one at a time, since they all write {path}. To make them side by side, give each its "
                "own folder, as with tempfile.TemporaryDirectory()."
            )
            findings.append(Finding("serial_runs", message))
        state = reference_state(evaluator.partitions)
        return Review(findings=findings, state=state, num_reused_runs=evaluator.num_reused)

    def _changes(self, context: Context) -> list[Finding]:
        """The first run shows an edit since. A later one, made beside others, shows runs that disturb each other."""
        partitions = self.evaluator.partitions
        if context.runs_left < 2 or max(map(len, partitions)) < 2:
            return []
        context.count_runs(np.zeros(2, bool))
        if not (change := first_change(self.pool, samples(partitions, 2), FIT_TOLERANCE)):
            return []
        if change.fails:
            raise outage_error(change.message)
        message = (
            f"The model changed during the fit: {change.message}. Leave its files alone while it runs, and fit "
            "again. If its runs write to the same file, give each its own folder, or use --workers 1."
        )
        return [Finding("not_converged", message)]

    def _is_laid_out_anew(self, draws: Draws, context: Context) -> bool:
        layout = self._layout_at(draws.some(TRIAL_DRAWS), context, is_posterior=True)
        if layout.is_compact or fingerprint(layout.tables) == fingerprint(self.evaluator.plan.layout.tables):
            return False
        self.evaluator = self._evaluator(layout)
        return True
