"""The sampler of Aristoff and Bangerth (2023), on a banded Cholesky solver: DATA.csv SEED SECONDS."""

import json
import sys
import time

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from threadpoolctl import threadpool_limits

NOISE, PROPOSAL_SD = 0.05, 0.0725
SENSORS = np.stack(np.meshgrid(*[np.arange(1, 14) / 14] * 2, indexing="ij"), -1).reshape(-1, 2)


class Membrane:
    """Bilinear elements on a square grid. The band of the matrix is linear in the 64 stiffnesses."""

    def __init__(self, cells):
        self.size, self.width = (cells - 1) ** 2, cells + 1
        numbers = np.pad(np.arange(self.size).reshape(cells - 1, -1), 1, constant_values=-1)
        blocks = np.kron(np.arange(64).reshape(8, 8), np.ones((cells // 8,) * 2, int))
        entries = []
        for a, b, c, d in np.ndindex(2, 2, 2, 2):
            row, column = numbers[a : cells + a, b : cells + b], numbers[c : cells + c, d : cells + d]
            is_kept, weight = (row >= column) & (column >= 0), (2 / 3, -1 / 6, -1 / 3)[abs(a - c) + abs(b - d)]
            entries.append([np.full(is_kept.sum(), weight), (column * cells + row)[is_kept], blocks[is_kept]])
        weights, places, owners = map(np.concatenate, zip(*entries, strict=True))
        self.places, slots = np.unique(places, return_inverse=True)
        self.assembly, self.load = sparse.csr_array((weights, (slots, owners))), np.full(self.size, 10 / cells**2)
        across, up = np.clip(1 - np.abs(SENSORS.T[..., None] * cells - np.arange(1, cells)), 0, 1)
        self.reading = sparse.csr_array(np.einsum("si,sj->sij", across, up).reshape(len(SENSORS), -1))

    def predict(self, stiffness):
        band = np.zeros((self.size, self.width))
        band.ravel()[self.places] = self.assembly @ stiffness.ravel()
        return self.reading @ lapack.dpbsv(band.T, self.load, lower=1, overwrite_ab=1)[1]


def main(path, seed, seconds):
    membrane, seen = Membrane(32), np.loadtxt(path, delimiter=",", skiprows=1)[:, 2]

    def log_density(logs):
        misfit = (membrane.predict(np.exp(logs)) - seen) / NOISE
        return -misfit @ misfit / 2 - (logs - 4) @ (logs - 4) / 8

    rng, logs, kept, start = np.random.default_rng(seed), np.zeros(64), [], time.process_time()
    level = log_density(logs)
    while time.process_time() - start < seconds:
        for move, threshold in zip(PROPOSAL_SD * rng.normal(size=(100, 64)), np.log(rng.random(100)), strict=True):
            if (proposed := log_density(logs + move)) - level > threshold:
                logs, level = logs + move, proposed
        kept.append(logs)

    from retrodict.engines.mcmc.diagnostics import mixing  # So that both samplers are judged alike.

    least = min(mixing(chain[None]).ess for chain in np.array(kept[len(kept) // 10 :]).T)
    print(json.dumps({"ess": least, "seconds": seconds, "runs": 100 * len(kept)}))


if __name__ == "__main__":
    with threadpool_limits(1):
        main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
