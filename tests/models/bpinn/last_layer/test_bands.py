import numpy as np
import pytest

from retrodict.models.bpinn.last_layer.band import BandCholesky, full_bands
from retrodict.models.bpinn.last_layer.design import ScatteredDesign
from retrodict.models.bpinn.last_layer.lattice_design import LatticeDesign, levels_of
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.splines import SplineBasis, SplineLayer
from retrodict.models.bpinn.shared.formulation import Channel
from retrodict.numerics.points import lattice


@pytest.mark.parametrize("periodic", [False, True])
def test_bands_factor_the_same_matrices_as_dense_algebra(periodic):
    rng = np.random.default_rng(1)
    layer = SplineLayer((SplineBasis(np.linspace(0, 1, 21), 3, periodic), SplineBasis(np.linspace(0, 1, 8), 3, False)))
    network = Network(layer, np.zeros(2), np.ones(2), 1)
    channels = [Channel(0, (0, 0)), Channel(1, (1, 0)), Channel(0, (0, 1))]
    design = ScatteredDesign(network, channels, rng.random((2500, 2)), np.zeros(2500, int))
    partials, prior = rng.standard_normal((3, 3, 2500)), np.eye(1, network.band_width).repeat(network.size, 0)[None]
    partials[1, 0, 7] = np.nan
    jacobians = np.einsum("wcp,dcp->dpw", design.change(np.eye(network.size)), partials)
    dense = jacobians.mT @ jacobians + 3 * np.eye(network.size)
    vectors = rng.standard_normal((3, network.size))
    bands = 3 * prior.repeat(3, 0)
    design.add_hessian(partials, bands)
    factor = BandCholesky(bands)
    solved, sampled = factor.solve(vectors), factor.sample(vectors)
    assert np.isnan([factor.log_determinant[1], *solved[1], *sampled[1]]).all()
    for draw in (0, 2):
        assert factor.log_determinant[draw] == pytest.approx(np.linalg.slogdet(dense[draw])[1])
        assert solved[draw] == pytest.approx(np.linalg.solve(dense[draw], vectors[draw]))
        assert sampled[draw] == pytest.approx(np.linalg.solve(np.linalg.cholesky(dense[draw]).T, vectors[draw]))
    many = rng.standard_normal((70, network.size))
    assert BandCholesky(full_bands(dense[:1])).solve(many) == pytest.approx(many @ np.linalg.inv(dense[0]))


@pytest.mark.parametrize("num_cells", [(30, 7), (6, 3, 7)])
@pytest.mark.parametrize("periodic", [False, True])
def test_a_lattice_gives_what_its_points_give_one_by_one(num_cells, periodic):
    rng = np.random.default_rng(1)
    axes = [SplineBasis(np.cumsum(rng.uniform(1, 2, n + 1)), 3, periodic and not i) for i, n in enumerate(num_cells)]
    network = Network(SplineLayer(tuple(axes)), np.array([1.0, 2.0]), np.array([0.5, 3.0]), num_experiments=2)
    orders = np.eye(len(axes), dtype=int)
    channels = [Channel(1, tuple(0 * orders[0])), Channel(0, tuple(2 * orders[0]))]
    channels += [Channel(state, tuple(orders[-1])) for state in (0, 1)]
    levels = [axis.nodes(3)[0] for axis in axes]
    points = np.tile(lattice(levels), (2, 1))
    experiments = np.repeat([0, 1], len(points) // 2)
    assert levels_of(points, experiments, 2) and not levels_of(points[::-1], experiments, 2)
    weights, partials = rng.standard_normal((2, network.size)), rng.standard_normal((2, len(channels), len(points)))

    def results(design):
        bands = np.zeros((2, network.size, network.band_width))
        design.add_hessian(partials, bands)
        return design.values(weights), design.gradient(partials), design.sensitivity(partials[0]), bands

    expected = results(ScatteredDesign(network, channels, points, experiments))
    for found, right in zip(results(LatticeDesign(network, channels, levels)), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-11)
