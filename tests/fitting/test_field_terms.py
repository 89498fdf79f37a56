import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict.fitting.fields import terms_needed
from retrodict.fitting.run import Options, set_up


@pytest.mark.parametrize("seed", range(10))
def test_the_terms_asked_for_are_near_to_what_the_spectrum_calls_for(seed):
    """Of a Matérn field of smoothness 1.5, the variance beyond n terms falls as the cube of n."""
    data = rd.Data({"x": [0.0, 1.0], "y": [0.0, 0.0]}, observe="y ~ normal(f, 10)")
    field = {"f": "field(x, sd=1, length=0.3, smoothness=1.5, terms=64)"}
    problem = rd.Problem(parameters=field, define={"middle": "f(0.5)"}, data=data)
    setup = set_up(problem)
    draws = 0.02 * np.random.default_rng(seed).standard_normal((500, setup.prior.dimension))
    basis = setup.prior.unknowns["f"].basis
    variances = (basis.amplitudes(1.0, 0.3, np) * basis.sines([np.array([0.5])], [0], np)[0]) ** 2
    omitted = variances[len(basis) // 2 :].sum() / 7
    enough = len(basis) * (omitted / (0.025 * 0.02**2 * variances.sum())) ** (1 / 3)
    asked = terms_needed(setup, ready(problem), draws, Options(seed=seed).context())["f"]
    assert enough / 3 < asked < 3 * enough  # From 128 draws, the log of that extrapolation has an sd of a third.
