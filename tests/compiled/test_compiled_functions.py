"""Each function's code against NumPy and SciPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.compiled.code import REALS, Module
from retrodict.compiled.functions import write_call
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Kernel, Threads, each_block
from retrodict.language.functions import OPERATIONS

SPECIAL = [0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, -0.36, 1e-310, 1e-20, 709.7, -740, 1e7, 1e300, np.inf, -np.inf, np.nan]


def compiled(name, args, threads=1):
    module = Module()
    with each_block(module) as block:
        given = [block.code.array(str(index), REALS)[block.number] for index in range(len(args))]
        block.code.array("found", REALS)[block.number] = write_call(name, *given)
    kernel, count = Kernel(module), -(-len(args[0]) // WIDTH)
    arrays = {str(index): np.resize(arg, count * WIDTH) for index, arg in enumerate(args)}
    arrays["found"] = np.empty(count * WIDTH)
    kernel.run(kernel.arguments.given(arrays), count, 0, 1.0, Threads(threads))
    return arrays["found"][: len(args[0])]


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_function_agrees_with_numpy_everywhere(name):
    rng, count = np.random.default_rng(0), len(OPERATIONS[name].partials)
    usual = rng.standard_normal((count, 3000)) * 10 ** rng.uniform(-3, 2, (count, 3000))
    args = np.hstack([usual, np.array(list(itertools.product(SPECIAL, repeat=count))).T])
    with np.errstate(all="ignore"):
        expected = OPERATIONS[name].compute(np, *args)
    # A power inherits the rounding of its logarithm, times its size.
    assert_allclose(compiled(name, args), expected, rtol=3e-13 if name == "^" else 1e-14, atol=1e-307)


def test_threads_give_the_same_numbers():
    x = np.linspace(-50, 50, 100_001)
    assert np.array_equal(compiled("sin", [x], threads=3), compiled("sin", [x]))
