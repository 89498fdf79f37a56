"""Batches of likelihoods and gradients of a stiff ODE, against AMICI, on one core.

The model is the dimerisation of STAT5 by Boehm, Adlung, Schilling, Roth, Klingmüller and Lehmann (2014). Its readings
and fitted values come from Boehm_JProteomeRes2014 in the PEtab benchmark collection, which the peer also reads.
"""

import statistics
import time

import measure
import numpy as np
import pandas as pd

import retrodict as rd

NUM_DRAWS, SPREAD = 4096, 0.1  # Draws lie about the fitted values, by this sd of their logs.
VOLUMES = 1.4 / 0.45  # Of the cytoplasm over the nucleus.
MODEL = {
    "domain": {"t": [0, 240]},
    "states": ["A", "B", "AA", "AB", "BB", "nAA", "nAB", "nBB"],
    "equations": [
        f"d(A, t) = (2*k_exp_homo*nAA + k_exp_hetero*nAB)/{VOLUMES} - drive*A*(2*A + B)",
        f"d(B, t) = (2*k_exp_homo*nBB + k_exp_hetero*nAB)/{VOLUMES} - drive*B*(2*B + A)",
        *(
            line
            for pair, kind in [("AA", "homo"), ("AB", "hetero"), ("BB", "homo")]
            for line in [
                f"d({pair}, t) = drive*{'*'.join(pair)} - k_imp_{kind}*{pair}",
                f"d(n{pair}, t) = {VOLUMES}*k_imp_{kind}*{pair} - k_exp_{kind}*n{pair}",
                f"{pair}(0) = 0",
                f"n{pair}(0) = 0",
            ]
        ),
        "A(0) = 207.6*0.693",
        "B(0) = 207.6*(1 - 0.693)",
    ],
}
DEFINED = {
    "drive": "1.25e-7*k_phos*exp(-Epo_degradation_BaF3*t)",
    "all_a": "AB + 0.107*(A + 2*AA)",
    "all_b": "AB + 0.893*(B + 2*BB)",
    "pSTAT5A_rel": "100*(AB + 0.214*AA)/all_a",
    "pSTAT5B_rel": "100*(AB + 1.786*BB)/all_b",
    "rSTAT5A_rel": "100*all_a/(all_a + all_b)",
}


def compare_likelihoods(folder, seed):
    readings, listed = (pd.read_csv(next(folder.glob(f"{name}*.tsv")), sep="\t") for name in ("measure", "parameters"))
    fitted = listed[listed["estimate"] == 1].set_index("parameterId")["nominalValue"].to_dict()
    data = [
        rd.Data({"t": rows["time"], "y": rows["measurement"]}, observe=f"y ~ normal({name}, sd_{name})")
        for name, rows in readings.groupby("observableId")
    ]
    problem = rd.Problem(
        parameters=dict.fromkeys(fitted, "loguniform(1e-5, 1e5)"), define=DEFINED, model=MODEL, data=data
    )
    ours, rng = rd.log_likelihood(problem, workers=1), np.random.default_rng(seed)
    draws = {name: np.minimum(value * rng.lognormal(0, SPREAD, NUM_DRAWS), 1e5) for name, value in fitted.items()}
    exact, *theirs = measure.python(measure.HERE / "peers" / "stat5_amici.py", next(folder.glob("*.yaml"))).json
    measure.header("Boehm", "Ours, µs", "AMICI, µs", "Ratio")
    for name, call, peer in zip(["Likelihood", "Gradient"], [ours, ours.gradient], theirs, strict=True):
        seconds = statistics.median(_seconds(call, draws) for _ in range(5)) / NUM_DRAWS
        measure.row(name, 1e6 * seconds, f"{1e6 * peer:,.0f}", f"{peer / seconds:.0f}x")
    print(f"\nThe log likelihood at the fitted values is {ours(fitted):.4f}, and AMICI's {exact:.4f}.")


def _seconds(call, draws):
    start = time.perf_counter()
    call(draws)
    return time.perf_counter() - start
