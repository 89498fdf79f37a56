"""Fields against closed forms, in which the prior is the exact Matérn covariance and no sum of sines."""

import meshio
import numpy as np
import pytest
import xarray
from scipy import special, stats
from scipy.spatial.distance import cdist

import retrodict as rd
from retrodict.cli.main import main
from retrodict.engines.laplace import derivatives, search
from retrodict.priors.fields.basis import FieldBasis

PLACES = np.array([[0.5, 0.5], [0.0, 1.0], [0.8, 0.25]])
NAMES = {f"m{i}": f"m({x}, {y})" for i, (x, y) in enumerate(PLACES)}


def matern(a, b, length, nu=1.5):
    r = np.sqrt(2 * nu) * cdist(a, b) / length + 1e-12
    return 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)


def conditioned(cross, covariance, y):
    """The mean and sd at places whose prior is a standard normal."""
    gain = np.linalg.solve(covariance, cross.T).T
    return gain @ y, np.sqrt(1 - (gain * cross).sum(1))


def assert_normal(posterior, means, sds, slack=0.05):
    """The slack, in sds, is what the mesh and the finite basis may cost."""
    assert posterior.converged
    for line, mean, sd in zip(posterior.info["parameters"].values(), means, sds, strict=True):
        allowed = sd * (4 / line["ess"] ** 0.5 + slack)
        assert abs(line["mean"] - mean) < allowed and abs(line["sd"] - sd) < allowed * 0.7


@pytest.mark.parametrize(("dimension", "nu"), [(1, 0.5), (1, 2.5), (2, 1.0), (2, 1.5), (3, 2.5)])
def test_the_basis_has_the_matern_covariance_up_to_the_edge(dimension, nu):
    basis, rng = FieldBasis([(0, 1)] * dimension, 0.4, 0.4, nu), np.random.default_rng(0)
    points = np.vstack([np.zeros(dimension), rng.random((12, dimension))])
    rows = basis.sines(list(points.T), (0,) * dimension, np) * basis.amplitudes(1.0, 0.4, np)
    assert rows @ rows.T == pytest.approx(matern(points, points, 0.4, nu), abs=0.012)


@pytest.mark.parametrize("orders", [(0, 0), (1, 0)])
def test_the_lattice_gives_the_sum_and_its_transpose(orders):
    basis, rng = FieldBasis([(0, 2), (-1, 0)], 0.5, 0.5, 2.5), np.random.default_rng(0)
    args, weights = [rng.uniform(0, 2, 900), -rng.integers(0, 5, 900) / 4], rng.normal(size=(900, 3))
    terms = (rng.normal(size=(3, len(basis))) * basis.amplitudes(1.0, 0.5, np)).T
    transform, exact = basis.transform(args, orders), basis.sines(args, orders, np) @ terms
    assert np.abs(transform(terms) - exact).max() < 1e-3 * exact.std()
    assert (transform.transposed(weights) * terms).sum() == pytest.approx((weights * transform(terms)).sum())


class Source:
    """-∇²u = 20 m on the unit square, through Green's function as a series of sines."""

    def __init__(self, count=14, noise=0.02):
        rng, line, k = np.random.default_rng(2), (np.arange(40) + 0.5) / 40, np.pi * np.arange(1, 40)
        self.sensors, cells = rng.uniform(0.1, 0.9, (count, 2)), np.stack(np.meshgrid(line, line, indexing="ij"), -1)
        modes = np.sin(self.sensors[:, :1, None] * k[:, None]) * np.sin(self.sensors[:, 1:, None] * k)
        along, cells = np.sin(np.outer(line, k)), cells.reshape(-1, 2)
        green = (80 * along @ (modes / (k[:, None] ** 2 + k**2)) @ along.T / len(cells)).reshape(count, -1)
        covariance = green @ matern(cells, cells, 0.5) @ green.T + noise**2 * np.eye(count)
        seen = np.linalg.cholesky(covariance) @ rng.normal(size=count)
        self.exact = conditioned(matern(PLACES, cells, 0.5) @ green.T, covariance, seen)
        self.log_evidence = stats.multivariate_normal(cov=covariance).logpdf(seen)
        equations = ["-d(u, x, x) - d(u, y, y) = 20*m", "u = 0 at boundary"]
        self.problem = rd.Problem(
            parameters={"m": "field(x, y, sd=1, length=0.5, smoothness=1.5)"},
            define=NAMES,
            model={"domain": {"x": [0, 1], "y": [0, 1]}, "states": "u", "equations": equations},
            data=rd.Data(
                {"x": self.sensors[:, 0], "y": self.sensors[:, 1], "s": seen}, observe=f"s ~ normal(u, {noise})"
            ),
        )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = Source()
    source.folder = tmp_path_factory.mktemp("source") / "fit"
    source.posterior = rd.fit(source.problem, engine="laplace", out=source.folder, report=False)
    return source


def test_a_linear_source_has_its_closed_form_posterior_and_evidence(source):
    assert_normal(source.posterior, *source.exact)
    assert source.posterior.log_evidence == pytest.approx(source.log_evidence, abs=0.15)


def test_chains_find_the_same_posterior(source):
    posterior = rd.fit(source.problem, ess=600)
    assert posterior.info["engine"] == "hmc"
    assert_normal(posterior, *source.exact)


def test_a_wrong_length_would_be_caught(source):
    twin = source.problem.replace(parameters={"m": "field(x, y, sd=1, length=0.35, smoothness=1.5)"})
    with pytest.raises(AssertionError):
        assert_normal(rd.fit(twin, engine="laplace"), *source.exact)


def test_exports_hold_the_posterior_at_their_points(source, tmp_path):
    assert main(["export", str(source.folder), "--out", str(tmp_path / "m.nc"), "--what", "m"]) == 0
    grid = xarray.open_dataset(tmp_path / "m.nc").sel(
        x=xarray.DataArray(PLACES[:, 0]), y=xarray.DataArray(PLACES[:, 1]), method="nearest"
    )
    source.posterior.export(tmp_path / "m.vtu", what=["m", "m < 0"])
    source.posterior.export(tmp_path / "m.vtu", what=["m", "m < 0"])
    mesh = meshio.read(tmp_path / "m.vtu")
    nearest, (means, sds) = cdist(PLACES, mesh.points[:, :2]).argmin(1), source.exact
    for figures in (grid, {name: x[nearest] for name, x in mesh.point_data.items()}):
        assert np.abs((figures["m_mean"] - means) / sds).max() < 0.17 and np.abs(figures["m_sd"] / sds - 1).max() < 0.12
    assert mesh.point_data["m < 0_mean"][nearest] == pytest.approx(special.ndtr(-means / sds), abs=0.07)


@pytest.mark.parametrize(("name", "message"), [("m.csv", "no known ending"), ("mine.nc", "not an earlier output")])
def test_an_export_spares_other_files(source, tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(rd.ProblemError, match=message):
        source.posterior.export(tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_maps_are_true_to_scale_and_mark_the_sensors(source):
    mean, sd, reduction = source.posterior.plot("fields")
    assert sd.collections[0].get_clim()[0] == 0  # Or a nearly even sd gets ticks that all read the same.
    assert mean.get_aspect() == 1 and np.array_equal(mean.collections[1].get_offsets(), source.sensors)
    shares = reduction.collections[0].get_array()
    assert [shares[40, 40], shares[80, 0]] == pytest.approx(1 - source.exact[1][:2], abs=0.06)


def regression(count, noise, prior="field(x, sd=1, length=0.3, smoothness=1.5, range=[0, 1])", **parameters):
    rng = np.random.default_rng(1)
    x = np.sort(rng.random(count))[:, None]
    y = np.linalg.cholesky(matern(x, x, 0.3) + noise**2 * np.eye(count)) @ rng.normal(size=count)
    observe = f"y ~ normal(f, {'noise' if 'noise' in prior or 'n' in parameters else noise})".replace("noise", "n")
    data = rd.Data({"x": x[:, 0], "y": y}, observe=observe)
    return x, y, rd.Problem(parameters={"f": prior, **parameters}, define={"a": "f(0.3)", "b": "f(1)"}, data=data)


def test_precise_readings_get_the_terms_that_they_need():
    x, y, problem = regression(60, 0.002)
    posterior = rd.fit(problem, engine="laplace")
    assert "terms=" in posterior.result.setup.problem.parameters["f"].prior
    assert_normal(posterior, *conditioned(matern([[0.3], [1]], x, 0.3), matern(x, x, 0.3) + 0.002**2 * np.eye(60), y))


def test_more_readings_than_the_rank_are_sketched(monkeypatch):
    monkeypatch.setattr(derivatives, "MAX_RANK", 60)
    x, y, problem = regression(150, 0.5, "field(x, sd=1, length=0.3, smoothness=1.5, range=[0, 1], terms=300)")
    exact = conditioned(matern([[0.3], [1]], x, 0.3), matern(x, x, 0.3) + 0.25 * np.eye(150), y)
    assert_normal(rd.fit(problem, engine="laplace"), *exact)


@pytest.mark.slow
def test_an_unknown_sd_length_and_noise_match_quadrature():
    priors = {"s": "lognormal(0, 0.5)", "l": "lognormal(log(0.3), 0.4)", "n": "lognormal(log(0.2), 1)"}
    x, y, problem = regression(40, 0.1, "field(x, sd=s, length=l, smoothness=1.5, range=[0, 1])", **priors)
    z = np.linspace(-4, 4, 81)
    grids = {"s": np.exp(0.5 * z), "l": 0.3 * np.exp(0.4 * z), "n": 0.2 * np.exp(z / 2)}
    logs = []
    for length in grids["l"]:
        eigenvalues, vectors = np.linalg.eigh(matern(x, x, length))
        variances = grids["s"][:, None, None] ** 2 * eigenvalues + grids["n"][:, None] ** 2
        logs.append(-0.5 * (np.log(variances) + (y @ vectors) ** 2 / variances).sum(-1))
    weights = special.softmax(np.array(logs) - (z[:, None, None] ** 2 + z[:, None] ** 2 + (z / 2) ** 2) / 2)
    posterior = rd.fit(problem)
    assert posterior.converged
    for axis, name in enumerate("lsn"):
        marginal, logs = np.moveaxis(weights, axis, 0).sum((1, 2)), np.log(grids[name])
        sd = np.sqrt(marginal @ (logs - marginal @ logs) ** 2)
        assert np.log(posterior[name]).mean() == pytest.approx(marginal @ logs, abs=0.12 * sd)
        assert np.log(posterior[name]).std() == pytest.approx(sd, rel=0.08)


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_SECONDS", 0.0)


def driven_string(prior, seen):
    """Without the field, u = 5 sin(πx) / (π² - k²). The readings put its amplitude at 1."""
    x = np.linspace(0.1, 0.9, 9)
    equations = ["d(u, x, x) + k^2*u = -5*sin(pi*x)*(1 + q)", "u = 0 at boundary"]
    return rd.Problem(
        parameters={"k": prior, "q": "field(x, sd=0.005, length=0.3, smoothness=1.5, terms=80)"},
        model={"domain": {"x": [0, 1]}, "states": "u", "equations": equations, "elements": 2},
        data=rd.Data({"x": x, "y": np.sin(np.pi * x)}, observe=f"y ~ normal({seen}, 0.01)"),
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_costly_model_has_a_mode_on_each_side_of_a_resonance(costly, seed):
    below, above = np.sqrt(np.pi**2 + np.array([-5, 5]))
    posterior = rd.fit(driven_string("normal(2.4, 0.7)", "abs(u)"), engine="laplace", seed=seed)
    masses = stats.norm(2.4, 0.7).pdf([below, above]) / [below, above]  # A mode's width goes as 1/k.
    assert (posterior["k"] > np.pi).mean() == pytest.approx(masses[1] / masses.sum(), abs=0.015)
    assert any("2 separate modes" in finding.message for finding in posterior.findings)


@pytest.mark.parametrize("seed", range(3))
def test_a_field_that_sets_a_resonance_has_a_mode_on_each_side(costly, seed):
    """The field is nearly level, so the string's stiffness is π² ± 0.5."""
    x, stiffnesses = np.linspace(0.1, 0.9, 9), np.pi**2 + np.array([-0.5, 0.5])
    equations = ["d(u, x, x) + 9.37*exp(m)*u = -0.5*sin(pi*x)", "u = 0 at boundary"]
    problem = rd.Problem(
        parameters={"m": "field(x, sd=0.06, length=3, smoothness=2.5, terms=80)"},
        define={"middle": "m(0.5)"},
        model={"domain": {"x": [0, 1]}, "states": "u", "equations": equations, "elements": 2},
        data=rd.Data({"x": x, "y": np.sin(np.pi * x)}, observe="y ~ normal(abs(u), 0.01)"),
    )
    masses = stats.lognorm(0.06, scale=9.37).pdf(stiffnesses)
    posterior = rd.fit(problem, engine="laplace", seed=seed)
    assert (posterior["middle"] > 0.05).mean() == pytest.approx(masses[1] / masses.sum(), abs=0.02)


def test_a_costly_model_is_not_left_on_the_wrong_side_of_a_resonance(costly):
    posterior = rd.fit(driven_string("uniform(2, 6)", "u"), engine="laplace")
    assert posterior.converged and posterior["k"].mean() == pytest.approx(np.sqrt(np.pi**2 - 5), abs=0.002)


def test_chains_on_a_costly_model_do_not_pass_off_one_sign_of_a_field_as_both(costly):
    data = rd.Data({"x": np.linspace(0, 1, 15), "y": np.ones(15)}, observe="y ~ normal(f^2, 0.03)")
    parameters = {"f": "field(x, mean=0.1, sd=1, length=0.5, smoothness=1.5, terms=80)"}
    posterior = rd.fit(rd.Problem(parameters=parameters, data=data), engine="hmc")
    assert not posterior.converged and "separate modes" in posterior.findings[0].message


def patches(seen, observe="f^2"):
    """A reading at each of some places that are too far apart for the field to link them."""
    x = np.arange(len(seen), dtype=float)
    return rd.Problem(
        parameters={"f": "field(x, mean=1, sd=0.7, length=0.1)"},
        define={f"f{i}": f"f({i})" for i in range(len(seen))},
        data=rd.Data({"x": x, "y": seen}, observe=f"y ~ normal({observe}, 0.002)"),
    )


@pytest.mark.parametrize(("observe", "power"), [("f^2", 2), ("abs(f)", 1)])
@pytest.mark.parametrize("seed", range(2))
def test_each_patch_of_a_field_has_its_own_share_of_either_sign(costly, observe, power, seed):
    sizes = np.array([2.4, 0.5, 2.6, 2.5, 0.4, 2.7, 2.3])
    posterior = rd.fit(patches(sizes**power, observe), engine="laplace", seed=seed)
    shares = [(posterior[f"f{i}"] < 0).mean() for i in range(len(sizes))]
    assert posterior.converged and shares == pytest.approx(special.expit(-2 * sizes / 0.7**2), abs=0.015)


def test_too_many_patches_with_either_sign_are_not_converged(costly):
    posterior = rd.fit(patches(np.full(12, 0.16)), engine="laplace")
    assert not posterior.converged and "many separate modes" in posterior.findings[0].message


@pytest.mark.parametrize("seed", range(2))
def test_one_stretch_of_a_field_may_change_sign_beyond_a_gap(costly, seed):
    """With next to no noise, each choice of signs weighs as the prior density of the readings' roots."""
    x = np.r_[np.linspace(0, 1, 12), np.linspace(1.5, 1.7, 5), np.linspace(2.2, 3, 12)]
    is_middle = (x > 1.2) & (x < 2)
    size = np.where(is_middle, 0.3, 2.0)
    problem = rd.Problem(
        parameters={"f": "field(x, mean=1.2, sd=0.7, length=0.25, smoothness=1.5, terms=600)"},
        define={"middle": "f(1.6)"},
        data=rd.Data({"x": x, "y": size**2}, observe="y ~ normal(f^2, 0.01)"),
    )
    covariance = 0.49 * matern(x[:, None], x[:, None], 0.25) + np.diag((0.01 / 2 / size) ** 2)
    logs = stats.multivariate_normal(np.full(len(x), 1.2), covariance).logpdf([size, np.where(is_middle, -size, size)])
    posterior = rd.fit(problem, engine="laplace", seed=seed)
    assert (posterior["middle"] < 0).mean() == pytest.approx(special.softmax(logs)[1], abs=0.015)


def test_draws_keep_within_a_corner_that_require_leaves():
    data = rd.Data({"y": [0.0]}, observe="y ~ normal(a + b, 10)")
    problem = rd.Problem(parameters=dict.fromkeys("ab", "normal(0, 1)"), require=["abs(a) < 0.1*b"], data=data)
    posterior = rd.fit(problem, engine="laplace")
    assert not posterior.converged and (abs(posterior["a"]) < 0.1 * posterior["b"]).all()


def test_a_curved_posterior_is_not_passed_off_as_normal():
    data = rd.Data({"y": [1.0]}, observe="y ~ normal(a - b^2*0.4 + b, 0.01)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 1)", "b": "normal(0, 1)"}, data=data), engine="laplace")
    assert not posterior.converged and "did not confirm" in posterior.findings[0].message


@pytest.mark.parametrize(("high", "kinds"), [(1.1, []), (0.8, ["field_range"]), (0.1, ["not_converged"])])
def test_a_state_that_leaves_its_range_is_reported(high, kinds):
    problem = rd.Problem(
        parameters={"g": f"field(u, sd=0.1, length=0.6, range=[0, {high}])"},
        model={"domain": {"t": [0, 2]}, "states": "u", "equations": ["d(u, t) = -exp(g)*u", "u = 1 at t = 0"]},
        data=rd.Data({"t": [0.5, 1, 2], "y": [0.6, 0.37, 0.14]}, observe="y ~ normal(u, 0.02)"),
    )
    posterior = rd.fit(problem, ess=200)
    assert [finding.kind for finding in posterior.findings if "outside its range" in finding.message] == kinds
    assert abs(posterior.predict(u=[high / 2], what="g")["curve_mean"][0]) < 0.1


@pytest.mark.parametrize(("place", "kinds"), [(1.0, []), (1.1, ["field_range"]), (1.9, ["not_converged"])])
def test_a_definition_that_leaves_the_range_is_reported(place, kinds):
    data = rd.Data({"x": [0, 0.5, 1], "y": [1, 1, 1]}, observe="y ~ normal(f, 0.1)")
    problem = rd.Problem(parameters={"f": "field(x, sd=1, length=0.2)"}, define={"a": f"f({place})"}, data=data)
    findings = rd.fit(problem, engine="laplace").findings
    assert [finding.kind for finding in findings if "outside its range" in finding.message] == kinds
