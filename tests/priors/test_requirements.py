"""`require` over groups, whose share of the prior is known by symmetry."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.fitting.run import set_up


def crossed(*data):
    parameters = {"a": {"prior": "normal(0, 1)", "per": "site"}, "b": {"prior": "normal(0, 1)", "per": "day"}}
    return rd.Problem(parameters=parameters, require=["a > b"], data=list(data))


@pytest.mark.parametrize(("days", "share"), [([1, 2, 1, 2], 1 / 6), ([1, 1, 2, 2], 1 / 4)])
def test_it_holds_for_each_pair_of_groups_that_the_data_have(days, share):
    data = rd.Data({"site": ["n", "n", "s", "s"], "day": days, "y": np.zeros(4)}, observe="y ~ normal(a + b, 1)")
    prior = set_up(crossed(data)).prior
    assert prior.log_allowed_mass == pytest.approx(np.log(share), abs=4 * prior.log_allowed_mass_error)


def test_groups_that_never_meet_are_refused():
    sites = rd.Data({"site": [1, 2], "y": [0, 0]}, observe="y ~ normal(a, 1)")
    days = rd.Data({"day": [1, 2], "w": [0, 0]}, observe="w ~ normal(b, 1)")
    with pytest.raises(rd.ProblemError, match="compares groups of day"):
        set_up(crossed(sites, days))
