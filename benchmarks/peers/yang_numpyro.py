"""Yang, Meng and Karniadakis's 1D reaction rate by NumPyro's NUTS over all 2,701 weights, from a trained start.

Usage: yang_numpyro.py TABLE.csv TABLE.csv SEED [DRAWS]. One table has columns x and f, the other x and y.
Prints the effective size of k. It does not ask whether the weights have mixed.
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
from numpyro.infer.util import log_density

WIDTH, NUM_CHAINS, NOISE_SD = 50, 4, 0.01
SHAPES = {"k": (), "first": (2, WIDTH), "second": (WIDTH + 1, WIDTH), "last": (WIDTH + 1,)}


def state_and_curvature(unknowns, x):
    """Derivatives are carried forward by hand, which is quicker than nesting jax.grad."""
    (slopes, shifts), second, last = unknowns["first"], unknowns["second"], unknowns["last"]
    inner = jnp.tanh(x[:, None] * slopes + shifts)
    rise = (1 - inner**2) * slopes
    value, slope, bend = jnp.stack([inner, rise, -2 * inner * rise * slopes]) @ second[:-1]
    outer = jnp.tanh(value + second[-1])
    return outer @ last[:-1] + last[-1], ((1 - outer**2) * (bend - 2 * outer * slope**2)) @ last[:-1]


def model(source, state):
    unknowns = {name: numpyro.sample(name, Normal(0, 1).expand(shape)) for name, shape in SHAPES.items()}
    u, u_xx = state_and_curvature(unknowns, np.append(source[0], state[0]))
    count = source.shape[1]
    numpyro.sample("f", Normal(0.01 * u_xx[:count] + unknowns["k"] * jnp.tanh(u[:count]), NOISE_SD), obs=source[1])
    numpyro.sample("u", Normal(u[count:], NOISE_SD), obs=state[1])


def trained(rng, *tables):
    def step(_, carried):
        unknowns, moments = carried
        slope = jax.grad(lambda unknowns: -log_density(model, tables, {}, unknowns)[0])(unknowns)
        change, moments = adam.update(slope, moments)
        return optax.apply_updates(unknowns, change), moments

    adam = optax.adam(optax.cosine_decay_schedule(0.003, 10_000))
    guess = {name: jnp.asarray(rng.standard_normal(shape)) for name, shape in SHAPES.items()}
    guess |= {"last": 0.1 * guess["last"], "k": jnp.zeros(())}
    return jax.lax.fori_loop(0, 10_000, step, (guess, adam.init(guess)))[0]


def main(first, second, seed, draws=200):
    numpyro.enable_x64()
    numpyro.set_host_device_count(NUM_CHAINS)
    read = [np.genfromtxt(table, delimiter=",", names=True) for table in (first, second)]
    tables = [np.array([table["x"], table[name]]) for name in "fy" for table in read if name in table.dtype.names]
    kernel = NUTS(model, init_strategy=init_to_value(values=trained(np.random.default_rng(int(seed)), *tables)))
    chains = MCMC(kernel, num_warmup=int(draws) // 2, num_samples=int(draws), num_chains=NUM_CHAINS, progress_bar=False)
    chains.run(jax.random.key(int(seed)), *tables)
    k = chains.get_samples(group_by_chain=True)["k"]
    print(f"k = {k.mean():.4f} +- {k.std():.4f}", file=sys.stderr)
    return float(effective_sample_size(np.asarray(k)))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
