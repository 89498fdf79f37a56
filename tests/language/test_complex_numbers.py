"""Complex expressions, against NumPy's own complex arithmetic."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver

A, B = np.random.default_rng(0).normal(0, 2, (2, 200))
Z = A + 1j * B
NAMES = ["exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "abs", "angle", "conj", "real", "imag"]
NAMES += [prefix + name + suffix for prefix in ("", "arc") for name in ("sin", "cos", "tan") for suffix in ("", "h")]
EXPECTED = {f"{name}(z)": getattr(np, name)(Z) for name in NAMES} | {
    "z^3 - 2/z^2 + z^0.5": Z**3 - 2 / Z**2 + Z**0.5,
    "z^a + 2^z + a^z": Z**A + 2**Z + (A + 0j) ** Z,
    "(1 - z)/(2.5e0j*z + 1)/b": (1 - Z) / (2.5j * Z + 1) / B,
    "where(a < 0, z, b)": np.where(A < 0, Z, B),
    "sqrt(a + 0j) + angle(a)": np.sqrt(A + 0j) + np.angle(A),
    "tanh(1000*z)": np.tanh(1000 * Z),
    "sqrt(0*z)": 0 * Z,
    "sum(z^k, k, 1, 3)": Z + Z**2 + Z**3,
    "integral(exp(z*x), x, 0, 1)": np.expm1(Z) / Z,
}


@pytest.mark.parametrize("text", EXPECTED)
def test_an_expression_gives_what_numpy_does(text):
    resolver = Resolver({"z": parse("a + 1j*b")}, {}, ())
    with np.errstate(all="ignore"):
        real, imaginary = Program([resolver.resolve(parse(f"{part}({text})")) for part in ("real", "imag")])(
            {"a": A, "b": B}
        )
    np.testing.assert_allclose(real + 1j * imaginary, EXPECTED[text], rtol=1e-10, atol=1e-12)


def random_expression(rng, depth):
    if not depth:
        return [("z", Z), ("a", A), ("0.7j", 0.7j), ("1.3", 1.3)][rng.integers(4)]
    (left, x), (right, y) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if rng.random() < 0.5:
        name = rng.choice(["sin", "tanh", "conj", "abs", "real", "imag"])
        return f"{name}({left})", getattr(np, name)(x)
    sign, combine = [("+", np.add), ("-", np.subtract), ("*", np.multiply)][rng.integers(3)]
    return f"({left} {sign} {right})", combine(x, y)


def test_random_expressions_agree_with_numpy():
    rng, resolver = np.random.default_rng(1), Resolver({"z": parse("a + 1j*b")}, {}, ())
    for _ in range(100):
        with np.errstate(all="ignore"):
            text, expected = random_expression(rng, 3)
            real, imaginary = Program([resolver.resolve(parse(f"{part}({text})")) for part in ("real", "imag")])(
                {"a": A, "b": B}
            )
            is_close = np.isclose(real + 1j * imaginary, expected, rtol=1e-8, atol=1e-9)
        assert np.all(is_close | ~np.isfinite(expected)), text


F = np.geomspace(0.1, 10, 12)


def cell(f, R):
    return R / (1 + 1j * f * R)


@pytest.mark.parametrize(
    "observe", [["re ~ normal(real(Z), 0.02)", "im ~ normal(imag(Z), 0.02)"], ["size ~ normal(abs(Z), 0.02)"]]
)
def test_a_function_may_return_complex_numbers(observe, tmp_path):
    data = rd.Data({"f": F, "re": cell(F, 2).real, "im": cell(F, 2).imag, "size": abs(cell(F, 2))}, observe=observe)
    stated = rd.Problem(parameters={"R": "uniform(0, 5)"}, define={"Z": "R/(1 + 1j*f*R)", "low": "Z(f=1)"}, data=data)
    problem = stated.replace(define={"Z": "cell"}, model={"function": cell, "outputs": ["cell"]})
    assert rd.evaluate(problem).log_likelihood == pytest.approx(rd.evaluate(stated).log_likelihood)
    assert rd.evaluate(stated, {"R": 2}).values["imag(low)"] == pytest.approx(-0.8)
    first = rd.fit(problem, out=tmp_path, ess=300, report=False)
    assert abs(first["R"].mean() - 2) < 0.3 * first["R"].std()
    predicted = rd.load(tmp_path, model=cell).predict(f=1, what="imag(Z)", num_draws=50)
    assert predicted["curve_mean"][0] == pytest.approx(-0.8, abs=0.01)


def test_a_real_function_whose_size_is_observed_is_still_real():
    data = rd.Data({"f": F, "y": F}, observe="y ~ normal(abs(model), 1)")
    problem = rd.Problem(
        parameters={"R": "uniform(0, 4)"}, define={"at": "2*model(f=3)"}, model=lambda f, R: -f * R, data=data
    )
    assert rd.evaluate(problem).values["at"] == -12


@pytest.mark.parametrize(
    "mean", ["a*1j", "real(erf(a + 1j))", "(a + 1j < 2)", "max(a, 1j, 2)", "root(x - 1j, x, 0, 1)"]
)
def test_a_complex_number_is_refused_where_a_real_one_is_needed(mean):
    with pytest.raises(rd.ProblemError, match="is complex"):
        rd.evaluate(
            rd.Problem(parameters={"a": "normal(0, 1)"}, data=rd.Data({"y": [0]}, observe=f"y ~ normal({mean}, 1)"))
        )


def test_the_names_of_functions_still_serve_as_columns_and_parameters():
    data = rd.Data(
        {"real": [2.0], "sum": [3.0], "j": [1.0]}, observe="real ~ normal(sum*root + angle*j + conj + integral, 1)"
    )
    problem = rd.Problem(
        parameters={"root": "normal(1, 1)", "angle": "normal(2, 1)"},
        define={"conj": 4, "integral": "sum(i, i, 1, 2)"},
        data=data,
    )
    assert rd.evaluate(problem).columns["predicted"] == [12]
