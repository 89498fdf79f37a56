"""A straight line, whose posterior is known in closed form, as a function and as a program."""

import sys
import textwrap
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from target_kit import ready

import retrodict as rd
from retrodict.runtime.context import Context, Workspace

X = np.array([0.0, 1.0, 2.0, 3.0, 4.0, 5.0])
Y = np.array([0.9, 1.7, 1.9, 2.6, 2.8, 3.6])
SD = 0.2
PRIORS = {"a": "normal(0, 1)", "b": "normal(0, 2)"}
Z = np.random.default_rng(1).standard_normal((6, 2))
PYTHON = f"{sys.executable} -S"

PROGRAM = """
import sys
a, b = map(float, sys.argv[1:3])
{extra}
xs = [float(line) for line in open(sys.argv[3]).read().split()[1:]]
open(sys.argv[4], "w").write("u\\n" + "".join(f"{{a * x + b!r}}\\n" for x in xs))
"""


def line_at(z, x=X):
    return z[:, :1] * x + 2 * z[:, 1:2]


def exact_posterior(y=Y, x=X, gain=1):
    design = gain * np.column_stack([x, np.ones_like(x)])
    covariance = np.linalg.inv(design.T @ design / SD**2 + np.diag([1, 1 / 4]))
    return covariance @ design.T @ y / SD**2, np.sqrt(np.diag(covariance))


def assert_exact(posterior, y=Y, x=X, gain=1):
    """Within the 0.1 sd that `converged` promises, and four Monte Carlo errors."""
    assert posterior.converged, posterior.findings
    for name, mean, sd in zip("ab", *exact_posterior(y, x, gain), strict=True):
        assert abs(posterior[name].mean() - mean) < (0.1 + 4 / 2000**0.5) * sd
        assert abs(posterior[name].std() / sd - 1) < 0.1


def problem(model, folder=".", x=X, y=None, **changes):
    y = Y[: len(x)] if y is None else y
    stated = {"parameters": PRIORS, "data": rd.Data({"x": x, "y": y}, observe=f"y ~ normal(u, {SD})")} | changes
    model = {"function": model} if callable(model) else model
    return rd.Problem(model={"outputs": ["u"], **model}, folder=folder, **stated)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def logging_line(folder):
    return f"open({str(folder / 'calls.log')!r}, 'a').write(f'{{a!r}} {{b!r}}\\n')"


def function_file(folder, extra="pass", **settings):
    """`extra` is code that runs first. Each run that gets past it is logged."""
    body = "".join(f"    {line}\n" for line in (*extra.splitlines(), logging_line(folder), "return a * x + b"))
    write(folder / "line.py", f"import os, sys, time\ndef line(x, a, b):\n{body}")
    return {"function": "line.py:line", **settings}


def program_file(folder, extra="pass", **settings):
    write(folder / "line.py", PROGRAM.format(extra=f"import os, time\n{extra}\n{logging_line(folder)}"))
    command = f"{PYTHON} line.py {{a}} {{b}} {{conditions}} {{output}}"
    return {"command": command, "files": ["line.py"], "conditions": ["x"], **settings}


def calls(folder):
    log = folder / "calls.log"
    return log.read_text().splitlines() if log.exists() else []


@contextmanager
def target_of(stated, out=None, is_timed=False, **options):
    """Unless it is timed, the model makes only the runs that the test asks for."""
    with closing(Workspace(out)) as workspace:
        context = Context(**{"workspace": workspace, "workers": 1} | options)
        if not is_timed:
            context.once("run time", lambda _: {"seconds": 0.0, "z": np.empty((0, len(stated.parameters)))})
        yield ready(stated, context)


def predict(stated, z=Z, out=None, **options):
    with target_of(stated, out, **options) as target:
        return target.predict(z)


def wait_until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
