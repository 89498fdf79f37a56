"""Whether a table settles the posterior, in words for the user."""

import numpy as np
from numpy.random import Generator

from retrodict.errors import listing
from retrodict.inference.model import Review
from retrodict.language.arrays import Floats
from retrodict.models.table.matching import MatchedRuns
from retrodict.models.table.orders import first_order, next_order
from retrodict.models.table.scales import outside
from retrodict.numerics.points import spread_out
from retrodict.problem.finding import Finding
from retrodict.runtime.serialisation import State
from retrodict.surrogate.accuracy import TOLERANCE, border_error, share_for
from retrodict.surrogate.acquisition import DESIGN_SHARE, MAX_RELATIVE_ERROR, POPULATION_SIZE, Planner
from retrodict.surrogate.emulation import Emulation

MAX_OUTSIDE = 0.02
MAX_UNTESTED = 0.2
"""The shares of the posterior, and of a prior, that may lie beyond the runs without a word."""
MAX_RECORDED = 2000
NEXT = "Make the runs in next_runs.csv, add them to the table, and repeat the command."


def review_empty(matched: MatchedRuns, rng: Generator) -> Review:
    finding = Finding("not_converged", f"{_why_empty(matched)} These draws are the prior's. {NEXT}")
    findings = [finding, *matched.contents.findings]
    return Review(findings=findings, next_runs=first_order(matched, rng))


def weight_of_readings(emulation: Emulation, z: Floats, error: float) -> float:
    """The runs themselves are right, so the posterior need be widened no more than takes in the best few."""
    size, score = emulation.interpolant.process.x.shape[1], emulation.target.score
    run = min(2 * size + 1, len(emulation.runs) - 1)
    gap = np.median(score(z, emulation.mean(z))) - score(emulation.z[run], emulation.interpolant.outputs[run])
    return max(share_for(error), float(np.fmin(0.01, size / 2 / max(gap, 1.0))))


def review_table(
    matched: MatchedRuns, emulation: Emulation, draws: Floats, found: tuple[float, str, float], rng: Generator
) -> Review:
    """`found` is the largest error, what was left out to show it, and the weight that it leaves the readings."""
    assert matched.table.survey
    (error, omitted, share), z = found, draws[:: len(draws) // POPULATION_SIZE + 1]
    planner = Planner(matched.table.survey, rng)
    border = border_error(planner.emulation, planner.population(z)) if planner.emulation.feasibility else 0.0
    beyond = outside(matched.good_values(), matched.prior.values(draws))
    extrapolated = [name for name, which in beyond.items() if which.mean() > MAX_OUTSIDE]
    unexplored = _unexplored(planner)
    faults = {
        f"Leaving out {omitted} shows an error in the log likelihood of {error:,.2f}, where {TOLERANCE} is "
        "allowed.": error > TOLERANCE,
        f"The posterior reaches beyond its runs in {listing(extrapolated)}.": bool(extrapolated),
        "Failed runs border the posterior, and it is not clear where.": border > TOLERANCE,
        "Another region may fit as well.": any(candidate.is_likely for candidate in planner.unresolved_modes),
        "The best fit is poor, and the runs are too far apart to rule out a better one.": unexplored,
    }
    findings, record, next_runs = _notes(matched, rng), _record(matched, emulation), None
    if reasons := " ".join(sentence for sentence, holds in faults.items() if holds):
        next_runs = next_order(matched, planner, z, planner.population(z, DESIGN_SHARE * share), unexplored)
        findings.insert(0, Finding("not_converged", f"The table cannot settle the posterior. {reasons} {NEXT}"))
    details = {"table_runs": len(matched.complete_runs), "table_error": error}
    return Review(findings=findings, next_runs=next_runs, details=details, record=record, log_evidence_error=error)


def _unexplored(planner: Planner) -> bool:
    interpolant = planner.emulation.interpolant
    far = spread_out(interpolant.process.x, [0], 16)[1:]
    return (
        planner.fits_poorly
        and planner.relative_error(interpolant.left_out()[far], interpolant.outputs[far]) > MAX_RELATIVE_ERROR
    )


def _why_empty(matched: MatchedRuns) -> str:
    contents, query = matched.contents, matched.query
    if not contents.rows.num_runs:
        return f"There are no runs in {listing([*contents.labels, *contents.unwritten])} yet."
    if len(absent := query.lookup.absent()):
        return (
            f"The table lacks {len(absent):,} of the {query.size:,} conditions that the data need, such as "
            f"{query.describe(absent[0])}. Conditions are never interpolated; `where` can leave such readings out."
        )
    return (
        f"Of the table's {contents.rows.num_runs:,} runs, {len(matched.complete_runs):,} have a row for each condition "
        "of the data, and too few of those give usable numbers."
    )


def _notes(matched: MatchedRuns, rng: Generator) -> list[Finding]:
    """What the user should know even of a table that suffices."""
    contents, good = matched.contents, matched.good_values()
    num_partial = contents.rows.num_runs - len(matched.complete_runs)
    beyond = outside(good, matched.prior.values(matched.prior.sample(rng, 2000)))
    untested = [name for name, which in beyond.items() if which.mean() > MAX_UNTESTED]
    notes = [
        (
            num_partial,
            "missing",
            f"{num_partial:,} runs are left out, as they lack rows for some conditions of the data. Add those.",
        ),
        (contents.unwritten, "missing", f"No runs were found in {listing(contents.unwritten)}. Check the name."),
        (
            untested,
            "untested_prior",
            f"The prior of {listing(untested)} reaches well beyond the table, where only extrapolation says that "
            "nothing else fits. Add runs there, or narrow the prior.",
        ),
    ]
    return [Finding(kind, message) for applies, kind, message in notes if applies] + contents.findings


def _record(matched: MatchedRuns, emulation: Emulation) -> State:
    """For plots: the runs, or of a large table those that were used."""
    values = np.column_stack(list(matched.values.values()))
    values = values if len(values) <= MAX_RECORDED else values[emulation.runs]
    return {"runs": {"names": list(matched.values), "values": values, "batch": np.zeros(len(values), int)}}
