"""Fits a case, and says whether the answer is right, honestly not converged, or wrong."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
from catalogue import draw_case
from quadrature import Exact

import retrodict as rd
from retrodict.models.simulator.cache.evaluator import CachedEvaluator

MAX_DISTANCE = 0.08
"""Kolmogorov distance. An effective size of 2,000, resampled to as many draws, exceeds it with probability
2 exp(-2 * 1000 * 0.08^2) = 6e-6 (Massart 1990): about once in a hundred suites of 500 problems with 4 unknowns."""
EVIDENCE_ERRORS, EVIDENCE_FLOOR = 4, 0.1
SLOW_RUN_SECONDS = 60.0
RIGHT, NOT_CONVERGED, WRONG = OUTCOMES = "right", "not converged", "wrong"


@dataclass(frozen=True)
class Trial:
    family: str
    seed: int
    posterior: rd.Posterior
    exact: Exact
    seconds: float
    outcome: str
    reasons: list[str]

    def __str__(self):
        how = f"{self.seconds:.1f} s, {self.posterior.info['model_runs']} runs"
        return f"{self.family} {self.seed}: {self.outcome} ({how}): {'; '.join(self.reasons)}"


def kolmogorov_distance(draws, cdf):
    """At 200 of the draws, so that what lies between modes counts for nothing."""
    ranks = np.linspace(0, len(draws) - 1, 200).astype(int)
    return np.abs(cdf(np.sort(draws)[ranks]) - (ranks + 0.5) / len(draws)).max()


def faults(exact, draws, log_evidence, log_evidence_error):
    distances = {name: kolmogorov_distance(draws[name], cdf) for name, cdf in exact.cdfs.items()}
    found = [f"{name} is off by {each:.2f}" for name, each in distances.items() if not each <= MAX_DISTANCE]
    if log_evidence is not None:
        miss, stated = log_evidence - exact.log_evidence, log_evidence_error or 0.0
        if not abs(miss) <= EVIDENCE_ERRORS * stated + EVIDENCE_FLOOR:
            found.append(f"the log evidence is off by {miss:+.2f}, with a stated error of {stated:.2f}")
    return found


def fit_case(case, seed):
    data = rd.Data(case.conditions | {"y": case.separable.observed}, observe=case.observe)
    model = {"model": case.model} if case.model else {}
    problem = rd.Problem(parameters=case.separable.priors | case.parameters, data=data, **model)
    # Only the timing of runs is replaced, so `auto` makes its own choice and nothing has to sleep.
    timing = property(lambda _: SLOW_RUN_SECONDS, lambda *_: None)
    with mock.patch.object(CachedEvaluator, "seconds", timing, create=True) if case.is_slow else nullcontext():
        return rd.fit(problem, seed=seed, workers=1)


def run_trial(family, seed):
    case, start = draw_case(family, seed), time.perf_counter()
    posterior = fit_case(case, seed)
    seconds, exact = time.perf_counter() - start, case.separable.exact()
    if posterior.converged:
        reasons = faults(exact, posterior, posterior.log_evidence, posterior.info["log_evidence_error"])
        outcome = WRONG if reasons else RIGHT
    else:
        outcome, reasons = NOT_CONVERGED, [each.message for each in posterior.findings if each.kind == "not_converged"]
    return Trial(family, seed, posterior, exact, seconds, outcome, reasons)
