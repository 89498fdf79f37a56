"""A problem for each feature of the language, made as those of `problems.py` are."""

import meshio
import numpy as np
import pandas as pd
from problems import write
from scipy import special

import retrodict as rd

SBML = """<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2"><model id="chain">
<listOfCompartments><compartment id="cell" size="1" constant="true"/></listOfCompartments>
<listOfSpecies>{species}</listOfSpecies>
<listOfParameters><parameter id="kA" value="1" constant="true"/><parameter id="kB" value="1" constant="true"/>
</listOfParameters><listOfReactions>{reactions}</listOfReactions></model></sbml>
"""
SPECIES = """<species id="{0}" compartment="cell" initialConcentration="0" hasOnlySubstanceUnits="false"
boundaryCondition="false" constant="false"/>"""
REACTION = """<reaction id="from{0}" reversible="false">
<listOfReactants><speciesReference species="{0}" stoichiometry="1" constant="true"/></listOfReactants>
<listOfProducts><speciesReference species="{1}" stoichiometry="1" constant="true"/></listOfProducts>
<kineticLaw><math xmlns="http://www.w3.org/1998/Math/MathML"><apply><times/><ci>k{0}</ci><ci>{0}</ci></apply></math>
</kineticLaw></reaction>"""
PETAB = """format_version: 1
parameter_file: parameters.tsv
problems:
  - {sbml_files: [chain.xml], condition_files: [conditions.tsv], observable_files: [observables.tsv],
     measurement_files: [measurements.tsv]}
"""


def delayed_feedback(folder, rng, rows):
    """The method of steps gives a finite series."""
    t, j = np.linspace(0.1, 10, rows), np.arange(12)[:, None]
    exact = np.sum((-0.9 * np.maximum(t - (j - 1) * 1.2, 0)) ** j / special.factorial(j), axis=0)
    model = {"domain": {"t": [0, 10]}, "states": ["N"], "equations": ["d(N, t) = -k*N(t - tau)", "N = 1 before t = 0"]}
    priors = {"k": "uniform(0.1, 2)", "tau": "uniform(0.3, 3)"}
    write(folder, {"t": t, "y": rng.normal(exact, 0.05)}, "y ~ normal(N, 0.05)", parameters=priors, model=model)
    return {"k": 0.9, "tau": 1.2}


def bouncing_ball(folder, rng, rows):
    t, speeds = np.linspace(0.02, 2.5, rows), np.sqrt(2 * 9.8 * 2) * 0.85 ** np.arange(8)
    landings = np.cumsum(2 * speeds / 9.8) - speeds[0] / 9.8
    flight = np.searchsorted(landings, t)
    left = landings[flight] - t
    lines = ["d(h, t) = v", "d(v, t) = -g", "h = 2 at t = 0", "v = 0 at t = 0", "v = -bounce*v when h < 0"]
    write(
        folder,
        {"t": t, "y": rng.normal(speeds[flight] * left - 4.9 * left**2, 0.03)},
        "y ~ normal(h, 0.03)",
        parameters={"g": "uniform(7, 12)", "bounce": "uniform(0.7, 1)"},
        model={"domain": {"t": [0, 2.5]}, "states": ["h", "v"], "equations": lines},
    )
    return {"g": 9.8, "bounce": 0.85}


def rest_before_drug(folder, rng, experiments):
    drug, t = np.repeat(np.linspace(0.2, 3, experiments), 6), np.tile([0, 0.5, 1, 2, 4, np.inf], experiments)
    rate = 0.5 + 0.8 * drug
    exact = 3 / rate + (6 - 3 / rate) * np.exp(-rate * t)
    model = {"domain": {"t": [0, 4]}, "states": ["A"], "experiments": "drug", "equilibrate": {"drug": 0}}
    model["equations"] = ["d(A, t) = supply - (k + effect*drug)*A", "A = 0 at t = 0"]
    priors = dict.fromkeys(["supply", "k", "effect"], "lognormal(0, 1)")
    table = {"drug": drug, "t": t, "y": rng.normal(exact, 0.1)}
    write(folder, table, "y ~ normal(A, 0.1)", parameters=priors, model=model)
    return {"supply": 3, "k": 0.5, "effect": 0.8}


def petab_chain(folder, rng, conditions):
    """A to B to C, from a different amount of A in each condition."""
    names, starts = np.char.add("c", np.arange(conditions).astype(str)), np.linspace(1, 5, conditions)
    which, t = np.repeat(range(conditions), 6), np.tile([0.25, 0.5, 1, 2, 4, 8], conditions)
    exact = starts[which] * 1.5 / (1.5 - 0.3) * (np.exp(-0.3 * t) - np.exp(-1.5 * t))
    seen = {"simulationConditionId": names[which], "time": t, "measurement": rng.normal(exact, 0.05)}
    limits = {"parameterScale": "log10", "lowerBound": 1e-3, "upperBound": 100, "nominalValue": 1, "estimate": 1}
    tables = {
        "conditions": {"conditionId": names, "A": starts},
        "observables": {"observableId": ["seen"], "observableFormula": "B", "noiseFormula": "sd"},
        "measurements": {"observableId": "seen", **seen},
        "parameters": {"parameterId": ["kA", "kB", "sd"], **limits},
    }
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(folder / f"{name}.tsv", sep="\t", index=False)
    parts = {"species": "".join(map(SPECIES.format, "ABC")), "reactions": "".join(map(REACTION.format, "AB", "BC"))}
    (folder / "chain.xml").write_text(SBML.format(**parts))
    (folder / "problem.yaml").write_text(PETAB)
    return {"kA": 1.5, "kB": 0.3, "sd": 0.05}


def heated_disc(folder, rng, rows):
    place = np.sqrt(rng.uniform(0, 0.9, rows)) * np.exp(2j * np.pi * rng.random(rows))
    exact = (1 - np.abs(place) ** 2) / (4 * 0.5) + 1 / (2 * 2)
    model = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "shapes": {"rim": "disc(0, 0, 1)"}, "region": "rim"}
    model |= {"states": ["u"], "equations": ["-k*(d(u, x, x) + d(u, y, y)) = 1", "-k*d(u, normal) = h*u at rim"]}
    table = {"x": place.real, "y": place.imag, "T": rng.normal(exact, 0.01)}
    write(folder, table, "T ~ normal(u, 0.01)", parameters=dict.fromkeys("kh", "lognormal(0, 1)"), model=model)
    return {"k": 0.5, "h": 2}


def write_square(folder, cells):
    """The unit square as `square.vtu`, with so many cells along each side."""
    line, number = np.linspace(0, 1, cells + 1), np.arange((cells + 1) ** 2).reshape(cells + 1, -1)
    points = np.stack(np.meshgrid(line, line, [0.0], indexing="ij"), -1).reshape(-1, 3)
    quads = np.stack([number[:-1, :-1], number[1:, :-1], number[1:, 1:], number[:-1, 1:]], -1).reshape(-1, 4)
    meshio.write(folder / "square.vtu", meshio.Mesh(points, [("quad", quads)]))


def heated_square(folder, rng, nodes):
    write_square(folder, round(nodes**0.5) - 1)
    x, y = rng.uniform(0.05, 0.95, (2, 40))
    exact = sum(np.sin(n * np.pi * x) * np.sin(np.pi * y) / (0.05 * (n**2 + 1) * np.pi**2 + 1) for n in (1, 2))
    lines = ["loss*u - k*(d(u, x, x) + d(u, y, y)) = (sin(pi*x) + sin(2*pi*x))*sin(pi*y)", "u = 0 at boundary"]
    write(
        folder,
        {"x": x, "y": y, "T": rng.normal(exact, 0.02)},
        "T ~ normal(u, 0.02)",
        parameters={"k": "lognormal(-3, 1)", "loss": "lognormal(0, 1)"},
        model={"mesh": {"file": "square.vtu", "refine": False}, "states": ["u"], "equations": lines},
    )
    return {"k": 0.05, "loss": 1}


def hidden_source(folder, rng, rows):
    x, y = rng.uniform(0.05, 0.95, (2, rows))
    model = {"domain": {"x": [0, 1], "y": [0, 1]}, "states": ["u"]}
    write(
        folder,
        {"x": x, "y": y, "T": rng.normal(np.sin(np.pi * x) * np.sin(np.pi * y), 0.02)},
        "T ~ normal(u, 0.02)",
        parameters={"q": "field(x, y, sd=20, length=0.5, smoothness=2.5)"},
        define={"middle": "q(0.5, 0.5)"},
        model=model | {"equations": ["-d(u, x, x) - d(u, y, y) = q", "u = 0 at boundary"]},
    )
    return {"middle": 2 * np.pi**2}


def rough_curve(folder, rng, rows):
    x = np.linspace(0, 1, rows)
    write(
        folder,
        {"x": x, "n": rng.poisson(np.exp(3 + np.sin(5 * x)))},
        "n ~ poisson(exp(f))",
        parameters={"f": "field(x, mean=3, sd=1, length=0.3, smoothness=1.5)"},
        define={"middle": "f(0.5)"},
    )
    return {"middle": 3 + np.sin(2.5)}


def impedance(folder, rng, rows):
    f = np.geomspace(1, 1e5, rows)
    exact = 10 + 100 / (1 + (2j * np.pi * f * 1e-3) ** 0.8)
    priors = dict.fromkeys(["R0", "R"], "loguniform(1, 1e4)") | {"tau": "loguniform(1e-6, 1)", "n": "uniform(0.3, 1)"}
    write(
        folder,
        {"f": f, "re": rng.normal(exact.real, 0.5), "im": rng.normal(exact.imag, 0.5)},
        ["re ~ normal(real(Z), 0.5)", "im ~ normal(imag(Z), 0.5)"],
        parameters=priors,
        define={"Z": "R0 + R/(1 + (2j*pi*f*tau)^n)"},
    )
    return {"R0": 10, "R": 100, "tau": 1e-3, "n": 0.8}


def integral_and_root(folder, rng, rows):
    """An error function and Lambert's W, each written as what defines it."""
    x = np.linspace(0.1, 3, rows)
    exact = 0.8 * np.sqrt(np.pi) / 2 * special.erf(x / 0.8) + special.lambertw(2 * x).real
    curve = "integral(exp(-(s/width)^2), s, 0, x) + root(w*exp(w) - gain*x, w, 0, 10)"
    priors = dict.fromkeys(["width", "gain"], "lognormal(0, 0.7)")
    write(folder, {"x": x, "y": rng.normal(exact, 0.02)}, f"y ~ normal({curve}, 0.02)", parameters=priors)
    return {"width": 0.8, "gain": 2}


def lifetime(folder, rng, rows):
    """A decay through a measured Gaussian response, of mean 1 and sd 0.15."""
    t, fine = np.linspace(0, 8, rows), np.linspace(0, 8, 800)
    response = np.exp(-(((fine - 1) / 0.15) ** 2) / 2) / (0.15 * np.sqrt(2 * np.pi))
    pd.DataFrame({"t": fine, "irf": response}).to_csv(folder / "response.csv", index=False)
    exact = 500 * np.exp((1 - t) / 1.2 + (0.15 / 1.2) ** 2 / 2) * special.ndtr((t - 1) / 0.15 - 0.15 / 1.2)
    write(
        folder,
        {"t": t, "counts": rng.poisson(exact + 3)},
        "counts ~ poisson(convolve(A*exp(-t/tau), irf(t - shift), t) + 3)",
        parameters={"A": "uniform(0, 5000)", "tau": "uniform(0.2, 5)", "shift": "normal(0, 0.1)"},
        inputs={"irf": {"file": "response.csv", "over": "t", "value": "irf"}},
    )
    return {"A": 500, "tau": 1.2, "shift": 0}


def staircase(folder, rng, count, prior="normal(0, 1)"):
    """With a prior that is much narrower than the default, the fit should say that the prior decides."""
    x, levels = np.arange(5 * count) / 5, rng.normal(0, 0.1, count)
    table = {"x": x, "y": rng.normal(np.repeat(levels, 5), 0.1)}
    write(folder, table, "y ~ normal(level[floor(x)], 0.1)", parameters={"level": {"prior": prior, "shape": count}})
    return {f"level[{i}]": level for i, level in enumerate(levels)}


def whole_power(folder, rng, rows):
    x = rng.uniform(0, 1, rows)
    priors = {"n": "integer(1, 20)", "a": "lognormal(0, 1)"}
    write(folder, {"x": x, "y": rng.normal(2 * x**7, 0.3)}, "y ~ normal(a*x^n, 0.3)", parameters=priors)
    return {"n": 7, "a": 2}


def correlated_lines(folder, rng, groups):
    group, x = np.repeat(range(groups), 6), np.tile(np.linspace(-1, 1, 6), groups)
    a, b = rng.multivariate_normal([1, 2], [[0.25, 0.15], [0.15, 0.25]], groups)[group].T
    priors = {}
    for name in "ab":
        priors |= {f"{name}_mean": "normal(0, 5)", f"{name}_sd": "halfnormal(1)"}
        priors[name] = {"prior": f"normal({name}_mean, {name}_sd)", "per": "group"}
    table, pair = {"group": group, "x": x, "y": rng.normal(a + b * x, 0.2)}, {"between": ["a", "b"], "value": "lkj(2)"}
    write(folder, table, "y ~ normal(a + b*x, 0.2)", parameters=priors, correlations=[pair])
    return {"a_mean": 1, "b_mean": 2, "a_sd": 0.5, "b_sd": 0.5, "corr_a_b": 0.6}


def calibrated(folder, rng, count):
    """The gains of some sensors come from an earlier fit, and then all read one amount."""
    sensor, gains = np.arange(count), rng.lognormal(0, 0.2, count)
    standard = rd.Data({"i": sensor, "y": rng.normal(gains, 0.02)}, observe="y ~ normal(gain[i], 0.02)")
    first = rd.Problem(parameters={"gain": {"prior": "lognormal(0, 0.2)", "shape": count}}, data=standard)
    rd.fit(first, out=folder / "first", report=False)
    priors = {"gain": {"prior": "posterior('first')", "shape": count}, "amount": "uniform(0, 5)"}
    write(folder, {"i": sensor, "y": rng.normal(2 * gains, 0.1)}, "y ~ normal(gain[i]*amount, 0.1)", parameters=priors)
    return {"amount": 2}
