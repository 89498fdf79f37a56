import sys

import numpy as np
import xarray

import retrodict as rd
from retrodict.cli.main import main


def test_states_are_exported_with_units_and_held_labels_by_a_plain_install(tmp_path, monkeypatch):
    table = {"run": np.repeat(["cold", "hot"], 3), "u0": np.repeat([1.0, 2.0], 3), "t": [1, 2, 3] * 2}
    table["y"] = table["u0"] * np.exp(-0.5 * np.array(table["t"]))
    model = {"domain": {"t": [0, 3]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = u0 at t = 0"]}
    problem = rd.Problem(
        parameters={"k": "uniform(0, 1)"},
        model=model | {"experiments": "run"},
        units={"t": "s", "y": "mg"},
        data=rd.Data(table, observe="y ~ normal(u, 0.001)"),
    )
    posterior, path = rd.fit(problem, ess=200), tmp_path / "u.nc"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "h5netcdf", None)
        posterior.export(path, t=2)
        (tmp_path / "one.nc").write_bytes(path.read_bytes())
        posterior.export(path, ["u", "u/2"])
    found = xarray.load_dataset(path)
    assert (found.attrs["held_run"], found["t"].attrs["unit"], found["u_mean"].attrs["unit"]) == ("cold", "s", "mg")
    np.testing.assert_allclose(found["u per 2_mean"], np.exp(-0.5 * found["t"]) / 2, rtol=3e-3)
    np.testing.assert_allclose(xarray.load_dataset(tmp_path / "one.nc")["u_q50"], np.exp(-1), rtol=3e-3)


def test_the_command_holds_a_column_that_is_named_like_an_argument(tmp_path):
    table = {"path": np.repeat(["short", "long"], 2), "u0": np.repeat([1.0, 2.0], 2), "t": [1, 2] * 2}
    table["y"] = table["u0"] * np.exp(-0.5 * np.array(table["t"]))
    model = {"domain": {"t": [0, 2]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = u0 at t = 0"]}
    data = rd.Data(table, observe="y ~ normal(u, 0.001)")
    problem = rd.Problem(parameters={"k": "uniform(0, 1)"}, model=model | {"experiments": "path"}, data=data)
    rd.fit(problem, ess=200, out=tmp_path / "fit", report=False)
    assert main(["export", str(tmp_path / "fit"), "--out", str(tmp_path / "u.nc"), "--set", "path=long"]) == 0
    found = xarray.load_dataset(tmp_path / "u.nc")
    np.testing.assert_allclose(found["u_mean"], 2 * np.exp(-0.5 * found["t"]), atol=2e-3)
