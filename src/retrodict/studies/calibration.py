"""Simulation-based calibration (Cook, Gelman and Rubin 2006; Talts and others 2018).

Truths drawn from the prior must have uniform ranks among the posterior draws of data simulated from them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from retrodict.errors import ProblemError, listing
from retrodict.fitting.run import Options, run_fit
from retrodict.inference.setup import assemble
from retrodict.language.arrays import Floats
from retrodict.models.kinds import build_model
from retrodict.numerics.rows import thinned
from retrodict.posterior import Location, as_options, as_problem, frame
from retrodict.problem.dataset import Dataset
from retrodict.problem.problem import Problem
from retrodict.problem.settings import check_type
from retrodict.report.progress import with_notebook_bar
from retrodict.runtime.context import silent
from retrodict.studies.parallel import LOADING, each
from retrodict.studies.simulation import design_of, make_data

if TYPE_CHECKING:
    from pandas import DataFrame

FALSE_ALARMS = 0.01
"""The chance that a right problem fails, over all parameters and tests together."""
MIN_FITS, MAX_FITS = 20, 100_000
_ESS, _DRAWS_RANKED = 400, 99  # Thinned so far, the draws are as good as independent.
_MAX_UNCONVERGED = 0.1  # The share of the fits.
_Stated = tuple[Problem, Sequence[Dataset], Mapping[str, Dataset]]  # A problem and its tables, to send to a worker.
_IF_FAULTY = (
    "Unless another problem made the data, that is chance (1 time in 100) or the engine: "
    "repeat with another seed, then with another engine."
)


@dataclass(frozen=True)
class Calibration:
    ranks: Mapping[str, Floats]
    """For each quantity and fit, the share of the posterior below the truth."""
    num_unconverged: int

    @property
    def num_fits(self) -> int:
        return len(next(iter(self.ranks.values())))

    @property
    def faults(self) -> dict[str, str]:
        """What is wrong with each quantity that fails."""
        tests = {name: rank_tests(ranks) for name, ranks in self.ranks.items()}
        level = FALSE_ALARMS / sum(map(len, tests.values()))
        return {name: min(p, key=p.__getitem__) for name, p in tests.items() if min(p.values()) < level}

    @property
    def passed(self) -> bool:
        return not self.faults and self.num_unconverged <= _MAX_UNCONVERGED * self.num_fits

    @property
    def verdict(self) -> str:
        unconverged = f" {self.num_unconverged} of them did not converge." if self.num_unconverged else ""
        if self.passed:
            return f"Passed: over {self.num_fits} simulated fits the intervals cover as they should.{unconverged}"
        faults = listing(f"{name} is {fault}" for name, fault in self.faults.items())
        cause, remedy = (f": {faults}", _IF_FAULTY) if faults else ("", "Fit one simulated data set to see why.")
        return f"FAILED over {self.num_fits} simulated fits{cause}.{unconverged} {remedy}"

    def columns(self) -> dict[str, np.ndarray]:
        ranks, faults = np.array(list(self.ranks.values())), self.faults
        covered = {f"coverage_{level}": np.mean(np.abs(ranks - 0.5) < level / 200, axis=1) for level in (50, 90, 95)}
        verdicts = np.array([faults.get(name, "calibrated") for name in self.ranks])
        return {"parameter": np.array(list(self.ranks)), **covered, "verdict": verdicts}

    @property
    def table(self) -> "DataFrame":
        """How often the central 50%, 90% and 95% intervals held the truth."""
        return frame(self.columns()).set_index("parameter")

    def plot(self, **options: Any) -> Any:
        """The rank histograms, as Matplotlib axes."""
        from retrodict.report.canvas import draw
        from retrodict.report.studies import rank_panels

        return draw(rank_panels(self.ranks), **options)

    def __repr__(self) -> str:
        return self.verdict


@with_notebook_bar()
def calibrate(
    problem: Problem | Location, *, fits: int = 100, simulate_with: Problem | Location | None = None, **options: Any
) -> Calibration:
    """Fit `fits` data sets simulated from the prior, in parallel. Options are those of `fit`; `ess` is 400.

    With `simulate_with`, the data come from another problem, which shows what a wrong assumption would cost.
    """
    check_type(fits, int, "The number of fits")
    if not MIN_FITS <= fits <= MAX_FITS:
        raise ProblemError(f"The number of fits is {fits}. Ask for {MIN_FITS} to {MAX_FITS:,}.")
    problem, settings = as_problem(problem), as_options({"ess": _ESS, **options})
    design = design_of(problem)
    source = design if simulate_with is None else design_of(as_problem(simulate_with))
    ours, theirs = ([(o.name, o.block, o.size) for o in setup.likelihood.observations] for setup in (design, source))
    if ours != theirs:
        raise ProblemError("The two problems observe different columns or rows. Give them the same [[data]] tables.")
    alone = replace(settings, workers=1, executor=None, scheduler=None, progress=silent, time_left=None)
    fitted, simulated = ((setup.problem, setup.datasets, setup.input_tables) for setup in (design, source))
    trial = partial(_trial, fitted, simulated, alone)
    outcomes = each(trial, range(fits), settings.context(), "Fitting simulated data")
    names = [name for name in outcomes[0][0] if all(name in ranks for ranks, _ in outcomes)]
    if not names:
        raise ProblemError(
            "The simulation and the fit share no parameter, so nothing can be checked. Use the same names."
        )
    num_unconverged = sum(not converged for _, converged in outcomes)
    return Calibration({name: np.array([ranks[name] for ranks, _ in outcomes]) for name in names}, num_unconverged)


def rank_tests(ranks: Floats) -> dict[str, float]:
    """The p-value of three departures from uniform ranks, each under the words for it."""
    scores, count = special.ndtri(ranks), len(ranks)
    spread_out = special.chdtrc(count - 1, count * scores.var())
    steps = np.sort(ranks) - np.arange(count) / count
    return {
        f"biased {'low' if scores.mean() > 0 else 'high'}": 2 * special.ndtr(-abs(scores.mean()) * count**0.5),
        f"too {'confident' if spread_out < 0.5 else 'cautious'}": 2 * min(spread_out, 1 - spread_out),
        "misshapen": special.kolmogorov(count**0.5 * max(steps.max(), 1 / count - steps.min())),
    }


def _trial(fitted: _Stated, source: _Stated, options: Options, index: int) -> tuple[dict[str, float], bool]:
    problem, datasets, inputs = fitted
    context = options.context().within(f"fit {index}")
    with LOADING:
        design, model = design_of(*source), build_model(problem)
    truth, made = make_data(design, {}, context)
    datasets = [replace(own, columns={**new.columns, **own.columns}) for own, new in zip(datasets, made, strict=True)]
    rng = context.rng("rank")
    setup = assemble(problem, model, datasets, inputs)
    result = run_fit(setup, replace(options, seed=int(rng.integers(2**62))))
    ranks = {}
    for name in [name for name in result.reported if name in truth]:
        # With ties and a uniform jitter the rank is exactly uniform.
        draws = thinned(result.reported[name].ravel(), min(_DRAWS_RANKED, options.ess // 4))
        below, tied = np.sum(draws < truth[name]), np.sum(draws == truth[name])
        ranks[name] = float((below + rng.uniform() * (tied + 1)) / (len(draws) + 1))
    return ranks, result.summary["converged"]
