"""Each fault of a mesh, or of how it is used, gets one message that names it."""

import meshio
import numpy as np
import pytest
from fem_kit import layered_wall, unit_mesh

import retrodict as rd
from retrodict.cli.main import main
from retrodict.models.meshes import reading

EQUATIONS = [
    "d(k*d(u, x), x) + d(k*d(u, y), y) = 0",
    "k*d(u, normal) = q at hot",
    "u = 0 at cold",
    "d(u, normal) = 0 at sides",
]


def wall(mesh, equations=EQUATIONS, k="where(part == 'left', 6, 0.5)", x=1.0, observe="seen ~ normal(u, 0.1)", **keys):
    """u = 2q(2 - x) on the right."""
    model = {"mesh": mesh, "states": "u", "equations": equations} | keys
    data = rd.Data({"x": [x], "y": [0.4], "seen": [6.0]}, observe=observe)
    return rd.Problem(parameters={"q": "normal(0, 100)"}, define={"k": k}, model=model, data=data)


def moved(points, triangles):
    points[(points[:, 0] == 1) & (points[:, 1] == 0.5), 0] = 1.7


def flattened(points, triangles):
    triangles[3, 0] = triangles[3, 1]


def not_a_number(points, triangles):
    points[4, 0] = np.nan


def tilted(points, triangles):
    points[:, 2] = points[:, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [(moved, "inverted"), (flattened, "inverted or flat"), (not_a_number, "damaged"), (tilted, "plane of x and y")],
)
def test_a_faulty_mesh_is_refused(change, message, tmp_path):
    with pytest.raises(rd.ProblemError, match=rf"\[model\] mesh \(.*wall.msh\): .*{message}"):
        rd.fit(wall(layered_wall(tmp_path / "wall.msh", change)))


def test_cells_may_be_numbered_either_way_round(tmp_path):
    def mirrored(points, triangles):
        triangles[::3] = triangles[::3, ::-1]

    assert rd.fit(wall(layered_wall(tmp_path / "wall.msh", mirrored)))["q"].mean() == pytest.approx(3, abs=0.005)


def test_nodes_that_are_not_merged_are_no_boundary(tmp_path):
    points = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], float)
    meshio.write(tmp_path / "two.vtu", meshio.Mesh(points, [("triangle", [[0, 1, 2], [3, 4, 5]])]))
    with pytest.raises(rd.ProblemError, match=r"without sharing their nodes near x = 0.5, y = 0.5. Merge"):
        rd.fit(wall(tmp_path / "two.vtu"))


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.7, 0.97])
def test_a_file_that_is_cut_short_gets_one_message(share, tmp_path, capsys):
    path = tmp_path / "wall.msh"
    layered_wall(path)
    path.write_text(path.read_text()[: int(share * path.stat().st_size)])
    (tmp_path / "p.toml").write_text('[model]\nmesh = "wall.msh"\nstates = "u"\nequations = ["d(u, x, x) = 0"]')
    assert main(["fit", str(tmp_path / "p.toml"), "--out", str(tmp_path / "out")]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and "mesh (wall.msh)" in printed.err


def test_too_many_cells_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(reading.MAX_CELLS, 2, 10)
    with pytest.raises(rd.ProblemError, match="18 cells, past the limit of 10"):
        rd.fit(wall(unit_mesh(tmp_path / "unit.vtu", "triangle")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": "where(part == 'lefd', 6, 0.5)"}, r"\[define\] k: the mesh has no part 'lefd'. Did you mean 'left'"),
        ({"k": "part"}, "text where a number is needed"),
        ({"equations": [*EQUATIONS[:3], "d(u, normal) = 0 at side"]}, "line 4 .* no boundary 'side'. Did you mean"),
        ({"equations": EQUATIONS[:3]}, "need 1 condition on the boundary 'sides' near x = .*, and have none"),
        ({"equations": [*EQUATIONS, "u = 1 at boundary"]}, "need 1 condition on the boundary .*, and have 2"),
        ({"x": 2.1}, "row 1: x = 2.1, y = 0.4 is outside the mesh"),
        ({"domain": {"x": [0, 1]}}, "gives only the time"),
        ({"method": "pinn"}, "cannot tell the parts"),
        ({"elements": 3}, "choose from 1 to 2"),
        ({"observe": "seen ~ normal(d(u, x, x), 1)"}, "only first derivatives in space"),
    ],
)
def test_a_slip_in_using_a_mesh_is_named(changes, message, tmp_path):
    with pytest.raises(rd.ProblemError, match=message):
        rd.fit(wall(layered_wall(tmp_path / "wall.msh"), **changes))


def test_a_stored_fit_needs_no_mesh_file_and_knows_its_parts(tmp_path):
    problem = wall(layered_wall(tmp_path / "wall.msh"), x=0.3, observe="seen ~ normal(-2*k*d(u, x), 0.1)")
    rd.fit(problem, out=tmp_path / "fit", report=False)
    (tmp_path / "wall.msh").unlink()
    posterior = rd.load(tmp_path / "fit")
    assert posterior.converged and posterior["q"].std() == pytest.approx(0.05, rel=0.06)
    table = posterior.predict(x=[0.5, 1.5], y=0.5, what=["u", "-k*d(u, x)"])
    assert table["curve_mean"].tolist() == pytest.approx([6.25, 3, 3, 3], abs=0.01)
    between = posterior.predict(x=1, y=np.linspace(0, 1, 9), what="-k*d(u, x)")["curve_mean"]
    assert between.tolist() == pytest.approx([3] * 9, abs=0.01)
    posterior.save(tmp_path / "again")
    assert rd.load(tmp_path / "again").update({"x": [1.5], "y": [0.1], "seen": [6.0]}).converged


@pytest.mark.slow
def test_the_audit_compares_a_mesh_with_the_network(tmp_path):
    """u = (4 - x²)/2k."""
    equations = ["-k*(d(u, x, x) + d(u, y, y)) = 1", "d(u, normal) = 0 at hot", *EQUATIONS[2:]]
    model = {"mesh": layered_wall(tmp_path / "wall.msh"), "states": "u", "equations": equations}
    x, y = np.random.default_rng(0).uniform(0, [[2], [1]], (2, 20))
    data = rd.Data({"x": x, "y": y, "seen": (4 - x**2) / 4}, observe="seen ~ normal(u, 0.02)")
    posterior = rd.fit(rd.Problem(parameters={"k": "lognormal(0, 1)"}, model=model, data=data), audit=True)
    assert posterior["k"].mean() == pytest.approx(2, abs=0.002)
    assert posterior.info["audit"]["converged"] and posterior.info["audit"]["differences"]["k"]["largest"] < 0.3


def test_the_numbers_of_cells_are_not_taken_for_parts(tmp_path):
    lines, materials = np.column_stack([np.arange(100), np.arange(1, 101)]), np.arange(100) // 50
    cell_data = {"ids": [np.arange(100)], "material": [materials]}
    meshio.write(
        tmp_path / "rod.vtu", meshio.Mesh(np.arange(101.0)[:, None] * [1, 0, 0], [("line", lines)], cell_data=cell_data)
    )
    parts = reading.read_mesh_file(tmp_path / "rod.vtu")["parts"]
    assert {name: len(cells) for name, cells in parts.items()} == {"tag_0": 50, "tag_1": 50}
