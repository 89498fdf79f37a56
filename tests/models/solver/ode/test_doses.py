"""NONMEM tables, against sums of closed forms."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import retrodict as rd

K = 0.2


def problem(rows, lines=("d(A, t) = -k*A", "A(0) = 0"), more=None, **doses):
    table = pd.read_csv(io.StringIO(rows.replace(" ", "\n")), na_values=".") if isinstance(rows, str) else rows
    model = {
        "domain": {"t": [0, 60]},
        "states": ["A"],
        "equations": list(lines),
        "doses": {"file": table, "into": "A", **doses},
    }
    model |= {"experiments": "ID"} if "ID" in table else {}
    parameters = {"k": {"prior": "uniform(0.01, 1)", "start": K}, **(more or {})}
    return rd.Problem(parameters=parameters, model=model, data=rd.Data(table, observe="DV ~ normal(A, 1)"))


def predicted(*arguments, **doses):
    found = rd.evaluate(problem(*arguments, **doses))
    assert not found.findings
    return found.columns["predicted"]


def bolus(since, k=K):
    return np.where(since >= 0, np.exp(-k * np.maximum(since, 0)), 0)


def infused(since, length, k=K):
    """At a rate of 1."""
    return -np.expm1(-k * np.clip(since, 0, length)) / k * np.exp(-k * np.maximum(since - length, 0))


def test_rows_of_one_time_act_in_order_and_dose_rows_are_no_readings():
    rows = "t,AMT,DV,MDV 0,0,0,0 0,10,0,1 0,0,0,0 5,0,0,0 5,10,0,1 5,0,0,0 5,7,0,1 5,0,0,0 6,0,0,1"
    assert_allclose(predicted(rows), [0, 10, *(10 * np.exp(-1) + np.array([0, 10, 17]))], rtol=1e-6)


def test_a_filter_on_the_doses_keeps_the_order():
    rows = "t,AMT,EVID,DV 0,10,1,. 5,.,0,1 5,10,1,."
    assert_allclose(predicted(rows, where="EVID == 1"), [10 * np.exp(-1)], rtol=1e-6)


def test_a_reading_precedes_a_repeat_of_its_own_time():
    found = predicted("t,AMT,ADDL,II,DV 0,10,2,0.1,. 0.2,.,.,.,1 0.3,.,.,.,1")
    assert_allclose(found, [10 * bolus(np.array(x)).sum() for x in ([0.2, 0.1], [0.3, 0.2, 0.1])], rtol=1e-6)


def test_a_reset_ends_what_was_to_come():
    rows = "t,AMT,RATE,ADDL,II,EVID,DV 0,100,10,5,12,1,. 4,.,.,.,.,3,. 13,.,.,.,.,0,1 20,5,.,.,.,4,. 25,.,.,.,.,0,1"
    assert_allclose(predicted(rows), [0, 5 * np.exp(-1)], atol=1e-6)


def test_steady_states_reset_or_add_up():
    rows = "t,AMT,II,SS,DV 0,99,.,.,. 2,10,24,1,. 3,.,.,.,1 14,20,24,2,. 15,.,.,.,1"
    factor = 1 / -np.expm1(-24 * K)
    assert_allclose(
        predicted(rows), factor * np.array([10 * np.exp(-K), 10 * np.exp(-13 * K) + 20 * np.exp(-K)]), rtol=1e-5
    )
    assert_allclose(predicted("t,AMT,RATE,SS,DV 2,0,3,1,. 4,.,.,.,1"), [3 / K * np.exp(-2 * K)], rtol=1e-5)


def test_a_steady_state_of_saturable_elimination_repeats_itself():
    lines = ["d(A, t) = -10*k*A/(5 + A)", "A(0) = 0"]
    before, after = predicted("t,AMT,II,SS,DV 0,10,8,1,. 0,.,.,.,1 8,.,.,.,1", lines)
    assert before - after == pytest.approx(10, rel=1e-5)
    assert 5 * np.log(before / after) + 10 == pytest.approx(2 * 8, rel=1e-5)
    with pytest.raises(rd.ProblemError, match="never comes to rest"):
        predicted("t,AMT,II,SS,DV 0,20,8,1,. 1,.,.,.,1", lines)


@pytest.mark.parametrize("seed", range(6))
def test_random_regimens_are_sums_of_their_doses_with_their_gradient(seed):
    rng, rows, given = np.random.default_rng(seed), [], []
    for subject in range(3):
        for time in np.sort(rng.uniform(0, 30, 3)):
            is_steady = not any(row[0] == subject for row in rows) and rng.random() < 0.6
            amount, rate, more, interval = (
                rng.uniform(1, 9),
                rng.choice([0, 0.4, 3]),
                rng.integers(3),
                rng.uniform(3, 9),
            )
            rows.append((subject, time, amount, rate, more, interval, int(is_steady), np.nan))
            given += [(subject, time, time + n * interval, amount, rate) for n in range(-400 * is_steady, more + 1)]
        first = min(row[1] for row in rows if row[0] == subject)
        rows += [(subject, time, *[np.nan] * 5, 0.0) for time in rng.uniform(first, 60, 5)]
    table = pd.DataFrame(rows, columns=["ID", "t", "AMT", "RATE", "ADDL", "II", "SS", "DV"]).sort_values(["ID", "t"])
    seen = table[table["DV"] == 0]

    def exact(k, late, share):
        total = 0.0
        for subject, _, time, amount, rate in given:
            since = seen["t"].to_numpy() - time - late
            level = rate * infused(since, share * amount / rate, k) if rate else share * amount * bolus(since, k)
            total = total + (seen["ID"].to_numpy() == subject) * level
        return -0.5 * np.sum(total**2 + np.log(2 * np.pi))

    stated = problem(
        table, more={"late": "uniform(0, 12)", "share": "uniform(0, 1)"}, lag="late", bioavailability="share"
    )
    point = {"k": K, "late": rng.uniform(0, 12), "share": 0.8}
    total, slopes = rd.log_likelihood(stated).value_and_gradient(point)
    assert total == pytest.approx(exact(**point), rel=2e-4)
    for name, x in point.items():
        ahead, behind = (exact(**point | {name: x + step}) for step in (1e-6, -1e-6))
        assert slopes[name] == pytest.approx((ahead - behind) / 2e-6, rel=3e-3)


def test_a_stored_fit_keeps_its_doses(tmp_path):
    times = np.array([1.0, 3, 8])
    table = pd.DataFrame({"ID": 1, "t": [0, *times], "AMT": [100, 0, 0, 0], "DV": [0, *100 * bolus(times)]})
    rd.fit(problem(table), out=tmp_path, report=False)
    stored = rd.load(tmp_path)
    assert stored.predict(t=5, ID=1)["curve_mean"][0] == pytest.approx(100 * np.exp(-1), rel=0.005)
    with pytest.raises(rd.ProblemError, match="neither the data nor the doses"):
        stored.predict(t=5, ID=2)


@pytest.mark.parametrize(
    ("columns", "cells", "rate", "length"),
    [("RATE", "20", 20, 2.5), ("DUR", "5", 10, 5), ("TINF", "5", 10, 5), ("RATE,DUR", "-2,5", 10, 5)],
)
def test_bioavailability_keeps_whichever_of_rate_and_duration_is_stated(columns, cells, rate, length):
    found = predicted(f"t,DV,AMT,{columns} 0,.,100,{cells} 2,1 7,1", bioavailability=0.5)
    assert_allclose(found, rate * infused(np.array([2, 7]), length), rtol=1e-5)


def test_rows_that_are_commented_out_are_neither_doses_nor_readings():
    assert_allclose(predicted("C,t,AMT,DV .,0,10,. C,2,10,. .,5,.,1 C,6,.,1"), [10 * np.exp(-1)], rtol=1e-5)


def test_a_reading_at_rest_may_share_the_table():
    assert_allclose(predicted("t,AMT,DV 0,10,. inf,.,1", ["d(A, t) = 1 - k*A", "A(0) = 0"]), [1 / K], rtol=1e-5)


def test_a_column_that_differs_at_a_dose_is_refused():
    with pytest.raises(rd.ProblemError, match="'FED', which varies within ID = 1"):
        predicted("ID,t,AMT,FED,DV 1,0,10,1,. 1,5,.,0,1", bioavailability="1 - FED/2")


def test_a_state_may_take_two_kinds_of_dose():
    found = predicted("t,AMT,CMT,DV 0,10,1,. 0,10,2,. 5,.,.,1", into=["A", "A"], bioavailability=[1, 0.5])
    assert_allclose(found, [15 * np.exp(-1)], rtol=1e-5)


def test_a_subject_that_the_doses_do_not_list_is_refused():
    doses = pd.DataFrame({"ID": ["S1"], "t": 0, "AMT": 10})
    with pytest.raises(rd.ProblemError, match=r"ID = 1 has readings.* lists S1.* AMT of 0"):
        rd.evaluate(problem("ID,t,DV 1,5,1", file=doses))


def test_a_placebo_is_listed_with_no_amount():
    doses = pd.DataFrame({"ID": [1, 2], "t": 0, "AMT": [10, 0]})
    assert_allclose(predicted("ID,t,DV 1,5,1 2,5,1", file=doses), [10 * np.exp(-1), 0], rtol=1e-5)


@pytest.mark.parametrize("where", [None, "AMT == 0"])
def test_a_simulated_table_keeps_its_doses_and_troughs(where):
    stated = problem("t,AMT,DV 0,100,0 5,0,0 5,100,0 10,0,0")
    made = rd.simulate(stated.replace(data=replace(stated.data[0], where=where)), {"k": K})
    exact, found = 100 * np.array([np.exp(-1), np.exp(-1) + np.exp(-2)]), rd.evaluate(made.problem)
    assert_allclose(found.columns["predicted"], exact, rtol=1e-5)
    assert_allclose(found.columns["measured"], exact, atol=4)


def test_an_update_brings_its_own_doses(tmp_path):
    table = pd.DataFrame({"ID": [1, 1, 2, 2, 1], "t": [0, 5, 0, 5, 10], "AMT": [100, 0, 900, 0, 0]})
    table["DV"] = [0, 100 * np.exp(-1), 0, 900 * np.exp(-1), 100 * np.exp(-2)]
    rd.fit(problem(table[:2]).replace(define={"late": "A(9)"}), out=tmp_path, report=False)
    updated = rd.load(tmp_path).update(table[2:4]).update(table[4:].drop(columns="AMT"))
    assert updated.info["num_readings"] == 3 and updated["k"].mean() == pytest.approx(K, abs=1e-4)
    assert updated["k"].std() == pytest.approx(1 / np.linalg.norm(table["t"] * table["DV"]), rel=0.1)
    with pytest.raises(rd.ProblemError, match="a dose that the fit holds"):
        updated.update(table.iloc[[0, 3]])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("t,AMT,RATE,DV 0,5,-2,. 1,.,.,1", "negative RATE"),
        ("t,AMT,ADDL,DV 0,5,2,. 1,.,.,1", "no II"),
        ("t,AMT,CMT,DV 0,5,1,. 0,5,2,. 1,.,.,1", "CMT"),
        ("t,AMT,EVID,DV 0,5,0,. 1,.,0,1", "no dose"),
        ("t,AMT,EVID,DV 0,5,1,. 9,.,0,1 0,5,4,. 1,.,0,1", "clock again"),
        ("ID,t,AMT,DV 1,0,5,. 1,9,.,1 2,0,5,. 2,1,.,1 1,0,7,. 1,1,.,1", "clock again"),
        ("t,AMT,RATE,DUR,DV 0,10,5,4,. 1,.,.,.,1", "disagree"),
        ("t,AMT,DV -1,5,. 1,.,1", "before the domain"),
    ],
)
def test_a_faulty_row_is_named(rows, message):
    with pytest.raises(rd.ProblemError, match=f"(?i)row.*{message}"):
        predicted(rows)
