"""Problems with data made fresh from closed forms or SciPy, never by retrodict itself.

Each function takes a folder, a random generator and perhaps a size. It writes problem.toml and data.csv there, and
returns the true values.
"""

import sys

import numpy as np
import pandas as pd
import tomli_w
from scipy import integrate, special

ROD = {
    "domain": {"x": [0, 1]},
    "states": ["u"],
    "equations": ["-theta*d(u, x, x) = sin(pi*x)", "u = 0 at x = 0", "u = 0 at x = 1"],
    "method": "pinn",
}
DECAY = {"a": "lognormal(0.5, 0.5)", "k": "lognormal(0, 0.5)"}
PROGRAM = """import csv, math, sys
a, k = map(float, sys.argv[1:3])
times = [float(row["t"]) for row in csv.DictReader(open(sys.argv[3]))]
open(sys.argv[4], "w").write("u\\n" + "".join(f"{a * math.exp(-k * t)!r}\\n" for t in times))
"""


def write(folder, table, observe, *, block=None, more=(), **sections):
    pd.DataFrame(table).to_csv(folder / "data.csv", index=False, float_format="%.9g")
    data = [{"file": "data.csv", "observe": observe, **(block or {})}, *more]
    (folder / "problem.toml").write_text(tomli_w.dumps({**sections, "data": data}))


def peak_on_a_slope(folder, rng, rows):
    x = rng.uniform(0, 10, rows)
    y = 1 + 0.3 * x + 2 * np.exp(-(((x - 4) / 0.8) ** 2)) + rng.normal(0, 0.2, rows)
    priors = {
        "a": "normal(0, 5)",
        "b": "normal(0, 2)",
        "h": "uniform(0, 10)",
        "c": "uniform(0, 10)",
        "w": "lognormal(0, 1)",
    }
    write(folder, {"x": x, "y": y}, "y ~ normal(a + b*x + h*exp(-((x - c)/w)^2), 0.2)", parameters=priors)
    return {"a": 1, "b": 0.3, "h": 2, "c": 4, "w": 0.8}


def waves(folder, rng, num_parameters):
    x, truth = rng.uniform(0, np.pi, 400), rng.normal(0, 0.3, num_parameters)
    y = np.exp(np.cos(np.outer(x, range(num_parameters))) @ truth / 3) + rng.normal(0, 0.1, 400)
    series = " + ".join(f"c{i}*cos({i}*x)" for i in range(num_parameters))
    priors = {f"c{i}": "normal(0, 1)" for i in range(num_parameters)}
    write(folder, {"x": x, "y": y}, f"y ~ normal(exp(({series})/3), 0.1)", parameters=priors)
    return dict(zip(priors, truth.tolist(), strict=True))


def groups(folder, rng, count):
    """Growth rates that are pooled over many plots."""
    plot, t, rates = np.repeat(range(count), 6), np.tile(np.linspace(0.5, 3, 6), count), rng.normal(0.5, 0.1, count)
    priors = {"mean": "normal(0, 1)", "spread": "halfnormal(0.5)", "sigma": "halfnormal(1)"}
    priors["rate"] = {"prior": "normal(mean, spread)", "per": "plot"}
    table = {"plot": plot, "t": t, "y": np.exp(rates[plot] * t) + rng.normal(0, 0.3, len(t))}
    write(folder, table, "y ~ normal(exp(rate*t), sigma)", parameters=priors)
    return {"mean": 0.5, "spread": 0.1, "sigma": 0.3}


def growth_curves(folder, rng, count):
    """A plate reader's wide table, with true values for each well. Fewer curves are the first of more."""
    t, table, truths = np.arange(0, 24.1, 0.5), {}, {}
    for well in (f"W{i + 1}" for i in range(count)):
        r, K, h = rng.uniform([0.3, 0.6, 8], [0.9, 1.5, 14])
        table[well], truths[well] = rng.normal(K / (1 + np.exp(-r * (t - h))), 0.01), {"r": r, "K": K, "h": h}
    priors = {"r": "loguniform(0.05, 3)", "K": "uniform(0, 3)", "h": "uniform(0, 24)", "s": "loguniform(0.001, 0.1)"}
    wide = {"wide": {"keep": ["t"], "names": "well", "values": "od"}}
    write(folder, {"t": t, **table}, "od ~ normal(K/(1 + exp(-r*(t - h))), s)", block=wide, parameters=priors)
    return truths


def decay(folder, rng, rows, model=None):
    t = np.linspace(0, 4, rows).round(6)
    sections = {"model": model} if model else {"define": {"u": "a*exp(-k*t)"}}
    write(
        folder,
        {"t": t, "y": 2 * np.exp(-1.3 * t) + rng.normal(0, 0.05, rows)},
        "y ~ normal(u, 0.05)",
        parameters=DECAY,
        **sections,
    )
    return {"a": 2, "k": 1.3}


def decay_function(folder, rng, rows, library="numpy", seconds=0):
    body = f"    time.sleep({seconds})\n" * bool(seconds) + "    return a*xp.exp(-k*t)\n"
    (folder / "model.py").write_text(f"import time\nimport {library} as xp\ndef u(t, a, k):\n{body}")
    return decay(folder, rng, rows, {"function": "model.py:u", "outputs": ["u"]})


def decay_command(folder, rng, rows, seconds=0):
    (folder / "program.py").write_text(f"import time\ntime.sleep({seconds})\n{PROGRAM}")
    command = f"'{sys.executable}' program.py {{a}} {{k}} {{conditions}} {{output}}"
    return decay(
        folder, rng, rows, {"command": command, "files": ["program.py"], "conditions": ["t"], "outputs": ["u"]}
    )


def decay_table(folder, rng, table_rows):
    levels = round((table_rows / 50) ** 0.5)
    a, k, t = (
        x.ravel()
        for x in np.meshgrid(
            np.geomspace(0.2, 12, levels), np.geomspace(0.1, 8, levels), np.linspace(0, 4, 50).round(6)
        )
    )
    pd.DataFrame({"a": a, "k": k, "t": t, "u": a * np.exp(-k * t)}).to_csv(
        folder / "runs.csv", index=False, float_format="%.9g"
    )
    return decay(folder, rng, 50, {"table": "runs.csv", "conditions": ["t"], "outputs": ["u"]})


def predators(folder, rng, rows=21):
    """Lotka and Volterra's equations at the rates that fit the Hudson Bay lynx and hare."""
    truth = {"alpha": 0.55, "beta": 0.028, "gamma": 0.8, "delta": 0.024, "hare0": 34, "lynx0": 5.9}
    t = np.linspace(0, 20, rows)
    path = integrate.odeint(lambda s, _: s * [0.55 - 0.028 * s[1], 0.024 * s[0] - 0.8], [34, 5.9], t, rtol=1e-10)
    hare, lynx = (path * rng.lognormal(0, 0.25, path.shape)).T
    priors = dict.fromkeys(["alpha", "gamma"], "normal(1, 0.5, lower=0)")
    priors |= dict.fromkeys(["beta", "delta"], "normal(0.05, 0.05, lower=0)")
    priors |= dict.fromkeys(["hare0", "lynx0"], "lognormal(log(10), 1)") | dict.fromkeys(
        ["s1", "s2"], "lognormal(-1, 1)"
    )
    equations = [
        "d(H, t) = H*(alpha - beta*L)",
        "d(L, t) = L*(delta*H - gamma)",
        "H = hare0 at t = 0",
        "L = lynx0 at t = 0",
    ]
    model = {"domain": {"t": [0, 20]}, "states": ["H", "L"], "equations": equations}
    table = {"t": t, "year": 1900 + t, "hare": hare, "lynx": lynx}
    write(
        folder, table, ["hare ~ lognormal(log(H), s1)", "lynx ~ lognormal(log(L), s2)"], parameters=priors, model=model
    )
    return truth


def oral_doses(folder, rng, subjects):
    """One compartment with first-order absorption, as an ODE. Absorption and clearance are pooled."""
    who, t = np.repeat(range(subjects), 10), np.tile([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], subjects)
    ka, clearance = rng.lognormal(np.log(1.5), 0.4, subjects)[who], rng.lognormal(np.log(2.8), 0.25, subjects)[who]
    level = 320 / 32 * ka / (ka - clearance / 32) * (np.exp(-clearance / 32 * t) - np.exp(-ka * t))
    priors = {"ka_pop": "lognormal(0, 1)", "CL_pop": "lognormal(1, 1)", "V": "lognormal(3.5, 1)"}
    priors |= dict.fromkeys(["ka_sd", "CL_sd", "sigma"], "halfnormal(0.5)")
    priors |= {name: {"prior": f"lognormal(log({name}_pop), {name}_sd)", "per": "who"} for name in ("ka", "CL")}
    equations = ["d(gut, t) = -ka*gut", "d(A, t) = ka*gut - CL/V*A", "gut = 320 at t = 0", "A = 0 at t = 0"]
    model = {"domain": {"t": [0, 24]}, "states": ["gut", "A"], "equations": equations}
    table = {"who": who, "t": t, "y": level * rng.lognormal(0, 0.1, len(t))}
    write(folder, table, "y ~ lognormal(log(A/V), sigma)", parameters=priors, model=model)
    return {"ka_pop": 1.5, "CL_pop": 2.8, "V": 32, "ka_sd": 0.4, "CL_sd": 0.25, "sigma": 0.1}


def phenobarbital(folder, rng, subjects=59):
    """After Grasela and Donn (1985): newborns get a loading dose and one every 12 hours, and have few readings."""
    rows = []
    for subject in range(1, subjects + 1):
        weight, times = round(rng.lognormal(np.log(1.35), 0.4), 1), 12.0 * np.arange(rng.integers(3, 17))
        effects = rng.multivariate_normal([0, 0], np.outer([0.24, 0.16], [0.24, 0.16]) * [[1, 0.6], [0.6, 1]])
        clearance, volume = np.exp([-4.95, 0.4] + np.log(weight / 1.5) * np.array([1.1, 0.9]) + effects)
        doses, common = weight * np.where(times, 2.5, 20), {"Subject": subject, "Wt": weight}
        rows += [common | {"time": time, "dose": dose} for time, dose in zip(times, doses, strict=True)]
        for time in [2, *rng.choice(times[1:], rng.integers(1, 3), replace=False) + 11]:
            level = (doses * np.exp(-clearance / volume * (time - times)))[times < time].sum() / volume
            rows.append(common | {"time": time, "conc": level * rng.lognormal(0, 0.12)})
    priors = {"log_cl": "normal(-5, 1)", "log_v": "normal(0, 1)", "rho": "uniform(-0.95, 0.95)"}
    priors |= dict.fromkeys(["power_cl", "power_v"], "normal(1, 0.5)")
    priors |= dict.fromkeys(["omega_cl", "omega_v", "sigma"], "halfnormal(0.5)")
    for name in ("cl", "v"):
        priors[name] = {"prior": f"lognormal(log_{name} + power_{name}*log(Wt/1.5), omega_{name})", "per": "Subject"}
    model = {"domain": {"time": [0, 400]}, "states": ["A"], "experiments": "Subject"}
    model["equations"] = ["d(A, time) = -cl/v*A", "A = 0 at time = 0"]
    model["doses"] = {"file": "data.csv", "columns": {"AMT": "dose"}, "into": "A"}
    table, pair = pd.DataFrame(rows).sort_values(["Subject", "time"]), {"between": ["cl", "v"], "value": "rho"}
    write(folder, table, "conc ~ lognormal(log(A/v), sigma)", parameters=priors, model=model, correlations=[pair])
    return {"log_cl": -4.95, "log_v": 0.4, "omega_cl": 0.24, "omega_v": 0.16, "rho": 0.6, "sigma": 0.12}


def heat(folder, rng, rows, method="solver", ends=True):
    x, t = rng.uniform(0, 1, (2, rows))
    y = np.sin(np.pi * x) * np.exp(-(0.1 * np.pi**2 + 0.5) * t) + 0.5 * np.sin(3 * np.pi * x) * np.exp(
        -(0.9 * np.pi**2 + 0.5) * t
    )
    equations = ["d(u, t) = D*d(u, x, x) - k*u", "u = sin(pi*x) + sin(3*pi*x)/2 at t = 0"]
    equations += ["u = 0 at boundary"] * ends
    model = {"domain": {"x": [0, 1], "t": [0, 1]}, "states": ["u"], "equations": equations, "method": method}
    priors = {"D": "lognormal(-2, 0.5)", "k": "lognormal(-1, 0.5)"}
    write(
        folder,
        {"x": x, "t": t, "y": y + rng.normal(0, 0.01, rows)},
        "y ~ normal(u, 0.01)",
        parameters=priors,
        model=model,
    )
    return {"D": 0.1, "k": 0.5}


def rod(folder, rng, points=15, weights="all"):
    """With the defaults, the textbook's small B-PINN."""
    x = np.linspace(0.1, 0.9, 9)
    pinn = {"points": points}
    if weights == "all":
        pinn |= {"weights": "all", "layers": [8], "weight_sd": 1, "residual_sd": 0.02, "physics": "penalty"}
        pinn |= {"ansatz": {"u": "x*(1 - x)*net"}}
    table = {"x": x, "y": np.sin(np.pi * x) / (0.7 * np.pi**2) + rng.normal(0, 0.003, 9)}
    write(folder, table, "y ~ normal(u, 0.003)", parameters={"theta": "lognormal(0, 0.5)"}, model=ROD, pinn=pinn)
    return {"theta": 0.7}


def pumping(folder, rng):
    """Theis's solution, at the size and values of the Oude Korendijk test."""
    r, t = np.repeat([30, 90], [34, 35]), np.r_[np.geomspace(7e-5, 0.58, 34), np.geomspace(1e-3, 0.59, 35)]
    drawdown = 788 / (28 * np.pi * 66) * special.exp1(r**2 * 2.5e-5 / (4 * 66 * t)) + rng.normal(0, 0.05, 69)
    priors = {"k": "loguniform(1, 1000)", "Ss": "loguniform(1e-7, 1e-2)", "sigma": "loguniform(0.001, 1)"}
    observe = "drawdown_m ~ normal(788/(28*pi*k)*exp1(r_m^2*Ss/(4*k*t_day)), sigma)"
    write(folder, {"r_m": r, "t_day": t, "drawdown_m": drawdown}, observe, parameters=priors, engine={"name": "grid"})
    return {"k": 66, "Ss": 2.5e-5, "sigma": 0.05}


def solitons(folder, rng):
    """Korteweg-de Vries at the values of Raissi, Perdikaris and Karniadakis (2019), by a Fourier method."""
    x, t = rng.uniform(-1, 1, 400), np.sort(rng.uniform(0, 1, 400))
    k, start = np.pi * np.arange(129), np.fft.rfft(np.cos(np.pi * np.arange(256) / 128))

    def rates(time, modes):
        turn = np.exp(0.0025j * k**3 * time)  # The integrating factor, which takes up the stiff term.
        return -0.5j * k * np.fft.rfft(np.fft.irfft(modes * turn) ** 2) / turn

    modes = integrate.solve_ivp(rates, (0, 1), start, "DOP853", t, rtol=1e-9, atol=1e-9).y.T
    waves = modes * np.exp(1j * (np.outer(x, k) + 0.0025 * np.outer(t, k**3)))
    model = {
        "domain": {"x": [-1, 1], "t": [0, 1]},
        "periodic": ["x"],
        "states": ["u"],
        "equations": ["d(u, t) + l1*u*d(u, x) + l2*d(u, x, x, x) = 0", "u = cos(pi*x) at t = 0"],
        "method": "pinn",
    }
    table = {"x": x, "t": t, "reading": rng.normal(waves.real.sum(axis=1) / 128, 0.01)}
    priors = {"l1": "normal(1, 0.5)", "l2": "lognormal(log(0.003), 1)"}
    write(folder, table, "reading ~ normal(u, 0.01)", parameters=priors, model=model)
    return {"l1": 1, "l2": 0.0025}


def vortex(folder, rng):
    """Taylor and Green's decaying vortex, carried by a stream. Only velocities are read, and no condition is stated."""
    x, y, t = rng.uniform(0, [[np.pi], [np.pi], [2]], (3, 1000))
    u, v = np.exp(-0.02 * t) * [-np.cos(x - t) * np.sin(y), np.sin(x - t) * np.cos(y)]
    momentum = "d({0}, t) + l1*(u*d({0}, x) + v*d({0}, y)) + d(p, {1}) = l2*(d({0}, x, x) + d({0}, y, y))"
    model = {
        "domain": {"x": [0, np.pi], "y": [0, np.pi], "t": [0, 2]},
        "states": ["u", "v", "p"],
        "equations": [momentum.format("u", "x"), momentum.format("v", "y"), "d(u, x) + d(v, y) = 0"],
    }
    table = {"x": x, "y": y, "t": t, "um": rng.normal(1 + u, 0.01), "vm": rng.normal(v, 0.01)}
    priors = {"l1": "normal(1, 0.5)", "l2": "lognormal(log(0.02), 1)"}
    write(folder, table, ["um ~ normal(u, 0.01)", "vm ~ normal(v, 0.01)"], parameters=priors, model=model)
    return {"l1": 1, "l2": 0.01}


def scratch(folder, rng):
    """Cells closing a scratch, with the layout and rates of Jin and others (2016)."""
    x, fine, times = np.linspace(25, 1875, 38), np.linspace(25, 1875, 297), [0, 12, 24, 36, 48]
    start = 5.5e-4 * (1 - 0.95 * np.exp(-(((x - 950) / 230) ** 6))) * rng.lognormal(0, 0.12, 38)

    def rates(u, _):
        return 250 * np.diff(np.pad(u, 1, "reflect"), 2) / (fine[1] - fine[0]) ** 2 + 0.044 * u * (1 - u / 1.7e-3)

    density = integrate.odeint(rates, np.interp(fine, x, start), times, ml=1, mu=1, atol=1e-12)[:, ::8]
    density[1:] += rng.normal(0, 9e-5, (4, 38))
    equations = ["d(u, t) = D*d(u, x, x) + rate*u*(1 - u/1.7e-3)", "u = u0(x) at t = 0", "d(u, x) = 0 at boundary"]
    write(
        folder,
        {"Position": np.tile(x, 5), "Time": np.repeat(times, 38), "AvgDens": density.ravel()},
        "AvgDens ~ normal(u, sigma)",
        block={"columns": {"x": "Position", "t": "Time"}, "where": "t > 0"},
        parameters={
            "D": "lognormal(log(500), 1)",
            "rate": "lognormal(log(0.05), 0.5)",
            "sigma": "loguniform(1e-6, 1e-3)",
        },
        inputs={"u0": {"file": "data.csv", "where": "Time == 0", "over": "Position", "value": "AvgDens"}},
        model={"domain": {"x": [25, 1875], "t": [0, 48]}, "states": ["u"], "equations": equations, "method": "pinn"},
    )
    return {"D": 250, "rate": 0.044, "sigma": 9e-5}


def yang(folder, rng):
    """The 1D inverse problem of Yang, Meng and Karniadakis (2021), with all 2,701 weights sampled."""
    sensors, x = np.linspace(-0.7, 0.7, 8), np.linspace(-0.7, 0.7, 32)
    bend = 108 * np.sin(6 * x) * (2 - 3 * np.sin(6 * x) ** 2)
    source = 0.01 * bend + 0.7 * np.tanh(np.sin(6 * x) ** 3) + rng.normal(0, 0.01, 32)
    pd.DataFrame({"x": x, "f": source}).to_csv(folder / "source.csv", index=False)
    write(
        folder,
        {"x": sensors, "y": np.sin(6 * sensors) ** 3 + rng.normal(0, 0.01, 8), "sd": 0.01},
        "y ~ normal(u, sd)",
        more=[{"file": "source.csv", "observe": "f ~ normal(0.01*d(u, x, x) + k*tanh(u), 0.01)"}],
        parameters={"k": "normal(0, 1)"},
        model={"domain": {"x": [-0.7, 0.7]}, "states": ["u"]},
        pinn={"layers": [50, 50], "weights": "all", "weight_sd": 1},
    )
    return {"k": 0.7}
