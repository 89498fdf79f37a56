"""One compartment with repeated boluses, in closed form, by NumPyro's NUTS: two parallel chains, non-centred effects.

Usage: phenobarbital_numpyro.py EVENTS.csv SEED. The table has columns Subject, Wt, time, dose and conc, with a dose or
a reading in each row. Prints the least effective size of the population's parameters.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import HalfNormal, LogNormal, Normal, Uniform
from numpyro.infer import MCMC, NUTS, init_to_median

NUM_CHAINS = 2
POPULATION = ("typical", "power", "omega", "rho", "sigma")


def model(log_weight, who, elapsed, amounts, levels):
    """Each pair is for clearance and volume. `elapsed` and `amounts` are (reading, earlier dose), padded with zeros."""
    typical = numpyro.sample("typical", Normal(np.array([-5.0, 0.0]), 1))
    power = numpyro.sample("power", Normal(np.ones(2), 0.5))
    omega = numpyro.sample("omega", HalfNormal(np.full(2, 0.5)))
    rho, sigma = numpyro.sample("rho", Uniform(-0.95, 0.95)), numpyro.sample("sigma", HalfNormal(0.5))
    eta = numpyro.sample("eta", Normal(np.zeros((len(log_weight), 2)), 1))
    mixing = jnp.array([[jnp.sqrt(1 - rho**2), 0], [rho, 1]])
    log_clearance, log_volume = (typical + power * log_weight[:, None] + omega * (eta @ mixing))[who].T
    in_body = (amounts * jnp.exp(-jnp.exp(log_clearance - log_volume)[:, None] * elapsed)).sum(1)
    numpyro.sample("levels", LogNormal(jnp.log(in_body) - log_volume, sigma), obs=levels)


def read(path):
    table = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
    _, firsts, who = np.unique(table["Subject"], return_index=True, return_inverse=True)
    readings = np.flatnonzero(np.isfinite(table["conc"]))
    earlier = [table[:row][(who[:row] == who[row]) & np.isfinite(table["dose"][:row])] for row in readings]
    elapsed, amounts = np.zeros((2, len(readings), max(map(len, earlier))))
    for index, (row, doses) in enumerate(zip(readings, earlier, strict=True)):
        elapsed[index, : len(doses)], amounts[index, : len(doses)] = table["time"][row] - doses["time"], doses["dose"]
    return np.log(table["Wt"][firsts] / 1.5), who[readings], elapsed, amounts, table["conc"][readings]


def main(path, seed):
    numpyro.enable_x64()
    numpyro.set_host_device_count(NUM_CHAINS)
    kernel = NUTS(model, init_strategy=init_to_median)
    sampler = MCMC(kernel, num_warmup=700, num_samples=5000, num_chains=NUM_CHAINS, progress_bar=False)
    sampler.run(jax.random.key(int(seed)), *read(path))
    draws = sampler.get_samples(group_by_chain=True)
    print(min(effective_sample_size(np.asarray(draws[name])).min() for name in POPULATION))


if __name__ == "__main__":
    main(*sys.argv[1:])
