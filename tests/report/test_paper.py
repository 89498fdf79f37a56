import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import retrodict as rd
from retrodict.cli.main import main
from retrodict.report.axes import TickLabels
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
    posterior = rd.fit(problem, ess=200)
    assert {x.get_label(): round(x.get_ydata()[0]) for x in posterior.plot("states").lines} == {"cold": 1, "hot": 2}
    for ax, title, start in zip(posterior.plot("curves"), ["cold", "hot"], [1, 2], strict=True):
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


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX on the PATH")
def test_the_latex_table_compiles_with_any_usual_unit_and_at_any_length(line, tmp_path):
    units = ["µm^2/s", "Ω·m", "°C", "℃", "Å", "m s⁻¹", "CO₂", "Hz^(-1/2)", "% w/w", "‰", "≥ ∞", r"$\input{x} #&~<>|_^"]
    lines = {f"k_{i}[{unit}]": line.info["parameters"]["a"] | {"unit": unit} for i, unit in enumerate(units * 4)}
    long, short = (typeset(line.info | {"parameters": dict([*lines.items()][:n])}, "latex") for n in (48, 12))
    assert "longtable" in long and "LuaLaTeX" not in long and "longtable" not in short
    assert all(part in short for part in (r"$\mu$m$^{2}$/s", "m s$^{-1}$", "CO$_{2}$", "Hz$^{-1/2}$"))
    # The rules stand in for booktabs, which a bare TeX lacks.
    rules = "".join(rf"\def\{name}rule{{\hline}}" for name in ("top", "mid", "bottom"))
    start = rf"\documentclass{{article}}\usepackage{{longtable}}{rules}\begin{{document}}"
    (tmp_path / "table.tex").write_text(f"{start}\n{short}\n{long}\\end{{document}}", "utf-8")
    run = subprocess.run(["pdflatex", "-draftmode", "-halt-on-error", "table.tex"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout[-1000:]


@pytest.mark.parametrize(
    ("ticks", "in_logs", "labels"),
    [
        ([-0.05, 1e-18, 0.05, 0.1], False, "−0.05 0.00 0.05 0.10"),
        ([4.2295, 4.23], False, "4.2295 4.2300"),
        ([0, 5e-7, 1e-6], False, "0 0.5×10⁻⁶ 1.0×10⁻⁶"),
        ([1e5, 2e5], False, "1×10⁵ 2×10⁵"),
        ([0.01, 1, 100], True, "0.01 1 100"),
        ([1e-5, 2e-5, 1e-3], True, "10⁻⁵ 2×10⁻⁵ 10⁻³"),
    ],
)
def test_the_ticks_of_an_axis_are_written_alike(ticks, in_logs, labels):
    assert TickLabels(in_logs).format_ticks(ticks) == labels.split()


def test_a_column_shares_the_unit_of_what_it_measures_and_powers_are_raised():
    table = {"t": [1, 2, 3], "seen": [1.0, 2, 3], "other": [2.0, 4, 6]}
    data = rd.Data(table, observe=["seen ~ lognormal(log(speed), 0.1)", "other ~ lognormal(speed, 9)"])
    problem = rd.Problem(parameters={"a": "uniform(0, 2)"}, define={"speed": "a*t"}, data=data)
    posterior = rd.fit(problem.replace(units={"speed": "m s^-1"}), ess=100)
    assert [ax.get_ylabel() for ax in posterior.plot("fit")] == ["seen (m s⁻¹)", "other"]
    with pytest.raises(rd.ProblemError, match="most is -1"):
        posterior.plot("fit", most=-1)


@pytest.mark.parametrize(("draw", "is_right"), [("standard_normal", True), ("standard_exponential", False)])
def test_the_predictive_check_turns_to_residuals_where_the_signal_would_hide_the_noise(tmp_path, draw, is_right):
    x = np.linspace(0, 1000, 400)
    data = rd.Data({"x": x, "y": x + getattr(np.random.default_rng(0), draw)(400)}, observe="y ~ normal(m + x, sd)")
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 2)", "sd": "halfnormal(2)"}, data=data), ess=200)
    table = pd.read_csv(posterior.save_figures(tmp_path, "predictive")[-1])
    measured, band = table[table.series == "measured"], table[table.series == "simulated"].groupby("x").last()
    assert set(table.x_axis) == {"residual of y (sd)"}
    np.testing.assert_allclose((band.low + band.high) / 2, stats.norm.cdf(band.index), atol=0.02)
    is_inside = (measured.y.values >= band.low.values) & (measured.y.values <= band.high.values)
    assert is_inside.mean() > 0.9 if is_right else is_inside.mean() < 0.5


def test_the_predictive_check_keeps_a_known_covariance(tmp_path):
    np.savetxt(tmp_path / "cov.csv", 0.99 + 0.01 * np.eye(50), delimiter=",")
    y = 1.5 + 0.1 * np.random.default_rng(0).standard_normal(50)
    data = rd.Data({"y": y}, observe="y ~ normal(m, covariance='cov.csv')")
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 0.01)"}, data=data, folder=tmp_path), ess=200)
    band = pd.read_csv(posterior.save_figures(tmp_path / "out", "predictive")[-1]).query("series == 'simulated'")
    assert (band.high - band.low).max() == 1  # The readings err together, so all may lie on either side.


@pytest.mark.parametrize(("period", "label"), [(300.0, "curve"), (1.37, "model")])
def test_a_curve_too_quick_to_draw_is_shown_at_the_readings(period, label):
    t = np.random.default_rng(0).uniform(0, 1000, 30)
    data = rd.Data({"t": t, "y": np.sin(2 * np.pi * t / period)}, observe=f"y ~ normal(a*sin(2*pi*t/{period}), 0.1)")
    ax = rd.fit(rd.Problem(parameters={"a": "normal(0, 2)"}, data=data), ess=200).plot("fit")
    assert ax.get_legend_handles_labels()[1] == ["new reading", label, "measured"]


def test_a_curve_leaves_a_gap_at_a_hole_and_the_map_follows_its_edge():
    model = {"domain": {"x": [0, 2], "y": [0, 1]}, "shapes": {"hole": "disc(1, 0.5, 0.2)"}, "region": "box - hole"}
    model |= {"states": ["u"], "equations": ["d(u, x, x) + d(u, y, y) = 0", "u = a*x at boundary", "u = a*x at hole"]}
    x = np.array([0.2, 0.5, 1.5, 1.8])
    data = rd.Data({"x": x, "y": 0.5 + 0 * x, "seen": x}, observe="seen ~ normal(u, 0.01)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 2)"}, model=model, data=data), ess=100)
    along, median = posterior.plot("fit").lines[0].get_data()
    is_drawn = np.isfinite(along)
    assert np.abs(along[is_drawn] - 1).min() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_allclose(median[is_drawn], along[is_drawn], atol=0.01)
    values = posterior.plot("states")[0].collections[0].get_array()
    cell_area = 2 / (len(values) - 1) ** 2
    assert values.mask.sum() * cell_area == pytest.approx(np.pi * 0.2**2, rel=0.03)
