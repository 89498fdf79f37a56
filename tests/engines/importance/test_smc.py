"""The smc engine on posteriors that defeat simple samplers, each known by another way."""

import copy

import numpy as np
import pytest
from scipy import special, stats
from target_kit import Remembering, ready

import retrodict as rd
from retrodict.engines.importance.coverage import coverage_points, unreached_faults
from retrodict.engines.importance.engine import Smc
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.transport import TransportMap, fit_map
from retrodict.engines.optimise.search import find_modes
from retrodict.engines.optimise.separation import modes_finding
from retrodict.errors import ProblemError
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context

X = np.linspace(0, 1, 20)
TWO_NORMALS = {"a": "normal(0, 1)", "b": "normal(0, 1)"}


def problem_of(parameters, observe, require=(), **columns):
    return rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe), require=require, engine="smc")


def target_of(problem, **options):
    return ready(problem, Context(**options))


def assert_follows(draws, ess, grid, log_density):
    """The draws' share below the exact quantiles, for a density given on a fine grid."""
    cumulative = np.cumsum(special.softmax(log_density))
    for level in (0.01, 0.05, 0.5, 0.95, 0.99):
        share = (draws <= grid[np.searchsorted(cumulative, level)]).mean()
        assert share == pytest.approx(level, abs=4.5 * (level * (1 - level) / ess) ** 0.5)


def assert_matches(posterior, name, grid, log_density):
    """`log_density` is the prior times the likelihood on an even grid, with the other unknowns integrated out."""
    assert posterior.converged
    assert_follows(posterior[name], posterior.info["parameters"][name]["ess"], grid, log_density)
    exact = special.logsumexp(log_density) + np.log(grid[1] - grid[0])
    assert posterior.log_evidence == pytest.approx(exact, abs=4.5 * posterior.info["log_evidence_error"])


def advice(posterior):
    assert not posterior.converged
    return next(finding.message for finding in posterior.findings if finding.kind == "not_converged")


def two_modes():
    return problem_of({"a": "normal(0.5, 1)", "b": "normal(0, 1)"}, "y ~ normal(a^2*x + b, 0.01)", x=X, y=X)


def test_separate_modes_are_weighed_and_named():
    posterior = rd.fit(two_modes())
    heavy, light = posterior.info["diagnostics"]["modes"]
    assert heavy["weight"] == pytest.approx(special.expit(1), abs=0.02)
    assert [heavy["values"]["a"], light["values"]["a"]] == pytest.approx([1, -1], abs=0.001)
    (message,) = [finding.message for finding in posterior.findings if finding.kind == "modes"]
    assert f"{light['weight']:.1%} near a = -" in message


def test_twenty_modes_are_all_found():
    posterior = rd.fit(problem_of({"a": "uniform(0, 20*pi)"}, "y ~ normal(sin(a), 0.01)", y=[0.5]))
    assert posterior.converged
    assert [mode["weight"] for mode in posterior.info["diagnostics"]["modes"]] == pytest.approx([0.05] * 20, abs=0.01)


def test_a_ring_is_one_mode():
    posterior = rd.fit(problem_of(TWO_NORMALS, "y ~ normal(a^2 + b^2, 0.01)", y=[1.0]))
    angles = np.linspace(-np.pi, np.pi, 10_000)
    ess = posterior.info["parameters"]["a"]["ess"]
    assert_follows(np.arctan2(posterior["a"], posterior["b"]), ess, angles, np.zeros(10_000))
    assert posterior.converged
    assert "modes" not in [finding.kind for finding in posterior.findings]


def test_a_thin_curved_ridge():
    posterior = rd.fit(problem_of(TWO_NORMALS, "y ~ normal(b - sin(2*a) - a^2, 1e-5)", y=[-1.0]))
    a = np.linspace(-5, 5, 20_000)
    assert_matches(posterior, "a", a, stats.norm.logpdf(a) + stats.norm.logpdf(np.sin(2 * a) + a**2 - 1))


def test_the_long_tail_of_two_exponentials_that_nearly_cancel():
    """As the rates approach each other the amplitude grows without bound, along a ridge that chains miss."""
    t, sd = np.linspace(0.2, 6, 25), 0.002
    y = np.exp(-0.8 * t) - np.exp(-1.2 * t)
    parameters = {"A": "uniform(0, 60)", "k": "uniform(0.5, 1.5)", "gap": "uniform(0, 1)"}
    posterior = rd.fit(problem_of(parameters, f"y ~ normal(A*(exp(-(k - gap)*t) - exp(-(k + gap)*t)), {sd})", t=t, y=y))
    k, gap = np.linspace(0.95, 1.05, 201), np.linspace(0, 0.5, 4001)[1:]
    curves = np.exp(-k[:, None, None] * t) * 2 * np.sinh(gap[:, None] * t)
    norms, along = (curves**2).sum(-1), curves @ y
    inside = stats.norm.logcdf((60 - along / norms) * norms**0.5 / sd)
    log_joint = -(y @ y - along**2 / norms) / (2 * sd**2) - np.log(norms) / 2 - 24 * np.log(sd * (2 * np.pi) ** 0.5)
    assert_matches(posterior, "gap", gap, special.logsumexp(log_joint + inside, 0) + np.log((k[1] - k[0]) / 60))


def test_a_funnel_seven_powers_of_ten_deep():
    parameters = TWO_NORMALS | {"log_sd": "uniform(-14, 2)"}
    posterior = rd.fit(problem_of(parameters, "y ~ normal(a + b*x, exp(log_sd))", x=[-1.0, 1], y=[1.0, 2]))
    log_sd = np.linspace(-14, 2, 20_000)
    readings = stats.norm(0, np.sqrt(2 + np.exp(2 * log_sd)))
    assert_matches(posterior, "log_sd", log_sd, readings.logpdf(1) + readings.logpdf(2) - np.log(16))


def test_heavy_tails():
    posterior = rd.fit(problem_of({"a": "uniform(-300, 300)"}, "y ~ student_t(1, a, 0.1)", y=[3.0]))
    a = np.linspace(-300, 300, 2_000_000)
    assert_matches(posterior, "a", a, stats.cauchy(3, 0.1).logpdf(a) - np.log(600))


@pytest.mark.parametrize(("mean", "require", "log_prior"), [("a - b", ["a > b"], np.log(2)), ("sqrt(a - b)^2", [], 0)])
def test_a_wall_or_a_region_of_failed_runs_cuts_the_posterior(mean, require, log_prior):
    problem = problem_of(TWO_NORMALS, f"y ~ normal({mean}, 0.01)", require, y=[-0.02]).replace(define={"gap": "a - b"})
    gap = np.linspace(0, 0.05, 20_000)
    log_density = stats.norm(0, 2**0.5).logpdf(gap) + log_prior + stats.norm(-0.02, 0.01).logpdf(gap)
    assert_matches(rd.fit(problem), "gap", gap, log_density)


def count_and_offset():
    return problem_of({"n": "poisson(8)", "b": "normal(0, 1)"}, "y ~ normal(n + b, 0.05)", y=[5.5])


def test_an_unknown_count():
    posterior, n = rd.fit(count_and_offset()), np.arange(12)
    exact = special.softmax(stats.poisson(8).logpmf(n) + stats.norm(n, (1 + 0.05**2) ** 0.5).logpdf(5.5))
    assert posterior.converged
    assert [(posterior["n"] == count).mean() for count in n] == pytest.approx(exact, abs=0.035)


@pytest.mark.parametrize("size", [15, pytest.param(49, marks=pytest.mark.slow)])
def test_many_unknowns_with_unknown_noise(size):
    rng = np.random.default_rng(0)
    design = rng.standard_normal((2 * size + 10, size))
    y = design.sum(1) + rng.standard_normal(len(design))
    parameters = {f"b{i}": "normal(0, 1)" for i in range(size)} | {"sd": "uniform(0, 5)"}
    observe = f"y ~ normal({' + '.join(f'b{i}*x{i}' for i in range(size))}, sd)"
    posterior = rd.fit(problem_of(parameters, observe, y=y, **{f"x{i}": design[:, i] for i in range(size)}))
    values, vectors = np.linalg.eigh(design @ design.T)
    sd = np.linspace(0.1, 5, 10_000)
    log_density = stats.norm(0, np.sqrt(values + sd[:, None] ** 2)).logpdf(y @ vectors).sum(1) - np.log(5)
    assert_matches(posterior, "sd", sd, log_density)


def test_a_proposal_that_misses_a_known_mode_is_caught():
    target = target_of(two_modes())
    modes = find_modes(target, target.context).modes
    both = Mixture.of_parts([(mode.log_mass, Mixture.of_mode(mode)) for mode in modes])

    def faults(mixture):
        return unreached_faults(coverage_points(modes), lambda z, own: own - mixture.log_density(z), modes[0].log_mass)

    assert "26.9%" in faults(Mixture.of_mode(modes[0]))[0]
    assert faults(both) == []


@pytest.mark.parametrize("size", [2, 4, 12])
def test_a_bent_shape_is_undone_exactly_and_keeps_track_of_volume(size):
    z = np.random.default_rng(0).standard_normal((4000, size))
    z[:, 1:] = 0.05 * z[:, 1:] * np.exp(z[:, :1] / 2) + 0.1 * z[:, :1] ** 2
    transport = fit_map(z, np.full(4000, 1 / 4000), TransportMap(centre=np.zeros(size), whiten=np.eye(size)))
    v, log_volume = transport.to_standard(z)
    assert transport.bend is not None and transport.stretch is not None
    assert transport.from_standard(v) == pytest.approx(z, abs=1e-8)
    jacobian = (transport.to_standard(z[0] + 1e-7 * np.eye(size))[0] - v[0]) / 1e-7
    assert np.linalg.slogdet(jacobian)[1] == pytest.approx(log_volume[0], abs=1e-3)


def test_thousands_of_modes_that_combine_freely_are_all_weighed():
    observe = ["y ~ normal(sin(a), 0.001)", "w ~ normal(sin(b), 0.001)"]
    posterior = rd.fit(problem_of({"a": "uniform(0, 200)", "b": "uniform(0, 200)"}, observe, y=[0.5], w=[0.2]))
    assert posterior.converged
    # Each of the 64 roots of sin(a) = y adds 1/(200 |cos(a)|) to the density of y.
    assert posterior.log_evidence == pytest.approx(np.log(0.32**2 / (0.75 * 0.96) ** 0.5), abs=0.1)
    assert len(set(zip(posterior["a"].round(), posterior["b"].round(), strict=True))) > 2500


def test_thousands_of_modes_that_lie_off_the_axes_end_with_advice():
    observe = ["y ~ normal(sin(a + b), 0.001)", "w ~ normal(sin(1.1*a - b), 0.001)"]
    problem = problem_of({"a": "uniform(0, 200)", "b": "uniform(0, 200)"}, observe, y=[0.5], w=[0.2])
    assert "Narrow the prior" in advice(rd.fit(problem.replace(engine={})))


def test_a_needle_that_was_not_found_ends_with_advice():
    t = 5e8 + np.arange(40.0)
    y = np.exp(-((t - t[20]) ** 2) / 20)
    problem = problem_of(
        {"c": "uniform(0, 1e9)", "b": "normal(0, 1)"}, "y ~ normal(b + exp(-(t - c)^2/20), 0.02)", t=t, y=y
    )
    assert "No value tried for c" in advice(rd.fit(problem))


def test_readings_without_noise_end_with_advice():
    problem = problem_of(TWO_NORMALS | {"sd": "halfnormal(1)"}, "y ~ normal(a + b*x, sd)", x=X, y=1 + 2 * X)
    assert "fits the readings exactly" in advice(rd.fit(problem.replace(engine={})))


@pytest.mark.parametrize("sd", ["s", "abs(s)"])
def test_noise_that_is_impossible_at_the_middle_of_its_prior(sd):
    y = 0.2 * np.random.default_rng(0).standard_normal(20)
    posterior = rd.fit(problem_of({"s": "normal(0, 1)"}, f"y ~ normal(0, {sd})", y=y))
    s = np.linspace(0 if sd == "s" else -1, 1, 20_000)[1:]
    assert_matches(posterior, "s", s, stats.norm.logpdf(s) + stats.norm(0, np.abs(s[:, None])).logpdf(y).sum(1))


def test_modes_are_told_from_draws_alone():
    target, rng = target_of(two_modes()), np.random.default_rng(0)
    z = rng.standard_normal((4000, 2))
    ring = z / np.linalg.norm(z, axis=1, keepdims=True)
    for one_mode in (z, rng.standard_t(2, (4000, 2)), ring, np.exp(z), np.column_stack([z[:, 0], z[:, 0] ** 2])):
        assert modes_finding(target, one_mode) == []
    (finding,) = modes_finding(target, 0.1 * z + [2, 0] * (np.arange(4000) % 10 == 0)[:, None])
    assert "2 separate modes: 90.0%" in finding.message


def test_a_parameter_that_these_data_do_not_reach_is_no_needle():
    assert rd.fit(problem_of(TWO_NORMALS, "y ~ normal(a + b*(x > 2), 0.1)", x=X, y=np.ones(20))).converged


@pytest.mark.parametrize("budget", [30, 300, 1500])
def test_a_budget_of_runs_is_kept(budget):
    target = target_of(two_modes(), max_runs=budget)
    draws = Smc().run(target, target.context)
    assert target.context.tally["runs"] <= budget
    assert not draws.converged
    assert "max_runs" in draws.faults[0]


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path):
    whole = target_of(count_and_offset(), checkpoint=Remembering())
    expected, moments = Smc().run(whole, whole.context), whole.context.checkpoint.moments
    for index in (3, len(moments) // 2, len(moments) - 5, len(moments) - 2):
        left = Checkpoint(tmp_path / f"{index}.npz")
        for name, stage in copy.deepcopy(moments[index]).items():
            left.record(name, stage)
        left.write()
        target = target_of(count_and_offset(), checkpoint=Checkpoint(left.path))
        assert np.array_equal(Smc().run(target, target.context).z, expected.z)
        assert target.context.tally == whole.context.tally


def test_too_few_particles_are_refused():
    with pytest.raises(ProblemError, match="num_particles is 3"):
        rd.fit(two_modes().replace(engine={"name": "smc", "num_particles": 3}))


@pytest.mark.slow
def test_the_stated_errors_are_the_real_ones():
    """Over many seeds, on a skewed and correlated posterior."""
    problem = problem_of(TWO_NORMALS, "y ~ normal(b - a^2, 0.3)", y=[0.0])
    a = np.linspace(-5, 5, 20_000)
    log_density = stats.norm.logpdf(a) + stats.norm(0, 1.09**0.5).logpdf(a**2)
    log_evidence = special.logsumexp(log_density) + np.log(a[1] - a[0])
    fits = [rd.fit(problem, seed=seed).info for seed in range(60)]
    of_evidence = [(fit["log_evidence"] - log_evidence) / fit["log_evidence_error"] for fit in fits]
    of_mean = [fit["parameters"]["a"]["mean"] / fit["parameters"]["a"]["mcse_mean"] for fit in fits]
    for scores in (of_evidence, of_mean):
        assert 0.4 < np.sqrt(np.mean(np.square(scores))) < 1.3


def test_an_exact_fit_with_no_reading_to_spare_has_a_posterior():
    data = rd.Data({"y": [0.7]}, observe="y ~ normal(a, s)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 3)", "s": "halfnormal(1)"}, data=data))
    s = np.linspace(0, 6, 6001)
    mass = np.cumsum(stats.halfnorm.pdf(s) * stats.norm(0, np.hypot(3, s)).pdf(0.7)) * (s[1] - s[0])
    assert posterior.converged
    below = [np.mean(posterior["s"] < q) for q in np.interp([0.05, 0.5, 0.95], mass / mass[-1], s)]
    assert below == pytest.approx([0.05, 0.5, 0.95], abs=4 * 0.5 / 2000**0.5)
    assert posterior.log_evidence == pytest.approx(np.log(mass[-1]), abs=4.5 * posterior.info["log_evidence_error"])


def test_each_of_many_groups_has_its_period_found():
    rng = np.random.default_rng(0)
    truth, t = rng.uniform(1, 20, 16), rng.uniform(0, 20, (16, 25))
    y = np.sin(truth[:, None] * t) + 0.3 * rng.standard_normal(t.shape)
    parameters = {"w": {"prior": "uniform(0.5, 21)", "per": "g"}}
    posterior = rd.fit(
        problem_of(parameters, "y ~ normal(sin(w*t), 0.3)", t=t.ravel(), y=y.ravel(), g=np.repeat(range(16), 25))
    )
    assert posterior.converged
    grid = np.linspace(0.5, 21, 40_000)
    for group in range(16):
        log_density = stats.norm(np.sin(grid[:, None] * t[group]), 0.3).logpdf(y[group]).sum(1)
        assert_follows(posterior[f"w[{group}]"], posterior.info["parameters"][f"w[{group}]"]["ess"], grid, log_density)
