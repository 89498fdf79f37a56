"""Scans and symmetries, against quadrature with the linear parameters integrated out."""

import math

import numpy as np
import pytest
from scipy import special, stats
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise import survey
from retrodict.engines.optimise.search import find_modes
from retrodict.engines.optimise.symmetry import Group, Symmetry, candidates


def fit(parameters, observe, seed=0, engine=None, **columns):
    return rd.fit(rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe)), seed=seed, engine=engine)


def log_marginal(shapes, y, sd, amplitude_sd):
    """Of y = A*shape + noise, with A normal, for each row of `shapes`."""
    precision = 1 / amplitude_sd**2 + (shapes**2).sum(-1) / sd**2
    gain = (shapes @ y / sd**2) ** 2 / (2 * precision) - np.log(precision * amplitude_sd**2) / 2
    return stats.norm.logpdf(y, 0, sd).sum() + gain


def check(posterior, name, grid, log_joint):
    """For a uniform prior over the grid."""
    assert posterior.converged
    cdf = np.cumsum(special.softmax(log_joint))
    assert stats.kstest(posterior[name], lambda x: np.interp(x, grid, cdf)).statistic < 0.05
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_joint) - np.log(len(grid)), abs=0.1)


@pytest.mark.parametrize(("amplitude", "is_regular"), [(3.0, False), (0.0, False), (3.0, True)])
def test_a_frequency_among_thousands_is_weighed_whether_clear_absent_or_aliased(amplitude, is_regular):
    rng = np.random.default_rng(1)
    t = np.arange(30.0) * 20 if is_regular else np.sort(rng.uniform(0, 600, 30))
    y, f = amplitude * np.sin(2 * np.pi * 0.737 * t) + rng.normal(0, 1, 30), np.linspace(0.001, 1, 200_000)
    posterior = fit({"f": "uniform(0.001, 1)", "A": "normal(0, 3)"}, "y ~ normal(A*sin(2*pi*f*t), 1)", t=t, y=y)
    check(posterior, "f", f, log_marginal(np.sin(2 * np.pi * f[:, None] * t), y, 1, 3))


def test_a_narrow_source_on_a_plane_lies_on_no_line_through_a_false_mode():
    rng = np.random.default_rng(2)
    u, v = rng.uniform(0, 100, (2, 1200))
    y = np.exp(-((u - u[0]) ** 2 + (v - v[0]) ** 2) / 6) + rng.normal(0, 0.07, 1200)
    priors = {"a": "uniform(0, 100)", "b": "uniform(0, 100)", "A": "normal(0, 1)"}
    posterior = fit(priors, "y ~ normal(A*exp(-((u - a)^2 + (v - b)^2)/6), 0.07)", u=u, v=v, y=y)
    assert posterior.converged
    assert np.hypot(np.median(posterior["a"]) - u[0], np.median(posterior["b"]) - v[0]) < 1.5


def wave(longest, start=None):
    rng = np.random.default_rng(3)
    t = np.sort(rng.uniform(0, longest, 40))
    priors = {"f": rd.Parameter("uniform(0, 1)", start=start), "A": "uniform(0, 9)", "phase": "uniform(0, 2*pi)"}
    data = rd.Data(
        {"t": t, "y": 3 * np.sin(2 * np.pi * 0.3 * t + 4) + rng.normal(0, 1, 40)},
        observe="y ~ normal(A*sin(2*pi*f*t + phase), 1)",
    )
    return rd.Problem(parameters=priors, data=data)


@pytest.mark.parametrize("engine", ["smc", "nuts"])
def test_a_scan_that_cannot_be_finished_is_not_converged(monkeypatch, engine):
    monkeypatch.setattr(survey, "MAX_POINTS", 500)
    posterior = rd.fit(wave(1e5), engine=engine, ess=200)
    assert not posterior.converged
    assert "changes so fast with f" in posterior.findings[0].message


def test_a_start_for_one_parameter_is_followed_up(monkeypatch):
    monkeypatch.setattr(survey, "MAX_POINTS", 100)
    target = ready(wave(1e6, start=0.3))
    assert target.prior.values(find_modes(target, target.context).modes[0].z)["f"] == pytest.approx(0.3, abs=1e-7)


@pytest.mark.parametrize("count", [3, 5])  # The second has too many labellings to average over.
def test_peaks_that_can_swap_places_share_the_draws_and_the_evidence(count):
    x, places = np.linspace(0, 100, 300), np.linspace(12, 88, count)
    bells = lambda c: np.exp(-((x - np.reshape(c, (-1, 1))) ** 2) / 2)  # noqa: E731
    y = np.arange(1, count + 1) @ bells(places) + np.random.default_rng(4).normal(0, 0.05, 300)
    priors = {f"{n}{i}": p for i in range(count) for n, p in [("c", "uniform(0, 100)"), ("A", "normal(0, 3)")]}
    posterior = fit(
        priors, f"y ~ normal({'+'.join(f'A{i}*exp(-(x - c{i})^2/2)' for i in range(count))}, 0.05)", x=x, y=y
    )
    null, near = stats.norm.logpdf(y, 0, 0.05).sum(), np.linspace(-0.5, 0.5, 1001)
    each = [special.logsumexp(log_marginal(bells(c + near), y, 0.05, 3) - null) + np.log(1e-3 / 100) for c in places]
    assert posterior.converged
    assert posterior.log_evidence == pytest.approx(null + sum(each) + np.log(math.factorial(count)), abs=0.1)
    assert np.mean(np.abs(posterior["c1"] - places[0]) < 1) == pytest.approx(1 / count, abs=0.02)
    (finding,) = (finding for finding in posterior.findings if finding.kind == "symmetry")
    assert "swapping c0 with c1, A0 with A1" in finding.message
    assert f"{math.factorial(count)} mirror images" in finding.message


def test_mirror_modes_with_unequal_priors_get_unequal_weights():
    priors = {"a": "normal(0, 1)", "b": "normal(1, 1)"}
    posterior = fit(priors, ["s ~ normal(a + b, 0.01)", "p ~ normal(a*b, 0.01)"], s=[1.0], p=[0.0])
    assert posterior.converged and all(finding.kind != "symmetry" for finding in posterior.findings)
    assert np.mean(posterior["a"] < 0.5) == pytest.approx(special.expit(1), abs=0.03)


def test_a_group_holds_every_product_and_folds_all_images_to_one():
    group, z = (
        Group.of(3, [Symmetry.of(3, [(0, 1)]), Symmetry.of(3, [(1, 2)]), Symmetry.of(3, flips=[0])]),
        np.array([0.3, -1.0, 2.0]),
    )
    images = group.apply(np.tile(z, (len(group), 1)), np.arange(len(group)))
    assert len(np.unique(images, axis=0)) == len(group) == 48
    assert (group.folded(images, z + 0.01) == z).all()


def test_blocks_are_paired_by_name_even_where_all_priors_are_equal():
    names = ["A_fast", "k_fast", "k_slow", "A_slow", "b", "c", "g"]
    data = rd.Data({"y": [1.0]}, observe=f"y ~ normal({'+'.join(names)}, 1)")
    prior = ready(rd.Problem(parameters=dict.fromkeys(names, "lognormal(0, 1)"), data=data)).prior
    assert "swapping A_fast with A_slow, k_fast with k_slow" in [s.describe(prior.labels) for s in candidates(prior)]


def test_a_phase_at_the_edge_of_a_whole_turn_is_not_told_to_widen():
    t = np.linspace(0, 9, 20)
    posterior = fit({"p": "uniform(0, 2*pi)"}, "y ~ normal(sin(t + p), 0.3)", t=t, y=np.sin(t))
    assert np.mean(posterior["p"] < np.pi) == pytest.approx(0.5, abs=0.03)
    assert any("by half a turn" in finding.message for finding in posterior.findings)


def test_the_steps_of_a_sawtooth_are_placed_only_where_they_could_matter():
    rng = np.random.default_rng(5)
    t = np.sort(rng.uniform(0, 200, 70))
    y = 3 * (np.mod(0.83 * t, 1) - 0.5) + rng.normal(0, 0.3, 70)
    target = ready(
        rd.Problem(
            parameters={"f": "uniform(0.05, 2)"},
            data=rd.Data({"t": t, "y": y}, observe="y ~ normal(3*(mod(f*t, 1) - 0.5), 0.3)"),
        )
    )
    found = find_modes(target, target.context)
    assert not found.doubt and target.context.tally["runs"] < 150_000
    assert target.prior.values(found.modes[0].z)["f"] == pytest.approx(0.83, abs=3e-4)
