import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import retrodict as rd
from retrodict.runtime.context import Context
from retrodict.runtime.threads import one_blas_thread
from retrodict.studies.parallel import each


def level(model):
    data = rd.Data({"x": [1.0, 2.0], "y": [1.0, 2.0]}, observe="y ~ normal(model, 0.5)")
    return rd.Problem(parameters={"a": "normal(0, 1)"}, model=model, data=data)


def settings():
    return [each["num_threads"] for each in threadpool_info()], list(warnings.filters), os.getcwd(), sys.stdout


def test_threads_that_end_in_the_order_they_began_leave_nothing_changed():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def work(index):
        assert not index or first_in.wait(60)
        with one_blas_thread(), warnings.catch_warnings(action="ignore"):
            (second_in if index else first_in).set()
            assert (first_out if index else second_in).wait(60)
        first_out.set()

    with one_blas_thread():  # Loads every library whose threads are counted.
        pass
    with threadpool_limits(2), ThreadPoolExecutor(2) as threads:
        before = settings()
        each(work, range(2), Context(executor=threads), "")
        assert settings() == before


def test_a_lambda_is_calibrated_by_any_executor():
    problem, options = level(lambda x, a: a * x), {"fits": 20, "ess": 100, "engine": "grid"}
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        ranks = [rd.calibrate(problem, executor=executor, **options).ranks["a"] for executor in (threads, processes)]
        np.testing.assert_array_equal(*ranks)
        lock = threading.Lock()
        with pytest.raises(rd.ProblemError, match="cannot be sent"):
            rd.calibrate(level(lambda x, a: lock and a * x), executor=processes, **options)
