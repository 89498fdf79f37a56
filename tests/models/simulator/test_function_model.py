import functools
from dataclasses import dataclass

import numpy as np
import pytest
from simulator_kit import PRIORS, SD, X, Y, Z, calls, function_file, line_at, predict, problem, target_of, write

import retrodict as rd


@dataclass
class Scaled:
    factor: float

    def __call__(self, x, a, b):
        return self.factor * (a * x + b)


def positional(x, a, /, *, b):
    return a * x + b


def mutating(x, a, b):
    x *= a
    x += b
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, a: a * x + b,
        lambda x, a, b, power=1: a * x**power + b,
        lambda x, **given: given["a"] * x + given["b"],
        lambda x, a, b: {"unused": None, "u": list(a * x + b)},
        lambda x, a, b: (a * x + b)[:, None],
        functools.partial(lambda shift, x, a, b: a * x + b + shift, 0.0),
        Scaled(1.0),
        np.vectorize(lambda x, a, b: a * float(x) + b),
        positional,
        mutating,
    ],
)
def test_any_callable_gets_what_it_names(function):
    np.testing.assert_allclose(predict(problem(function)), line_at(Z))


def test_constants_definitions_and_inputs_are_passed():
    def function(seconds, slope, b, steps, drive):
        assert type(steps) is int
        return slope * seconds / 60 / steps + b + drive

    define = {"seconds": "60*x", "slope": "a*steps", "steps": 4}
    inputs = {"drive": rd.Input({"x": [0, 5], "v": [0, 10]}, over="x", value="v")}
    np.testing.assert_allclose(predict(problem(function, define=define, inputs=inputs)), line_at(Z) + 2 * X)


def test_a_column_takes_the_place_of_a_default():
    data = rd.Data({"x": X, "gain": 3 + X, "y": Y}, observe="y ~ normal(u, 1)")
    stated = problem(lambda x, a, b, gain=1.0, y=None: gain * (a * x + b) + (y is not None), data=data)
    np.testing.assert_allclose(predict(stated), (3 + X) * line_at(Z))


@pytest.mark.parametrize("name", ["positional", "model"])
def test_a_single_output_needs_no_name(name):
    data = rd.Data({"x": X, "y": Y}, observe=f"y ~ normal({name}, 1)")
    np.testing.assert_allclose(predict(rd.Problem(parameters=PRIORS, model=positional, data=data)), line_at(Z))


@pytest.mark.parametrize("pack", [lambda u, v: {"v": v, "u": u}, lambda u, v: (u, v), lambda *both: np.array(both).T])
def test_outputs_may_be_seen_at_their_own_conditions(pack):
    data = [
        rd.Data({"x": [1, 2, 1], "y": [0, 0, 0]}, observe="y ~ normal(u, 1)"),
        rd.Data({"x": [0, 4], "y": [0, 0]}, observe="y ~ normal(v, 1)"),
    ]

    def function(x, a, b):
        return pack(np.where(x > 0, a * x + b, np.nan), a + 0 * x)

    found = predict(problem({"function": function, "outputs": ["u", "v"]}, data=data))
    np.testing.assert_allclose(found, np.column_stack([line_at(Z, np.array([1, 2, 1])), Z[:, 0], Z[:, 0]]))


def test_there_may_be_no_conditions():
    np.testing.assert_allclose(predict(problem(lambda a, b: a + b)), line_at(Z, np.ones(6)))


def test_each_group_gets_a_run_with_its_own_value():
    def function(x, a, b, batch):
        assert isinstance(a, float)
        assert len(set(batch)) == 1
        return a * x + b

    data = rd.Data({"x": X, "y": Y, "batch": list("qpqppq")}, observe="y ~ normal(u, 1)")
    parameters = {"a": {"prior": "normal(0, 1)", "per": "batch"}, "b": "normal(0, 1)"}
    z = np.random.default_rng(0).standard_normal((4, 3))
    found = predict(problem(function, data=data, parameters=parameters), z)
    np.testing.assert_allclose(found, z[:, [1, 0, 1, 0, 0, 1]] * X + z[:, 2:])


def test_a_file_finds_its_siblings_and_files(tmp_path, capfd):
    write(tmp_path / "code/main.py", "from parts.shape import line\nprint('hello')\nrun = line")
    write(
        tmp_path / "code/parts/shape.py", "def line(x, a, b):\n print(a)\n return a*x + b + int(open('n.txt').read())"
    )
    write(tmp_path / "n.txt", "7")
    stated = problem({"function": "code/main.py:run", "files": "n.txt"}, tmp_path)
    np.testing.assert_allclose(predict(stated), line_at(Z) + 7)
    assert not capfd.readouterr().out


def test_an_edit_during_the_fit_changes_no_run(tmp_path):
    with target_of(problem(function_file(tmp_path), tmp_path)) as target:
        function_file(tmp_path, "a = 0")
        np.testing.assert_allclose(target.predict(Z), line_at(Z))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, a, b: a * x[1:] + b, r"shape \(5,\) for u, where \(6,\) was expected"),
        (lambda x, a, b: (a * x + b).sum(), r"shape \(\) for u"),
        (lambda a, b: a * X + b, "add that column to its arguments"),
        (lambda x, a, b: None, "returned None"),
        (lambda x, a, b: {"U": x}, "returned 'U' but no 'u'"),
        (lambda x, a, b: a * np.log(x) * 0 + b, "gave NaN for u at x = 0"),
        (lambda x, a, b: x[99], r"IndexError(.|\n)*test_function_model.py"),
    ],
)
def test_a_function_that_never_works_is_explained(function, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.fit(problem(function))


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        ({"function": "line.py"}, "", "a file and a name"),
        ({"function": "lime.py:line"}, "", "Did you mean 'line.py'"),
        ({"function": "line.py:lime"}, "def line(x): pass", "Did you mean 'line'"),
        ({"function": "line.py:line"}, "def line(:", "not valid Python"),
        ({"function": "line.py:line"}, "import absent_library", "No module named 'absent_library'"),
        ({"function": "line.py:line"}, "raise SystemExit(2)", "cannot be imported"),
        ({"function": "line.py:line"}, "def line(x, aa, b): pass", "'aa' is not a parameter"),
        ({"function": "line.py:line", "timeout": 0}, "def line(x): pass", "timeout is 0"),
        ({"function": "line.py:line", "outputs": None}, "def line(x): pass", "called line or model"),
    ],
)
def test_a_faulty_model_is_refused(tmp_path, model, source, message):
    write(tmp_path / "line.py", source)
    with pytest.raises(rd.ProblemError, match=message):
        predict(problem(model, tmp_path))


def test_a_derivative_of_an_output_is_refused():
    with pytest.raises(rd.ProblemError, match="cannot differentiate"):
        predict(problem(positional, data=rd.Data({"x": X, "y": Y}, observe="y ~ normal(d(u, x), 1)")))


def test_the_run_that_times_a_function_is_stored_and_offered(tmp_path):
    stated = problem(function_file(tmp_path, "time.sleep(0.06)"), tmp_path)
    for _ in range(2):
        with target_of(stated, tmp_path / "out", is_timed=True) as target:
            before = len(calls(tmp_path))
            assert target.predictor.is_slow
            assert len(target.runs.stored()[1]) == target.context.tally["runs"] <= 2
    assert len(calls(tmp_path)) == before


def test_a_function_in_jax_is_batched_and_differentiated_in_64_bits(tmp_path):
    import jax

    write(
        tmp_path / "line.py",
        """
        import jax.numpy as jnp
        ONE = jnp.array(1 + 1e-12)
        def line(x, a, b):
            return jnp.log(jnp.exp(a * x.at[0].set(0.0))) + b * ONE
        """,
    )
    z = np.random.default_rng(0).standard_normal((70, 2))
    with target_of(problem({"function": "line.py:line"}, tmp_path)) as target:
        np.testing.assert_allclose(target.predict(z), line_at(z) + 2e-12 * z[:, 1:], rtol=0, atol=1e-14)
        assert target.gradient
        with jax.enable_x64(True):
            _, gradient = jax.jit(target.gradient.function)(z[0])
    misses = (Y - line_at(z)[0]) / SD**2
    np.testing.assert_allclose(gradient, [misses @ X, 2 * misses.sum()])
    assert not jax.config.jax_enable_x64


def test_a_function_that_jax_cannot_trace_still_runs():
    import jax.numpy as jnp

    with target_of(problem(lambda x, a, b: jnp.asarray(x) * float(a) + b)) as target:
        assert not target.gradient
        np.testing.assert_allclose(target.predict(Z), line_at(Z), rtol=1e-12)
