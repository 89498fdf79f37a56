"""The pumping test as it is usually done by hand: least squares for a start, then emcee with differential evolution.

Run as `theis_emcee.py TABLE`, with columns of distance (m), time (days) and drawdown (m). Prints the least effective
size.
"""

import sys

import emcee
import numpy as np
from scipy.optimize import least_squares
from scipy.special import exp1

PUMPING_RATE, THICKNESS = 788.0, 7.0
NUM_WALKERS, NUM_STEPS, NUM_DISCARDED = 32, 1000, 150


def main(path):
    distance, time, drawdown = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)

    def residuals(logs):
        conductivity, specific_storage = np.exp(logs[..., 0, None]), np.exp(logs[..., 1, None])
        well_function = exp1(distance**2 * specific_storage / (4 * conductivity * time))
        return PUMPING_RATE / (4 * np.pi * THICKNESS * conductivity) * well_function - drawdown

    def log_posterior(walkers):
        """Flat in the logarithms of conductivity, storage and noise."""
        log_sd = walkers[:, 2]
        return -np.square(residuals(walkers)).sum(1) / (2 * np.exp(2 * log_sd)) - drawdown.size * log_sd

    best = least_squares(residuals, np.log([30.0, 3e-5]))
    np.random.seed(0)  # emcee copies NumPy's global state.
    start = np.append(best.x, np.log(best.fun.std())) + np.random.normal(0, 0.01, (NUM_WALKERS, 3))
    sampler = emcee.EnsembleSampler(NUM_WALKERS, 3, log_posterior, moves=emcee.moves.DEMove(), vectorize=True)
    sampler.run_mcmc(start, NUM_STEPS)
    longest = sampler.get_autocorr_time(discard=NUM_DISCARDED, quiet=True).max()
    return NUM_WALKERS * (NUM_STEPS - NUM_DISCARDED) / longest


if __name__ == "__main__":
    print(main(sys.argv[1]))
