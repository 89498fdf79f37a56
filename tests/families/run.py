"""Fits random problems whose posteriors are known, and counts the right, the not converged and the wrong."""

import argparse
import sys

import numpy as np
from catalogue import FAMILIES, draw_case
from judge import OUTCOMES, RIGHT, WRONG, kolmogorov_distance, run_trial

LEVELS = [0.025, 0.16, 0.5, 0.84, 0.975]


def show(family, seed):
    case, trial = draw_case(family, seed), run_trial(family, seed)
    posterior, exact = trial.posterior, trial.exact
    print(case.observe, f"with {len(case.separable.observed)} readings", case.separable.priors, posterior, sep="\n")
    print(f"\nQuantiles at {LEVELS}")
    for name, cdf in exact.cdfs.items():
        print(f"{name}: Kolmogorov distance {kolmogorov_distance(posterior[name], cdf):.3f}")
        for label, draws in ("exact", exact.draws), ("fitted", posterior):
            print(f"  {label:7}", *(f"{value:12.6g}" for value in np.quantile(draws[name], LEVELS)))
    stated = posterior.info["log_evidence_error"]
    print(f"Log evidence: exact {exact.log_evidence:.3f}, fitted {posterior.log_evidence} +- {stated}\n{trial}")


def table(results):
    """From each family's (outcome, seconds) to Markdown."""
    lines = ["| Family | Right | Not converged | Wrong | Median seconds |", "|---|---|---|---|---|"]
    every = [pair for pairs in results.values() for pair in pairs]
    for family, pairs in (results | {"All": every}).items():
        outcomes, seconds = zip(*pairs, strict=True)
        counts = " | ".join(str(outcomes.count(outcome)) for outcome in OUTCOMES)
        lines.append(f"| {family} | {counts} | {np.median(seconds):.1f} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--count", type=int, default=5, help="problems of each family")
    parser.add_argument("--seed", type=int, default=0, help="of the first problem; the others follow on")
    parser.add_argument("--show", nargs=2, metavar=("FAMILY", "SEED"), help="print one exact and fitted answer")
    arguments = parser.parse_args()
    chosen = arguments.show[:1] if arguments.show else arguments.families or list(FAMILIES)
    if unknown := set(chosen) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(unknown)}")
    if arguments.show:
        return show(chosen[0], int(arguments.show[1]))
    results = {family: [] for family in chosen}
    for family in chosen:
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            trial = run_trial(family, seed)
            results[family].append((trial.outcome, trial.seconds))
            if trial.outcome != RIGHT:
                print(trial, flush=True)
    print("\n" + table(results))
    return any(outcome == WRONG for pairs in results.values() for outcome, _ in pairs)


if __name__ == "__main__":
    sys.exit(main())
