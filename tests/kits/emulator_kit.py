"""Problems with two parameters, whose posteriors quadrature gives."""

import numpy as np

import retrodict as rd

LEVELS = [0.05, 0.5, 0.95]


def quadrature(log_density, **axes):
    """Quantiles and sd of each parameter, and the log of the integral, on even grids."""
    logs = log_density(*(x[..., None] for x in np.meshgrid(*axes.values(), indexing="ij")))
    mass = np.exp(logs - logs.max())
    exact = {"log_evidence": logs.max() + np.log(mass.sum() * np.prod([x[1] - x[0] for x in axes.values()]))}
    for axis, (name, x) in enumerate(axes.items()):
        marginal = mass.sum(tuple(set(range(len(axes))) - {axis})) / mass.sum()
        sd = np.sqrt(marginal @ (x - marginal @ x) ** 2)
        exact[name] = np.interp(LEVELS, np.cumsum(marginal) - marginal / 2, x), sd
    return exact


def worst_shift(posterior, exact):
    """In sds. The method may add 0.1, and four Monte Carlo errors of a tail quantile add 0.13."""
    names = [name for name in exact if name != "log_evidence"]
    return max(np.abs(np.quantile(posterior[name], LEVELS) - exact[name][0]).max() / exact[name][1] for name in names)


ALLOWED = 0.2


def log_normal(y, mean, sd):
    return (-(((y - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(-1)


def said(posterior, kind):
    return " ".join(finding.message for finding in posterior.findings if finding.kind == kind)


class Enzyme:
    """rate = V x / (K + x)."""

    x = np.linspace(0.25, 12, 20)
    y = 3 * x / (2 + x) + 0.03 * np.random.default_rng(5).standard_normal(20)
    priors = {"V": "uniform(0.5, 10)", "K": "uniform(0.1, 8)"}  # noqa: RUF012

    @classmethod
    def exact(cls, highest_k=2.6):
        def log_density(v, k):
            return log_normal(cls.y, v * cls.x / (k + cls.x), 0.03) - np.log(9.5 * 7.9)

        return quadrature(log_density, V=np.linspace(2.8, 3.2, 300), K=np.linspace(1.5, highest_k, 300))

    @classmethod
    def problem(cls, observe="y ~ normal(V*x/(K + x), 0.03)", y=None, more=None, budget=None, **sections):
        data = rd.Data({"x": cls.x, "y": cls.y if y is None else y}, observe=observe)
        engine = {"name": "emulator"} | ({"max_runs": budget} if budget else {})
        return rd.Problem(parameters=cls.priors | (more or {}), data=data, engine=engine, **sections)


class Diode:
    """J = J0 (exp(V / n k T) - 1), read with 5% noise."""

    V, T = (axis.ravel() for axis in np.meshgrid(np.linspace(0.1, 0.5, 5), [280.0, 320.0]))
    priors = {"J0": "loguniform(1e-10, 1e-5)", "n": "uniform(1, 2)"}  # noqa: RUF012

    @staticmethod
    def current(J0, n, V, T):
        return J0 * np.expm1(V / (n * 8.617e-5 * T))

    @classmethod
    def readings(cls):
        noise = np.exp(0.05 * np.random.default_rng(2).standard_normal(10))
        return {"V": cls.V, "T": cls.T, "current": cls.current(3e-8, 1.43, cls.V, cls.T) * noise}

    @classmethod
    def exact(cls):
        logs = np.log(cls.readings()["current"])

        def log_density(j0, n):
            return log_normal(logs, np.log(cls.current(j0, n, cls.V, cls.T)), 0.05) - np.log(j0[..., 0])

        return quadrature(log_density, J0=np.linspace(2.3e-8, 3.9e-8, 300), n=np.linspace(1.38, 1.48, 300))

    @classmethod
    def runs(cls, j0, n):
        """A long table of the runs at these pairs of values."""
        rows = {
            "J0": np.repeat(j0, 10),
            "n": np.repeat(n, 10),
            "V": np.tile(cls.V, len(n)),
            "T": np.tile(cls.T, len(n)),
        }
        return rows | {"J": cls.current(**rows)}

    @classmethod
    def grid(cls, count, n=(1, 2)):
        return cls.runs(*(x.ravel() for x in np.meshgrid(np.geomspace(1e-10, 1e-5, count), np.linspace(*n, count))))

    @classmethod
    def problem(cls, table, readings=None, engine=None, **model):
        return rd.Problem(
            parameters=cls.priors,
            model={"table": table, "conditions": ["V", "T"], "outputs": ["J"]} | model,
            data=rd.Data(readings or cls.readings(), observe="current ~ lognormal(log(J), 0.05)"),
            engine=engine,
        )
