"""Feed mangled expressions and problems to the checks that precede a fit. Anything but ProblemError is a fault.

Usage: python tests/fuzz/fuzz_problems.py SECONDS [SEED]
"""

import copy
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import retrodict as rd
from retrodict.fitting.choice import asked_engine
from retrodict.fitting.run import set_up
from retrodict.fitting.trial import check_model_answers
from retrodict.inference.target import reported
from retrodict.language.binders import USAGES
from retrodict.language.complex_numbers import PARTS
from retrodict.language.functions import FUNCTIONS
from retrodict.priors.distributions.spec import FAMILIES, NOISE_OPTIONS
from retrodict.runtime.context import Context

TABLE = {"x": [0.0, 1.0, 2.0, 3.0], "y": [1.0, 2.0, 2.0, 4.0], "g": ["p", "p", "q", "q"], "s": [0.1, 0.2, 0.1, 0.3]}
NAMES = ["a", "b", "c", "k", "f", "h", "x", "y", "g", "s", "u", "pi", "'p'", "0", "1", "2.5", "1e308", "-1"]
NAMES += ["2j", "v", "v[0]", "v[x]", "m[1, n]", "i", "Z", "n", "inf", "'cov.csv'", "'first'"]
CALLS = [*(name for name in FUNCTIONS if name.isidentifier()), *FAMILIES, "d", "lag", "field", "f", "h", "b", "k", "u"]
CALLS += [*USAGES, *PARTS, "mixture", "posterior", "lkj", "v"]
SCRAPS = [*"()[]j+-*/^,=<>~'\" .e\0\n²é", "**", " and ", " at ", "not ", "x=", *(f", {key}=" for key in NOISE_OPTIONS)]
ODDITIES = [None, 1, -1.5, True, "", [], [1], ["x"], {}, {"x": 1}, float("nan"), [[]], "x"]
FORMULA = {
    "parameters": {
        "a": {"prior": "normal(0, 1, lower=0)", "start": 0.5},
        "b": {"prior": "lognormal(a, 0.5)", "per": "g"},
        "c": "uniform(0.5, 2)",
        "f": "field(x, mean=0, sd=0.5, length=2)",
    },
    "define": {"k": "a*c + f(1)", "n": 3},
    "require": ["c > a/10"],
    "inputs": {"h": {"file": TABLE, "over": "x", "value": "s"}},
    "data": [
        {"file": TABLE, "where": "x >= 0 and g != 'r'", "observe": ["y ~ normal(k*b + f(x) + h(x), s)"]},
        {"file": TABLE, "columns": {"t": "x"}, "observe": "y ~ lognormal(a*t, c, correlation=exp(-lag(t)/c))"},
    ],
    "engine": {"max_runs": 100},
}
VOCABULARY = {
    "parameters": {
        "a": "posterior('first')",
        "c": "mixture(0.5, uniform(0.5, 2), lognormal(0, 1))",
        "k": "normal(0, 1)",
        "b": "halfnormal(1)",
        "n": "integer(0, 1)",
        "v": {"prior": "normal(k, 1)", "shape": 4},
        "m": {"prior": "uniform(0, 1)", "shape": [2, 2]},
    },
    "correlations": [{"between": ["k", "b"], "value": "lkj(2)"}, {"between": ["b", "c"], "value": "a/100"}],
    "define": {
        "Z": "a + c/(1 + 2j*x*b)^0.5",
        "f": "integral(exp(-c*i)*h(i), i, 0, x) + sum(v[i]*x^i, i, 0, 3) + sum(1/i, i, 1, n + 2)",
        "u": "root(i^3 + i - a*x, i, -9, 9) + convolve(exp(-x/c), h(x - b), x)",
        "twice": "2*v",
    },
    "inputs": FORMULA["inputs"],
    "data": [
        {"file": TABLE, "observe": "y ~ mixture(0.9, normal(real(Z) + f + v[x], s), uniform(0, 5))"},
        {"file": TABLE, "where": "x < 9", "observe": "y ~ normal(abs(Z) + u + m[n, 1], s, covariance='cov.csv')"},
    ],
}
ARRAYS_IN_EQUATIONS = {
    "parameters": {"a": "uniform(0.5, 2)", "v": {"prior": "uniform(0, 1)", "shape": 3}},
    "model": {
        "domain": {"x": [0, 3]},
        "states": ["u"],
        "equations": ["d(u, x) = -v[floor(x)]*root(i - u*a, i, -9, 9)", "u = integral(abs(i + 1j), i, 0, a) at x = 0"],
    },
    "data": [{"file": TABLE, "observe": "y ~ normal(integral(u(i), i, 0, 1, points=7), 1)"}],
}
EQUATIONS = {
    "parameters": {"a": "uniform(0.5, 2)", "c": "halfnormal(1)"},
    "model": {
        "domain": {"x": [0, 3]},
        "states": ["u"],
        "equations": ["d(u, x) = -a*u", "u = 1 at x = 0", "u += c at x = 1"],
    },
    "data": [{"file": TABLE, "observe": "y ~ normal(u + d(u, x), c)"}],
}


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(NAMES)
    if rng.random() < 0.15:
        parts = [expression(rng, depth - 1), rng.choice(["i", "x"]), rng.choice(NAMES), rng.choice(NAMES)]
        return f"{rng.choice(list(USAGES))}({', '.join(parts)})"
    if rng.random() < 0.5:
        return (
            f"{rng.choice(CALLS)}({', '.join(expression(rng, depth - 1) for _ in range(rng.choice([1, 1, 2, 2, 3])))})"
        )
    operator = rng.choice(["+", "-", "*", "/", "^", "<", "==", "or"])
    return f"({expression(rng, depth - 1)} {operator} {expression(rng, depth - 1)})"


def mangled(text, rng):
    roll, at = rng.random(), rng.randrange(len(text) + 1)
    spots = [
        i
        for i, letter in enumerate(text)
        if letter.isalnum() and not (text[i - 1 : i] + text[i + 1 : i + 2]).strip("()*+-/, ")
    ]
    if roll < 0.65 and spots:
        at = rng.choice(spots)
        return text[:at] + expression(rng, rng.randrange(3)) + text[at + 1 :]
    return expression(rng, 3) if roll < 0.75 else text[:at] + rng.choice(SCRAPS + NAMES) + text[at + rng.randrange(3) :]


def slots(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        if key != "file":
            yield container, key
            if isinstance(container[key], dict | list):
                yield from slots(container[key])


def write_files(folder):
    np.savetxt(folder / "cov.csv", np.eye(4) + 0.5, delimiter=",")
    problem = rd.Problem(parameters={"a": "normal(0, 1)"}, data=rd.Data({"y": [1.0]}, observe="y ~ normal(a, 0.1)"))
    rd.fit(problem, out=folder / "first", report=False, ess=100)


def attempt(rng, folder):
    stated = copy.deepcopy(rng.choices([FORMULA, EQUATIONS, VOCABULARY, ARRAYS_IN_EQUATIONS], [50, 12, 35, 3])[0])
    for _ in range(rng.choice([1, 1, 2])):
        container, key = rng.choice(
            [slot for slot in slots(stated) if isinstance(slot[0][slot[1]], str) or rng.random() < 0.2]
        )
        text = isinstance(container[key], str) and rng.random() < 0.93
        container[key] = mangled(container[key], rng) if text else copy.deepcopy(rng.choice(ODDITIES))
    try:
        setup = set_up(rd.Problem(**stated, folder=folder))
        asked_engine(setup.problem.engine, None)
        if not setup.model.traits.is_trained and setup.prior.dimension:
            prepared = setup.model.prepare(setup, {}, context := Context(workers=1))
            check_model_answers(setup, prepared, context)
            target = prepared.target
            z = setup.prior.sample(np.random.default_rng(0), 2)
            assert not np.isnan(target.log_likelihood(z)).any()
            reported(target, z, setup.prior.values(z))
    except rd.ProblemError:
        return False
    except Exception as error:
        error.add_note(str(stated).replace(str(TABLE), "TABLE"))
        raise
    return True


def fuzz(seed, keep_going):
    rng, tried, accepted = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        write_files(Path(folder))
        while keep_going(tried):
            tried, accepted = tried + 1, accepted + attempt(rng, folder)
    return tried, accepted


if __name__ == "__main__":
    end = time.monotonic() + float(sys.argv[1])
    tried, accepted = fuzz(int(sys.argv[2]) if len(sys.argv) > 2 else 0, lambda _: time.monotonic() < end)
    print(f"{tried:,} problems: {accepted:,} accepted, and the rest refused with a clear error")
