"""A scratch assay's Fisher-KPP equation by NumPyro's NUTS through a diffrax method-of-lines solver.

Usage: scratch_numpyro.py DENSITIES.csv SEED. The table has columns Position, Time and AvgDens, with evenly spaced
positions that repeat at each time. The first time gives the initial state. Prints the least effective size.
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions import LogNormal, LogUniform, Normal
from numpyro.infer import MCMC, NUTS, init_to_median

NUM_CHAINS, CAPACITY = 2, 1.7e-3
NODES_PER_GAP = 3


def change(_, u, args):
    diffusivity, growth, spacing = args
    mirrored = jnp.pad(u, 1, mode="reflect")
    return diffusivity * jnp.diff(mirrored, 2) / spacing**2 + growth * u * (1 - u)


def model(positions, times, densities):
    diffusivity = numpyro.sample("D", LogNormal(np.log(500), 1))
    growth = numpyro.sample("lambda", LogNormal(np.log(0.05), 0.5))
    noise = numpyro.sample("sigma", LogUniform(1e-6, 1e-3))
    nodes, spacing = np.linspace(positions[0], positions[-1], NODES_PER_GAP * (len(positions) - 1) + 1, retstep=True)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=times[0],
        t1=times[-1],
        dt0=0.1,
        y0=jnp.interp(nodes, positions, densities[0]) / CAPACITY,
        args=(diffusivity, growth, spacing),
        saveat=diffrax.SaveAt(ts=times[1:]),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-7),
        adjoint=diffrax.ForwardMode(),  # With three unknowns, forward mode is the faster.
        throw=False,
    )
    numpyro.sample("densities", Normal(CAPACITY * solution.ys[:, ::NODES_PER_GAP], noise), obs=densities[1:])


def main(path, seed):
    numpyro.enable_x64()
    numpyro.set_host_device_count(NUM_CHAINS)
    table = np.sort(np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig"), order=["Time", "Position"])
    positions, times = np.unique(table["Position"]), np.unique(table["Time"])
    densities = table["AvgDens"].reshape(len(times), len(positions))
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_median, forward_mode_differentiation=True)
    sampler = MCMC(kernel, num_warmup=300, num_samples=1000, num_chains=NUM_CHAINS, progress_bar=False)
    sampler.run(jax.random.key(int(seed)), positions, times, densities)
    draws = {name: np.asarray(x) for name, x in sampler.get_samples(group_by_chain=True).items()}
    print(*(f"{name} = {x.mean():.4g} +- {x.std():.2g}" for name, x in draws.items()), sep=", ", file=sys.stderr)
    print(min(map(effective_sample_size, draws.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
