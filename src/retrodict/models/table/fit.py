"""The posterior of a table."""

from dataclasses import replace

from retrodict.inference.engine import Draws
from retrodict.inference.model import Failures, Prepared, Review
from retrodict.inference.parts import Predictor
from retrodict.models.table.answers import Fitted
from retrodict.models.table.leaving_out import largest_error
from retrodict.models.table.matching import MatchedRuns
from retrodict.models.table.verdict import review_empty, review_table, weight_of_readings
from retrodict.runtime.context import Context
from retrodict.surrogate.accuracy import TOLERANCE
from retrodict.surrogate.acquisition import POPULATION_SIZE
from retrodict.surrogate.emulation import MAX_KEPT, Emulation
from retrodict.surrogate.interpolant import succeeded


def prepared(runs: MatchedRuns, close_up: Emulation | None = None) -> Prepared:
    """Where the error is too large, the review fits again: with a close-up if that is accurate, else wider noise."""
    table, num_terms = runs.table, runs.likelihood.num_terms
    if not (emulation := close_up or table.survey):
        return Prepared(
            runs.scorer,
            review=lambda draws, context: review_empty(runs, context.rng("table")),
            has_evidence=False,
            can_predict=False,
        )
    batch_size = max(2**20 * num_terms // (num_terms + MAX_KEPT), 1)
    predictor = Predictor(lambda z: table.predict(z, close_up), batch_size=batch_size, is_local=True)
    target = replace(runs.scorer, predictor=predictor, runs=runs.source())
    rows = runs.query.rows.of_runs(runs.complete_runs[emulation.runs])
    state = Fitted(rows, table.scales[emulation.trained.transform], emulation.interpolant.process).dump()
    failures = Failures(counts=(int((~succeeded(table.predictions)).sum()), len(table.predictions)))

    def review(draws: Draws, context: Context) -> Review | Prepared:
        rng, z = context.rng("table"), draws.flat[:: len(draws.flat) // POPULATION_SIZE + 1]
        error, omitted = largest_error(emulation, runs.values, z, rng)
        refit = error > TOLERANCE and draws.converged
        for nearer in table.close_ups(z) if refit and not close_up else ():
            if largest_error(nearer, runs.values, z, rng)[0] <= 2 * TOLERANCE:
                return prepared(runs, nearer)
        share = weight_of_readings(emulation, z, error)
        verdict = review_table(runs, emulation, draws.flat, (error, omitted, share), rng)
        if not refit:
            return verdict
        widened = replace(target, widening=emulation.as_target(share).widening)
        return Prepared(widened, state, lambda draws, context: verdict, has_evidence=False, failures=failures)

    return Prepared(target, state, review, failures=failures)
