"""Logistic growth by lmfit: least squares, then its emcee from there. Imports and reading are not timed."""

import json
import sys
import time

import emcee
import lmfit
import numpy as np

t, *curves = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1).T


def residual(p, od):
    return p["K"].value / (1 + np.exp(-p["r"].value * (t - p["h"].value))) - od


ess, start, cpu = 0.0, time.perf_counter(), time.process_time()
for od in curves:
    guess = lmfit.Parameters()
    guess.add_many(("r", 0.5, True, 0.05, 3), ("K", od.max(), True, 0, 3), ("h", 12, True, 0, 24))
    best = lmfit.minimize(residual, guess, args=(od,))
    best.params.add("__lnsigma", np.log(best.residual.std()), min=np.log(0.001), max=np.log(0.1))
    # 50 autocorrelation times, which is the least that emcee trusts.
    options = {"nwalkers": 24, "steps": 2800, "burn": 300, "is_weighted": False, "seed": int(sys.argv[2])}
    chain = lmfit.minimize(residual, best.params, "emcee", args=(od,), progress=False, **options).chain
    ess += chain[..., 0].size / emcee.autocorr.integrated_time(chain, tol=0).max()
print(json.dumps({"ess": ess, "seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}))
