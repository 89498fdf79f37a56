"""Lotka and Volterra's equations by NumPyro's NUTS through JAX's ODE solver: two parallel chains, dense mass matrix.

Usage: lynx_hare_numpyro.py COUNTS.csv SEED. The table has columns t, hare and lynx. Prints the least effective size.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.experimental.ode import odeint
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import LogNormal, TruncatedNormal
from numpyro.infer import MCMC, NUTS, init_to_median

NUM_CHAINS = 2
RATE_MEANS, RATE_SDS = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])


def growth(populations, _, rates):
    (hare, lynx), (alpha, beta, gamma, delta) = populations, rates
    return jnp.stack([(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx])


def model(times, counts):
    rates = numpyro.sample("rates", TruncatedNormal(RATE_MEANS, RATE_SDS, low=0))
    first = numpyro.sample("first", LogNormal(np.full(2, np.log(10)), 1))
    noise = numpyro.sample("noise", LogNormal(np.full(2, -1.0), 1))
    populations = odeint(growth, first, times, rates, rtol=1e-6, atol=1e-5, mxstep=1000)
    numpyro.sample("counts", LogNormal(jnp.log(populations), noise), obs=counts)


def main(path, seed):
    numpyro.enable_x64()
    numpyro.set_host_device_count(NUM_CHAINS)
    table = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_median)
    sampler = MCMC(kernel, num_warmup=500, num_samples=1500, num_chains=NUM_CHAINS, progress_bar=False)
    sampler.run(jax.random.key(int(seed)), table["t"], np.column_stack([table["hare"], table["lynx"]]))
    print(min(effective_sample_size(np.asarray(x)).min() for x in sampler.get_samples(group_by_chain=True).values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
