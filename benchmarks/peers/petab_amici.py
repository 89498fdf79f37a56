"""AMICI's own time for one likelihood and one gradient of a PEtab problem, at its nominal values, on one core.

Usage: petab_amici.py PROBLEM.yaml. Prints the log likelihood, and both times in seconds. Compiling is not counted, nor
is the Python around each solve. The gradient is by forward or adjoint sensitivities, whichever is quicker.
"""

import json
import logging
import statistics
import sys
import tempfile

import petab.v1 as petab
from amici.importers.petab.v1 import import_petab_problem
from amici.sim.sundials import SensitivityMethod, SensitivityOrder
from amici.sim.sundials.petab.v1 import simulate_petab


def main(path, folder):
    problem = petab.Problem.from_yaml(path)
    model = import_petab_problem(problem, folder, verbose=logging.ERROR)
    solver = model.create_solver()
    solver.set_relative_tolerance(1e-6)
    solver.set_absolute_tolerance(1e-9)

    def timed():
        runs = [simulate_petab(problem, amici_model=model, solver=solver, log_level=logging.ERROR) for _ in range(7)]
        return runs[0]["llh"], statistics.median(sum(r.cpu_time_total for r in run["rdatas"]) for run in runs) / 1000

    log_likelihood, plain = timed()
    solver.set_sensitivity_order(SensitivityOrder.first)
    gradients = []
    for method in (SensitivityMethod.forward, SensitivityMethod.adjoint):
        solver.set_sensitivity_method(method)
        gradients.append(timed()[1])
    return [log_likelihood, plain, min(gradients)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(sys.argv[1], scratch)))
