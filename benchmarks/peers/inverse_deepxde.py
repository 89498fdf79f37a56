"""KdV or the vortex by DeepXDE (Lu, Meng, Mao and Karniadakis 2021), on its JAX backend and one core.

The network, points and training are those of its inverse Navier-Stokes example, the largest of its inverse examples.

Usage: inverse_deepxde.py kdv|vortex TABLE.csv SEED CPU_SECONDS
Prints a line [CPU seconds, l1, l2] for every hundredth step, until the training ends or the time is spent.
"""

import os
import sys
import time

os.environ["DDE_BACKEND"] = "jax"
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import deepxde as dde
import numpy as np

HIDDEN, POINTS = [50] * 6, {"num_domain": 700, "num_boundary": 200, "num_initial": 100}
RATES, STEPS = (1e-3, 1e-4), 10_000


def slope(y, x, *axes):
    """Of every output. On JAX a derivative comes with its function, from which the next one is taken."""
    for axis in axes:
        y = dde.grad.jacobian(y, x, j=axis)
    return y[0].T


def kdv(table):
    def residual(x, y, unknowns):
        return (slope(y, x, 1) + unknowns[0] * y[0].T * slope(y, x, 0) + unknowns[1] * slope(y, x, 0, 0, 0)).T

    region = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    places = np.column_stack([table["x"], table["t"]])
    conditions = [
        dde.icbc.IC(region, lambda x: np.cos(np.pi * x[:, :1]), lambda _, is_initial: is_initial),
        dde.icbc.PeriodicBC(region, 0, lambda _, is_boundary: is_boundary),
        dde.icbc.PointSetBC(places, table["reading"][:, None]),
    ]
    return dde.data.TimePDE(region, residual, conditions, anchors=places, **POINTS), [2, *HIDDEN, 1]


def vortex(table):
    def residuals(x, y, unknowns):
        (u, v, _), (along_x, along_y, along_t) = y[0].T, (slope(y, x, axis) for axis in range(3))
        rates = along_t + unknowns[0] * (u * along_x + v * along_y)
        rates -= unknowns[1] * (slope(y, x, 0, 0) + slope(y, x, 1, 1))
        return [line[:, None] for line in (along_x[0] + along_y[1], rates[0] + along_x[2], rates[1] + along_y[2])]

    region = dde.geometry.GeometryXTime(dde.geometry.Rectangle([0, 0], [np.pi, np.pi]), dde.geometry.TimeDomain(0, 2))
    places = np.column_stack([table["x"], table["y"], table["t"]])
    conditions = [dde.icbc.PointSetBC(places, table[name][:, None], component=i) for i, name in enumerate(["um", "vm"])]
    return dde.data.TimePDE(region, residuals, conditions, anchors=places, **POINTS), [3, *HIDDEN, 3]


class History(dde.callbacks.Callback):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def on_epoch_end(self):
        if self.model.train_state.step % 100 == 0:
            print([time.process_time(), *map(float, self.model.params[1])], flush=True)
            self.model.stop_training = time.process_time() > self.seconds


def main(name, path, seed, seconds):
    dde.config.set_random_seed(int(seed))
    dde.config.set_default_autodiff("forward")  # Which suits few coordinates and several outputs.
    data, widths = {"kdv": kdv, "vortex": vortex}[name](np.genfromtxt(path, delimiter=",", names=True))
    model, history = dde.Model(data, dde.nn.FNN(widths, "tanh", "Glorot uniform")), History(float(seconds))
    unknowns = [dde.Variable(0.0), dde.Variable(0.0)]
    for rate in RATES:
        if not model.stop_training:
            model.compile("adam", lr=rate, external_trainable_variables=unknowns, verbose=0)
            model.train(iterations=STEPS, callbacks=[history], display_every=STEPS, verbose=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
