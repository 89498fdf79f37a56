"""Whether a table settles the posterior, in words for the user."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from retrodict.core.finding import Finding
from retrodict.core.plain import State
from retrodict.core.points import spread_out
from retrodict.core.surrogate.accuracy import TOLERANCE, border_error, share_for
from retrodict.core.surrogate.crowd import SIZE
from retrodict.core.surrogate.emulation import Emulation
from retrodict.core.surrogate.planning import MAX_SURPRISE, WIDENED, Planner
from retrodict.core.target import Review
from retrodict.errors import listing
from retrodict.language.arrays import Floats
from retrodict.models.table.orders import first_order, next_order
from retrodict.models.table.scales import outside

if TYPE_CHECKING:
    from retrodict.models.table.target import TableTarget

MAX_OUTSIDE = 0.02
MAX_UNTESTED = 0.2
"""The shares of the posterior, and of a prior, that may lie beyond the runs without a word."""
MAX_RECORDED = 2000
NEXT = "Make the runs in next_runs.csv, add them to the table, and repeat the command."


def review_empty(target: "TableTarget", rng: Generator) -> Review:
    finding = Finding("not_converged", f"{_why_empty(target)} These draws are the prior's. {NEXT}")
    findings = [finding, *target.model.contents.findings]
    return Review(converged=False, findings=findings, record={"next_runs": first_order(target, rng)})


def weight_of_readings(emulation: Emulation, z: Floats, error: float) -> float:
    """The runs themselves are right, so the posterior need be widened no more than takes in the best few."""
    size, score = emulation.interpolant.process.x.shape[1], emulation.target.score
    run = min(2 * size + 1, len(emulation.runs) - 1)
    gap = np.median(score(z, emulation.mean(z))) - score(emulation.z[run], emulation.interpolant.outputs[run])
    return max(share_for(error), float(np.fmin(0.01, size / 2 / max(gap, 1.0))))


def review_table(
    target: "TableTarget", emulation: Emulation, draws: Floats, found: tuple[float, str, float], rng: Generator
) -> Review:
    """`found` is the largest error, what was left out to show it, and the weight that it leaves the readings."""
    assert target.table.survey
    (error, omitted, share), z = found, draws[:: len(draws) // SIZE + 1]
    planner = Planner(target.table.survey, rng)
    border = border_error(planner.emulation, planner.crowd(z)) if planner.emulation.fence else 0.0
    beyond = outside(target.good_values(), target.prior.values(draws))
    extrapolated = [name for name, which in beyond.items() if which.mean() > MAX_OUTSIDE]
    unexplored = _unexplored(planner)
    faults = {
        f"Leaving out {omitted} shows an error in the log likelihood of {error:,.2f}, where {TOLERANCE} is "
        "allowed.": error > TOLERANCE,
        f"The posterior reaches beyond its runs in {listing(extrapolated)}.": bool(extrapolated),
        "Failed runs border the posterior, and it is not clear where.": border > TOLERANCE,
        "Another region may fit as well.": any(lead.is_likely for lead in planner.open_rivals),
        "The best fit is poor, and the runs are too far apart to rule out a better one.": unexplored,
    }
    findings, record = _notes(target, border, rng), _record(target, emulation)
    if reasons := " ".join(sentence for sentence, holds in faults.items() if holds):
        record["next_runs"] = next_order(target, planner, z, planner.crowd(z, WIDENED * share), unexplored)
        findings.insert(0, Finding("not_converged", f"The table cannot settle the posterior. {reasons} {NEXT}"))
    details = {"table_runs": len(target.complete_runs), "table_error": error}
    return Review(converged=not reasons, findings=findings, details=details, record=record, log_evidence_error=error)


def _unexplored(planner: Planner) -> bool:
    interpolant = planner.emulation.interpolant
    far = spread_out(interpolant.process.x, [0], 16)[1:]
    return (
        planner.fits_poorly and planner.surprise(interpolant.left_out()[far], interpolant.outputs[far]) > MAX_SURPRISE
    )


def _why_empty(target: "TableTarget") -> str:
    contents, query = target.model.contents, target.query
    if not contents.rows.num_runs:
        return f"There are no runs in {listing([*contents.labels, *contents.unwritten])} yet."
    if len(absent := query.lookup.absent()):
        return (
            f"The table lacks {len(absent):,} of the {query.size:,} conditions that the data need, such as "
            f"{query.describe(absent[0])}. Conditions are never interpolated; `where` can leave such readings out."
        )
    return (
        f"Of the table's {contents.rows.num_runs:,} runs, {len(target.complete_runs):,} have a row for each condition "
        "of the data, and too few of those give usable numbers."
    )


def _notes(target: "TableTarget", border: float, rng: Generator) -> list[Finding]:
    """What the user should know even of a table that suffices."""
    contents, good = target.model.contents, target.good_values()
    num_complete = len(target.complete_runs)
    num_failed, num_partial = num_complete - len(next(iter(good.values()))), contents.rows.num_runs - num_complete
    beyond = outside(good, target.prior.values(target.prior.sample(rng, 2000)))
    untested = [name for name, which in beyond.items() if which.mean() > MAX_UNTESTED]
    place = (
        "They border the posterior and cut it off: repeat them if you can." if border else "They lie off the posterior."
    )
    notes = [
        (
            num_failed,
            "failed_runs",
            f"{num_failed:,} of the table's runs failed and were given no probability. {place}",
        ),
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


def _record(target: "TableTarget", emulation: Emulation) -> State:
    """For plots: the runs, or of a large table those that were used."""
    values = np.column_stack(list(target.values.values()))
    values = values if len(values) <= MAX_RECORDED else values[emulation.runs]
    return {"runs": {"names": list(target.values), "values": values, "batch": np.zeros(len(values), int)}}
