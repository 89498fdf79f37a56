"""The rod's B-PINN as a NumPyro user would tune it: Adam, then four parallel chains with a dense mass matrix.

Usage: rod_numpyro.py READINGS.csv SEED. Prints the effective size of theta.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS, init_to_value

NUM_UNITS, NUM_CHAINS = 8, 4
NOISE_SD, RESIDUAL_SD = 0.003, 0.02
COLLOCATION = np.arange(1, 16) / 16


def temperature(weights, x):
    slopes, biases, outer = weights[:-1].reshape(3, NUM_UNITS)
    return x * (1 - x) * (outer @ jnp.tanh(slopes * x + biases) + weights[-1])


def misses(unknowns, x, y):
    """At the sensors, and of the equation."""
    along = jax.vmap(temperature, (None, 0))
    curvature = jax.vmap(jax.grad(jax.grad(temperature, 1), 1), (None, 0))(unknowns["weights"], COLLOCATION)
    return along(unknowns["weights"], x) - y, jnp.exp(unknowns["log_theta"]) * curvature + np.sin(np.pi * COLLOCATION)


def trained(key, x, y):
    def loss(unknowns):
        at_sensors, of_equation = misses(unknowns, x, y)
        decay = jnp.mean(jnp.append(unknowns["weights"], unknowns["log_theta"]) ** 2)
        return 50 * jnp.mean(at_sensors**2) + jnp.mean(of_equation**2) + 1e-4 * decay

    def step(_, carried):
        unknowns, moments = carried
        change, moments = adam.update(jax.grad(loss)(unknowns), moments)
        return optax.apply_updates(unknowns, change), moments

    adam = optax.adam(0.01)
    guess = {"weights": 0.1 * jax.random.normal(key, (3 * NUM_UNITS + 1,)), "log_theta": jnp.log(1.5)}
    return jax.lax.fori_loop(0, 3000, step, (guess, adam.init(guess)))[0]


def model(x, y):
    unknowns = {
        "weights": numpyro.sample("weights", Normal(0, 1).expand([3 * NUM_UNITS + 1])),
        "log_theta": numpyro.sample("log_theta", Normal(0, 0.5)),
    }
    at_sensors, of_equation = misses(unknowns, x, y)
    numpyro.factor("misses", -(jnp.sum((at_sensors / NOISE_SD) ** 2) + jnp.sum((of_equation / RESIDUAL_SD) ** 2)) / 2)


def main(table, seed):
    numpyro.enable_x64()
    numpyro.set_host_device_count(NUM_CHAINS)
    x, y = np.loadtxt(table, delimiter=",", skiprows=1, unpack=True)
    for_start, for_chains = jax.random.split(jax.random.key(int(seed)))
    start = init_to_value(values=trained(for_start, x, y))
    kernel = NUTS(model, init_strategy=start, target_accept_prob=0.9, dense_mass=True)
    chains = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=NUM_CHAINS, progress_bar=False)
    chains.run(for_chains, x, y)
    return float(effective_sample_size(np.exp(chains.get_samples(group_by_chain=True)["log_theta"])))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
