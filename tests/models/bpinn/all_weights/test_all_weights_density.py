from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_weights_kit import CASES, ROD, X
from scipy import stats
from target_kit import ready

import retrodict as rd
from retrodict.errors import ProblemError
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.network import Perceptron
from retrodict.models.bpinn.all_weights.redraw import redraw_units
from retrodict.numerics.differences import forward_jacobian


@pytest.mark.parametrize("activation", ["tanh", "sin"])
def test_carried_derivatives_match_finite_differences(activation):
    ones, rng = np.ones(2), np.random.default_rng(0)
    sds = {"weight_sds": [1.0, 0.5], "bias_sds": [0.7, 0.3], "offsets": ones, "scales": ones}
    network = Perceptron(widths=[3, 4], activation=activation, centre=ones, half_span=np.array([2.0, 0.5]), **sds)
    hidden, points = rng.standard_normal((1, network.num_hidden)), rng.random((5, 2))

    def jet(shift):
        return network.units(network.inputs(points + shift, [(0, 0, 1), (1, 1)]), hidden)

    for axes in [(0,), (1,), (0, 0), (0, 1), (1, 1), (0, 0, 1)]:
        step = 1e-5 * np.eye(2)[axes[-1]]
        assert jet(0)[axes] == pytest.approx((jet(step)[axes[:-1]] - jet(-step)[axes[:-1]]) / 2e-5, abs=1e-7)


@pytest.mark.parametrize("name", ["coupled", "periodic", "logistic counts"])
def test_the_training_jacobian_matches_finite_differences(name):
    fit = ready(CASES[name].problem(layers=[4, 5], points=6, residual_sd=0.1)).fit.architecture.estimate
    change = 1e-6 * np.random.default_rng(0).standard_normal(len(fit.offsets))
    z, hidden, output = np.split(change, [1, 1 + len(fit.hidden)])
    ahead, behind = (
        replace(fit, z=fit.z + sign * z, hidden=fit.hidden + sign * hidden, output=fit.output + sign * output).residuals
        for sign in (1, -1)
    )
    assert fit.jacobian @ change == pytest.approx((ahead - behind) / 2, rel=1e-4, abs=1e-10)


@pytest.mark.parametrize("size", [5, 40])
def test_the_integral_over_output_weights_and_its_gradient(size):
    rng = np.random.default_rng(0)
    rows, direction = rng.standard_normal((2, 1, 12, size + 1))
    a, b = rows[0, :, :-1], rows[0, :, -1]
    exact = stats.multivariate_normal(cov=a @ a.T + np.eye(12)).logpdf(b) + 6 * np.log(2 * np.pi)
    assert gaussian.log_integral(rows)[0] == pytest.approx(exact)
    with jax.enable_x64(True):
        value, gradient = jax.jit(jax.value_and_grad(lambda rows: gaussian.log_integral(rows, jnp)[0]))(rows)
    difference = (
        gaussian.log_integral(rows + 1e-6 * direction) - gaussian.log_integral(rows - 1e-6 * direction)
    ) / 2e-6
    assert (float(value), np.sum(np.asarray(gradient) * direction)) == pytest.approx((exact, difference[0]), rel=1e-6)


def test_the_penalty_form_is_the_textbook_density():
    case = CASES["noisy rod"]
    target, rng = ready(case.problem(physics="penalty")), np.random.default_rng(0)
    z, inner = rng.standard_normal((4, 17)), np.arange(1, 16)[:, None] / 16

    def textbook(point):
        def basis(x):
            return x * (1 - x) * np.column_stack([np.tanh(x * point[1:9] + point[9:]), np.ones(len(x))])

        bend = (basis(inner + 1e-4) - 2 * basis(inner) + basis(inner - 1e-4)) / 1e-8
        design = np.vstack([-np.exp(point[0] / 2) * bend, basis(X[:, None])])
        noise = np.diag(np.repeat([0.02, 0.06], [15, 9]) ** 2)
        return stats.multivariate_normal(cov=design @ design.T + noise).logpdf(
            np.append(np.sin(np.pi * inner), case.readings)
        )

    assert np.diff(target.log_likelihood(z)) == pytest.approx(np.diff([textbook(point) for point in z]), abs=1e-3)


def test_sampling_the_output_layer_gives_the_density_that_integrating_it_does():
    density, rng = ready(CASES["noisy rod"].problem()).fit.density, np.random.default_rng(0)
    twin = replace(density)
    vars(twin)["integrated"] = False
    z = rng.standard_normal((5, 17))
    with_normals = np.hstack([z[:, :1], rng.standard_normal((5, 9)), z[:, 1:]])
    assert np.diff(twin.log_likelihood(with_normals)) == pytest.approx(np.diff(density.log_likelihood(z)), abs=1e-6)


def given_fitted_weights(target):
    """The 5%, 50% and 95% quantiles of k with the other axes held still."""
    fit, axis = target.fit.architecture.estimate, np.linspace(-4, 4, 401)
    z = np.hstack([axis[:, None], np.zeros((401, target.latent.num_whitened)), np.tile(fit.hidden, (401, 1))])
    log_density = target.log_likelihood(z) - axis**2 / 2
    mass = np.exp(log_density - log_density.max())
    middle = np.interp([0.05, 0.5, 0.95], (np.cumsum(mass) - mass / 2) / mass.sum(), axis)
    return target.prior.values(middle[:, None])["k"]


@pytest.mark.parametrize("name", [name for name in CASES if name != "heavy tails"])
def test_the_chosen_network_stands_for_the_exact_solution(name):
    target, (quantiles, sd) = ready(CASES[name].problem()), CASES[name].exact()
    assert target.fit.architecture.is_tight
    assert given_fitted_weights(target) == pytest.approx(quantiles, abs=0.15 * sd)


def test_the_penalty_form_fails_that_comparison():
    case = CASES["noisy rod"]
    quantiles, sd = case.exact()
    assert given_fitted_weights(ready(case.problem(physics="penalty")))[2] < quantiles[2] - 0.5 * sd


def test_redrawing_units_samples_the_hidden_weights_posterior():
    target, rng = ready(CASES["noisy rod"].problem(layers=[2], residual_sd=0.2)), np.random.default_rng(0)
    prior = np.hstack([np.full((40_000, 1), 0.5), rng.standard_normal((40_000, 4))])
    weights = np.exp(target.log_likelihood(prior))
    exact = np.average(np.sum(prior[:, 3:] ** 2, axis=1), weights=weights)
    chains = [prior[:20]]
    for _ in range(35):
        chains.append(redraw_units(target.fit.density, chains[-1], rng))
    squares = np.sum(np.concatenate(chains[6:])[:, 3:] ** 2, axis=1)
    error = squares.std() / np.sqrt(400)
    assert abs(squares.mean() - exact) < 4 * error
    assert abs(exact - 2) > 4 * error  # The prior's own answer would fail.


def test_the_rotation_keeps_the_prior_and_holds_a_layer_still_while_the_one_before_moves():
    target, rng = ready(CASES["noisy rod"].problem(layers=[24, 24, 2], residual_sd=0.2)), np.random.default_rng(0)
    rotation, network = target.fit.density.rotation, target.fit.network
    x = np.tile(rng.standard_normal(network.num_hidden), (2, 1))
    x[1, :48] += 0.01 * rng.standard_normal(48)
    weights = rotation.weights(x)
    assert rotation.coordinates(weights) == pytest.approx(x)
    assert np.sum(weights**2, axis=1) == pytest.approx(np.sum(x**2, axis=1))
    jacobian = forward_jacobian(rotation.weights, x[0], 1e-7)[1]
    assert np.linalg.slogdet(jacobian)[1] == pytest.approx(0, abs=1e-4)
    plain, turned = (network.units(target.fit.density.assembly.inputs, w, depth=2)[()] for w in (x, weights))
    assert np.std(turned[1] - turned[0]) < np.std(plain[1] - plain[0]) / 2


def test_unknown_noise_starts_near_its_true_size():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 60)
    problem = rd.Problem(
        parameters={"sigma": "loguniform(1e-6, 10)"},
        model={"domain": {"x": [0, 1]}, "states": ["u"]},
        pinn={"weights": "all"},
        data=rd.Data({"x": x, "y": np.sin(5 * x) + rng.normal(0, 0.1, 60)}, observe="y ~ normal(u, sigma)"),
    )
    target = ready(problem)
    assert target.prior.values(target.fit.architecture.estimate.z)["sigma"] == pytest.approx(0.1, rel=0.25)


@pytest.mark.parametrize(
    ("equations", "pinn", "message"),
    [
        ([*ROD[:2], "u = 1 at x = 1"], {}, r"line 3 .* contradicts \[pinn\] ansatz"),
        (["d(where(x < 0.5, k, 1)*d(u, x), x) = 1"], {}, "line 1 .* holds a step"),
        (ROD, {"layers": [200, 200]}, "weights, past the limit"),
        (ROD, {"layers": [500], "points": 100_000}, "points times unknowns, past the limit"),
    ],
)
def test_what_cannot_be_served_is_refused(equations, pinn, message):
    case = replace(CASES["noisy rod"], model={"domain": {"x": [0, 1]}, "equations": equations})
    with pytest.raises(ProblemError, match=message):
        ready(case.problem(**pinn))
