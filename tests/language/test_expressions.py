import math
import operator
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrodict.errors import ProblemError
from retrodict.language.algebra import differentiate, expand_derivatives, is_affine
from retrodict.language.functions import FUNCTIONS
from retrodict.language.parser import parse, parse_equation
from retrodict.language.printer import show
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Apply, Call, Name, Number

SCOPE = {"x": 0.7, "lambda": 1.3, "I": 2.1, "E": 0.4, "beta": 1.9, "d": 0.6, "gamma": 1.1}
OPERATORS = {"+": (1, operator.add), "-": (1, operator.sub), "*": (2, operator.mul), "/": (2, operator.truediv)}


def resolved(text, definitions=None, functions=None):
    trees = {name: parse(entry) for name, entry in (definitions or {}).items()}
    return Resolver(trees, functions or {}, SCOPE).resolve(parse(text))


def value(text, **more):
    with np.errstate(all="ignore"):
        return Program([expand_derivatives(resolved(text))])(SCOPE | more)[0]


def random_expression(rng, depth):
    """Text with as few brackets as school rules allow, how tightly it binds, and its value worked out directly."""
    kind = rng.choice(["leaf"] if depth == 0 else ["leaf", "call", "minus", "power", *OPERATORS, *OPERATORS])
    if kind == "leaf":
        name, number = rng.choice(list(SCOPE)), round(rng.uniform(0.1, 3), 2)
        return rng.choice([(name, 5, SCOPE[name]), (str(number), 5, number), (f"{number}e-1", 5, number / 10)])

    def operand(least):
        text, binding, number = random_expression(rng, depth - 1)
        return (text if binding >= least else f"({text})"), number

    if kind == "call":
        name, (text, number) = rng.choice(["sin", "cos", "tanh", "atan", "erf"]), operand(0)
        return f"{name}({text})", 5, getattr(math, name)(number)
    if kind == "minus":
        text, number = operand(3)
        return f"-{text}", 3, -number
    if kind == "power":
        (base, x), (exponent, y) = operand(5), operand(3)
        return f"{base}{rng.choice(['^', '**'])}{exponent}", 4, math.pow(x, y)
    binding, compute = OPERATORS[kind]
    (left, x), (right, y) = operand(binding), operand(binding + 1)
    return f"{left}{rng.choice(['', ' '])}{kind} {right}", binding, compute(x, y)


def test_random_expressions_match_direct_evaluation_and_survive_printing():
    rng, checked = random.Random(0), 0
    for _ in range(1500):
        try:
            text, _, expected = random_expression(rng, 4)
        except (ValueError, ZeroDivisionError, OverflowError):
            continue
        assert value(text) == pytest.approx(expected, rel=1e-7, abs=1e-12), text
        assert parse(show(parse(text), 10_000)) is parse(text), text
        checked += 1
    assert checked > 1000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2^-1*4", 2),
        ("0 < x < 1", 1),
        ("0 < I < 1", 0),
        ("not x > 1 and E < 1 or I < 0", 1),
        ("(x > 0) - (x > 0.5) + max(1, I, 2)", 2.1),
        ("gamma*gamma(4)", 6.6),
        ("d*d(x^3, x, x)", 0.6 * 6 * 0.7),
        ("2×x² − 1", 2 * 0.49 - 1),
        ("arctan(1) - pi/4", 0),
        ("9^9^9^9", math.inf),
        ("+".join(["x"] * 5000), 3500),
    ],
    ids=lambda given: str(given)[:20],
)
def test_reads_as_mathematics(text, expected):
    assert value(text) == pytest.approx(expected)


def test_text_is_compared_with_columns():
    assert list(value("2*(state == 'a–b')", state=np.array(["a–b", "c"]))) == [2, 0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2x", "Write products with"),
        ("x = 1", "write =="),
        ("1,5*x", "decimals with a point"),
        ("sin(x", "it ends"),
        ("sni(x)", "Did you mean 'sin'"),
        ("beta(x + 1)", r"write beta\*"),
        ("exp(1, 2)", "takes 1"),
        ("'a' + x", "quoted text"),
        ("__import__('os').system('ls')", "Cannot read"),
        ("(" * 200 + "x" + ")" * 200, "nests more than"),
        ("x+" * 20_000 + "x", "past the limit"),
        ("1e999", "largest"),
    ],
    ids=lambda given: given[:20],
)
def test_faults_are_named(text, words):
    with pytest.raises(ProblemError, match=words):
        resolved(text)


def test_a_circular_definition_is_shown_as_its_cycle():
    with pytest.raises(ProblemError, match="a -> b -> c -> a"):
        resolved("a", {"a": "b + 1", "b": "2*c", "c": "a"})


def test_doubling_definitions_cost_no_more_than_their_number():
    chain = {f"a{i + 1}": f"(a{i} + a{i})/2" for i in range(200)} | {"a0": "x"}
    assert Program([resolved("a200", chain)])(SCOPE) == [0.7]


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if function.partials[-1] is not None])
def test_slopes_match_finite_differences_in_numpy_and_jax(name):
    num_args = len(FUNCTIONS[name].partials)
    point = dict(zip("pqr"[:num_args], [1.37 if name == "acosh" else 0.37, 0.81, 0.55], strict=False))
    tree = Call(name, tuple(map(Name, point)))
    program = Program([tree])
    for key, slope in zip(point, FUNCTIONS[name].partials, strict=True):
        above, below = (program(point | {key: point[key] + step})[0] for step in (1e-6, -1e-6))
        expected = pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-8)
        if slope is not None:
            assert Program([differentiate(tree, Name(key))])(point)[0] == expected
    with jax.enable_x64(True):
        traced = jax.jit(jax.value_and_grad(lambda x: program(point | {key: x}, xp=jnp)[0]))(point[key])
    assert float(traced[0]) == pytest.approx(program(point)[0], rel=1e-12)
    assert float(traced[1]) == expected


def test_derivatives_end_up_on_the_declared_functions():
    tree = expand_derivatives(resolved("d(u^2, x)", functions={"u": ("x", "t")}))
    u, slope = (Apply("u", (Name("x"), Name("t")), orders) for orders in [(0, 0), (1, 0)])
    assert Program([tree], given=[u, slope])({}, [3.0, 5.0]) == [30.0]
    assert is_affine(tree, [slope])
    assert not is_affine(tree, [u, slope])


def test_an_equation_has_sides_and_a_place():
    jump = parse_equation("A -= dose at t = 12 and x = 0")
    assert (jump.jump, jump.right, jump.at) == (True, parse("-dose"), (("t", Number(12.0)), ("x", Number(0.0))))
    assert parse_equation("u = 0 at boundary").at == (("boundary", None),)


def test_a_tree_sent_to_a_worker_is_the_same_tree():
    assert pickle.loads(pickle.dumps(parse("sin(x) + 1"))) is parse("sin(x) + 1")  # noqa: S301
