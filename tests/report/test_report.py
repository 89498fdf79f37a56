import csv
import shutil

import numpy as np
import pytest
from matplotlib import pyplot
from playwright.sync_api import sync_playwright
from scipy import stats

import retrodict as rd
from retrodict.cli.main import main

HOSTILE = "=<script>alert(1)</script> $5 to $\\bad{"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory, straight):
    table = {"x": np.tile(straight.x, 2), HOSTILE: np.tile(straight.y, 2), "who": ["=a$b$"] * 12 + ["<b>"] * 12}
    parameters = {"a": {"prior": "normal(0, 2)", "per": "who", "unit": HOSTILE}, "b": "normal(0, 2)"}
    problem = rd.Problem(
        title=HOSTILE, parameters=parameters, data=rd.Data(table, observe=f"{HOSTILE} ~ normal(a + b*x, 0.1)")
    )
    return rd.fit(problem, out=tmp_path_factory.mktemp("hostile"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_in_a_browser(hostile, width):
    address, requests, complaints = (hostile.folder / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(address)
        assert (page.inner_text("h1"), page.title()) == (HOSTILE, HOSTILE)
        assert page.locator("script, b").count() == 0
        assert page.evaluate("document.images.length >= 3 && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert ([url for url in requests if not url.startswith("data:")], complaints) == ([address], [])


def test_users_text_stays_text_in_plots_notebooks_and_csv(hostile, tmp_path):
    ax = hostile.plot("fit")[0]
    ax.figure.canvas.draw()  # Read as mathematics, the label would not parse.
    assert ax.get_ylabel().replace("\\$", "$") == HOSTILE
    assert "<script>" not in hostile._repr_html_()
    (tmp_path / "at.csv").write_text("x,who\n1,=a$b$\n")
    assert main(["predict", str(hostile.folder), str(tmp_path / "at.csv"), "--out", str(tmp_path / "out.csv")]) == 0
    cells = [cell for row in csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()) for cell in row]
    assert any("script" in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_the_fit_plot_shows_both_bands_at_their_exact_widths_and_the_truth(straight, straight_fit):
    ax = straight_fit.plot("fit", truth={"a": 0.5, "b": 1.2})
    bands = {band.get_label(): band.get_paths()[0].vertices for band in ax.collections}
    variance = straight.exact()[1][0, 0]
    for label, sd in [("curve", variance**0.5), ("new reading", (variance + 0.09) ** 0.5)]:
        assert np.ptp(bands[label][bands[label][:, 0] == 0, 1]) == pytest.approx(2 * 1.96 * sd, rel=0.2)
    x, y = next(line for line in ax.lines if line.get_label() == "truth").get_data()
    np.testing.assert_allclose(y, 0.5 + 1.2 * x)


def test_the_corner_plot_shows_the_prior_and_the_truth(straight_fit):
    axes = straight_fit.plot(truth={"a": 0.5, "b": 1.2})
    (x, density), mark = axes[0, 0].lines[0].get_data(), axes[1, 0].lines[-1].get_xydata()
    np.testing.assert_allclose(density, np.exp(-(x**2) / 8) / np.sqrt(8 * np.pi), rtol=1e-3)
    assert mark.tolist() == [[0.5, 1.2]]


def test_the_residual_plot_shows_each_readings_distance_from_the_exact_line(straight, straight_fit):
    (a, b), (x, residuals) = straight.exact()[0], straight_fit.plot("residuals").lines[-1].get_data()
    np.testing.assert_allclose(x, straight.x)
    np.testing.assert_allclose(residuals, (straight.y - a - b * x) / straight.noise, atol=0.15)


def test_the_cell_plot_draws_the_grids_cells_darker_where_the_exact_density_is_higher(straight):
    posterior = rd.fit(straight.problem(), engine="grid")
    (drawn,), cells = posterior.plot("cells").collections, posterior.cells()
    assert cells["probability"].sum() == pytest.approx(1, abs=0.01)
    corners = np.array([path.vertices[:4] for path in drawn.get_paths()])
    boxes = np.column_stack([corners.min(1), corners.max(1)])
    assert set(map(tuple, boxes)) <= set(map(tuple, cells[["a_low", "b_low", "a_high", "b_high"]].to_numpy()))
    lightness, (mean, covariance) = drawn.get_facecolors()[:, :3].sum(1), straight.exact()
    density = stats.multivariate_normal(mean, covariance).pdf(corners.mean(1))
    assert np.corrcoef(lightness, np.sqrt(density))[0, 1] < -0.95


def test_the_history_plot_shows_the_exact_medians_after_each_count_of_rows(straight, straight_fit):
    for i, ax in enumerate(straight_fit.plot("history", counts=[3, 12])):
        assert (ax.get_ylabel(), [tick.get_text() for tick in ax.get_xticklabels()]) == ("ab"[i], ["0", "3", "12"])
        for count, median in zip([0, 3, 12], ax.lines[0].get_ydata(), strict=True):
            mean, covariance = straight.exact(slice(count))
            assert median == pytest.approx(mean[i], abs=0.5 * covariance[i, i] ** 0.5)


def test_a_fan_goes_on_the_users_axes_and_a_plot_that_does_not_apply_is_refused(straight_fit):
    own = pyplot.subplots()[1]
    assert straight_fit.plot("fit", fan=20, ax=own) is own
    assert len(own.lines) == 21
    with pytest.raises(rd.ProblemError, match="nothing for that plot"):
        straight_fit.plot("traces")


def test_a_lone_surrogate_is_shown_as_its_escape(straight, tmp_path):
    odd, shown = "y\udce9", "y\\udce9"
    table = {"x": np.tile(straight.x, 2), odd: np.tile(straight.y, 2), "who": [odd] * 12 + ["z"] * 12}
    parameters = {"a": {"prior": "normal(0, 2)", "per": "who", "unit": odd}, "b": "normal(0, 2)"}
    problem = rd.Problem(title=odd, parameters=parameters, data=rd.Data(table, observe=f"{odd} ~ normal(a + b*x, 0.3)"))
    posterior = rd.fit(problem, out=tmp_path)
    assert f"<h1>{shown}</h1>" in (tmp_path / "report.html").read_text("utf-8")
    assert posterior.plot("fit")[0].get_ylabel() == posterior.plot("fit")[0].get_title("left") == shown
    assert f"a[{shown}]".encode() in posterior._repr_html_().encode()
    (tmp_path / "at.csv").write_text("x,who\n1,z\n")
    assert main(["predict", str(tmp_path), str(tmp_path / "at.csv"), "--out", str(tmp_path / "out.csv")]) == 0
    assert shown in (tmp_path / "out.csv").read_text("utf-8")


def test_numbered_groups_are_panels_and_not_the_horizontal_axis():
    table = {"subject": np.repeat(range(5), 3), "t": [1, 2, 3] * 5, "y": [1, 2, 3] * 5}
    table["weight"] = table["subject"] + 70
    parameters = {"a": {"prior": "normal(0, 3)", "per": "subject"}}
    posterior = rd.fit(
        rd.Problem(parameters=parameters, data=rd.Data(table, observe="y ~ normal(a*t + weight/70, 1)")), ess=200
    )
    axes, titles = posterior.plot("fit"), [f"subject = {i}" for i in range(5)]
    assert {ax.get_xlabel() for ax in (*axes, posterior.plot("residuals"))} == {"t"}
    assert [ax.get_title("left") for ax in axes] == titles
    assert posterior.plot("fit", groups=3).get_title("left") == titles[3]
    assert posterior.plot("fit", ax=pyplot.subplots()[1]).get_legend_handles_labels()[1] == titles
    with pytest.raises(rd.ProblemError, match="no group or experiment '7'"):
        posterior.plot("fit", groups=[7])
