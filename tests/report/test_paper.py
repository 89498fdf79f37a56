import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import retrodict as rd
from retrodict.cli.main import main
from retrodict.report.typesetting import typeset


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def line(straight, tmp_path_factory):
    data = rd.Data({"Depth (cm)": straight.x, "y": straight.y}, columns={"x": "Depth (cm)"}, observe=straight.observe)
    problem = straight.problem(define={"rise": "b*x", "at_one": "a + b"}, units={"y": "K", "rise": "K", "at_one": "K"})
    return rd.fit(problem.replace(data=data), out=tmp_path_factory.mktemp("line"), report=False)


@pytest.fixture(scope="module")
def pooled():
    rng, table = np.random.default_rng(0), {"well": np.repeat(range(30), 3), "t": [1, 2, 3] * 30}
    table["y"] = rng.normal(2, 0.5, 30)[table["well"]] * table["t"] + rng.normal(0, 0.3, 90)
    parameters = {"k": {"prior": "normal(mu, tau)", "per": "well"}, "sd": "halfnormal(1)"}
    parameters |= {"mu": "normal(0, 5)", "tau": "halfnormal(1)"}
    data = rd.Data(table, observe="y ~ normal(k*t, sd)")
    return rd.fit(rd.Problem(parameters=parameters, define={"spread": "tau/mu"}, data=data), ess=100)


def test_figures_have_print_size_units_and_their_exact_numbers(straight, line, tmp_path):
    assert main(["figures", str(line.folder), "--format", "pdf", "--format", "svg", "--out", str(tmp_path)]) == 0
    kinds = ("fit", "residuals", "predictive", "curves", "corner")
    names = {f"{kind}.{suffix}" for kind in kinds for suffix in ("pdf", "svg", "csv")}
    assert {path.name for path in tmp_path.glob("[!.]*")} == names | {"estimates.tex", "estimates.md", "captions.txt"}
    pdf = (tmp_path / "fit.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) * 25.4 / 72 == pytest.approx(85, abs=0.1)
    assert b"/Type3" not in pdf and ">x (cm)<" in (tmp_path / "fit.svg").read_text()

    (mean, covariance), table = straight.exact(), pd.read_csv(tmp_path / "fit.csv")
    assert set(zip(table.x_axis, table.y_axis, strict=True)) == {("x (cm)", "y (K)")}
    np.testing.assert_allclose(table[table.series == "measured"][["x", "y"]], np.c_[straight.x, straight.y])
    band = table[table.series == "curve"]
    design = np.c_[np.ones(len(band)), band.x]
    sd = np.einsum("pi,ij,pj->p", design, covariance, design) ** 0.5
    assert np.abs((band.low - design @ mean) / sd + 1.96).max() < 0.5
    assert np.abs((band.high - design @ mean) / sd - 1.96).max() < 0.5

    rise = pd.read_csv(tmp_path / "curves.csv").query("series == '95% band' and x > 0")
    assert set(rise.y_axis) == {"rise (K)"}
    np.testing.assert_allclose(rise.high / rise.x, mean[1] + 1.96 * covariance[1, 1] ** 0.5, rtol=0.05)
    density = pd.read_csv(tmp_path / "corner.csv").query("series == 'posterior' and x_axis == 'b'")
    exact = stats.norm(mean[1], covariance[1, 1] ** 0.5).pdf(density.x)
    np.testing.assert_allclose(density.y, exact, atol=0.15 * exact.max())
    assert "| at\\_one |" in line.table() and line.summary()["unit"]["at_one"] == "K"


def test_an_edited_figure_is_kept_and_bad_options_are_refused(line, tmp_path):
    assert line.save_figures(tmp_path, "residuals") == line.save_figures(tmp_path, "residuals", width=120)
    (tmp_path / "residuals.csv").write_text("mine")
    for kind, options, message in [
        ("residuals", {}, "has been edited"),
        ("fit", {"formats": "eps"}, "no format 'eps'"),
        ("fit", {"width": 3.4}, "millimetres"),
        ("fit", {"names": ["a"]}, "unknown key"),
        ("fit", {"observed": "z"}, "Nothing observed"),
        ("curves", {"names": "at_one"}, "no curve 'at_one'"),
        ("traces", {}, "nothing for the traces plot"),
        ("fitt", {}, "Did you mean 'fit'"),
    ]:
        with pytest.raises(rd.ProblemError, match=message):
            line.save_figures(tmp_path, kind, **options)
    assert (tmp_path / "residuals.csv").read_text() == "mine"


def test_the_population_comes_first_and_every_group_can_be_seen(pooled, tmp_path):
    assert [ax.get_xlabel() for ax in pooled.plot("corner")[-1]] == ["mu", "tau", "sd"]
    assert [row.split()[1] for row in pooled.table().splitlines()[2:6]] == ["sd", "mu", "tau", "spread"]
    np.testing.assert_allclose(pooled.plot("groups").lines[0].get_ydata(), np.median(pooled["k"], axis=0))
    assert len(pooled.plot("fit", most=3)) == 3
    files = pooled.save_figures(tmp_path, "fit", formats="svg")
    assert [path.name for path in files] == ["fit.svg", "fit-2.svg", "fit.csv"]
    assert pd.read_csv(files[-1]).query("series == 'measured'").groupby("panel").size().tolist() == [3] * 30


@pytest.mark.parametrize(("draw", "is_right"), [("standard_normal", True), ("standard_exponential", False)])
def test_the_predictive_check_shows_noise_of_the_wrong_shape(tmp_path, draw, is_right):
    data = rd.Data({"y": getattr(np.random.default_rng(0), draw)(400)}, observe="y ~ normal(m, sd)")
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 2)", "sd": "halfnormal(2)"}, data=data), ess=200)
    table = pd.read_csv(posterior.save_figures(tmp_path, "predictive")[-1])
    measured, band = table[table.series == "measured"], table[table.series == "simulated"].groupby("x").last()
    is_inside = (measured.y.values >= band.low.values) & (measured.y.values <= band.high.values)
    assert is_inside.mean() > 0.9 if is_right else is_inside.mean() < 0.5


def test_a_posterior_that_spans_decades_gets_log_axes_in_its_own_units():
    data = rd.Data({"y": [1.0]}, observe="y ~ lognormal(log(k), 2)")
    parameters = {"k": {"prior": "loguniform(1e-9, 1e9)", "unit": "1/s"}}
    (ax,) = rd.fit(rd.Problem(parameters=parameters, data=data), ess=200).plot("corner").ravel()
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "k (1/s)")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 1 / 18)  # The prior, per decade.


def test_a_curve_defined_from_states_is_drawn_for_each_experiment():
    table = {"run": np.repeat(["cold", "hot"], 3), "u0": np.repeat([1.0, 2.0], 3), "t": [1, 2, 3] * 2}
    table["y"] = table["u0"] * np.exp(-0.5 * np.array(table["t"]))
    model = {"domain": {"t": [0, 3]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = u0 at t = 0"]}
    problem = rd.Problem(
        parameters={"k": "uniform(0, 1)"},
        define={"loss": "k*u"},
        model=model | {"experiments": "run"},
        data=rd.Data(table, observe="y ~ normal(u, 0.001)"),
    )
    for ax, title, start in zip(rd.fit(problem, ess=200).plot("curves"), ["cold", "hot"], [1, 2], strict=True):
        t, loss = ax.lines[0].get_data()
        assert (ax.get_title("left"), ax.get_ylabel()) == (title, "loss")
        np.testing.assert_allclose(loss, 0.5 * start * np.exp(-0.5 * t), rtol=5e-3)


def test_typeset_tables_keep_text_as_text_and_say_if_the_fit_failed(line):
    entry = line.info["parameters"]["a"] | {"unit": "μm/s^-2 %", "mean": -1.5e-7, "sd": 2e-8}
    summary = line.info | {"converged": False, "parameters": {r"k_1[\input{x}|&]": entry}}
    latex, markdown = (typeset(summary, style) for style in ("latex", "markdown"))
    name = r"k\_1[\textbackslash{}input\{x\}\textbar{}\&]"
    assert rf"{name} & $-1.50 \times 10^{{-7}}$ & $2.0 \times 10^{{-8}}$ & $\mu$m/s$^{{-2}}$ \% &" in latex
    assert r"| k\_1\[\\input{x}\|\&\] | -1.50e-7 |" in markdown
    assert "NOT CONVERGED" in latex and "NOT CONVERGED" in markdown and "CONVERGED" not in line.table("latex")


def test_each_layout_of_readings_gets_a_plot_that_suits_it():
    def fitted(table, observe, **parameters):
        data = rd.Data(table, observe=observe)
        return rd.fit(rd.Problem(parameters=parameters, define={"Z": "a*exp(1j*x)"}, data=data), ess=100)

    rng, flat = np.random.default_rng(0), "normal(0, 3)"
    x, y, noise = rng.normal(size=(3, 150))
    assert fitted({"n": noise}, "n ~ normal(a, 1)", a=flat).plot("fit").lines[0].get_ydata()[:-1].sum() == 150
    repeats = fitted({"n": noise[:3]}, "n ~ normal(a, 1)", a=flat).plot("fit")
    assert repeats.lines[0].get_ydata().tolist() == noise[:3].tolist()
    plane = fitted({"x": x, "y": y, "n": x + y + noise}, "n ~ normal(a*x + y, 1)", a=flat)
    (drawn,) = plane.plot("residuals").collections
    np.testing.assert_allclose(drawn.get_array()[np.argsort(drawn.get_offsets()[:, 0])], noise[np.argsort(x)], atol=0.5)
    assert [ax.get_ylabel() for ax in plane.plot("curves")] == ["real(Z)", "imag(Z)"]
    wells, own = ["A10", "A2", "A1", "B1"], {"prior": flat, "per": "well"}
    plate = fitted({"well": wells * 2, "x": [1] * 4 + [2] * 4, "n": noise[:8]}, "n ~ normal(a*x, 1)", a=own)
    assert [ax.get_title("left") for ax in plate.plot("fit")] == ["A1", "A2", "A10", "B1"]
    doses = fitted({"well": wells, "x": [1, 2, 3, 4], "n": noise[:4]}, "n ~ normal(a*x, 1)", a=own)
    assert doses.plot("fit").lines[0].get_xdata().tolist() == [1, 2, 3, 4]
