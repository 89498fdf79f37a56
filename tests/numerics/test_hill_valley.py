"""The hill-valley test on two unit normals, between which the dip is gap^2 / 8 - log 2 nats."""

import numpy as np

from retrodict.numerics.modes import VALLEY_DEPTH, valley_between


def test_modes_are_separate_once_the_valley_is_deep_enough():
    critical = (8 * (VALLEY_DEPTH + np.log(2))) ** 0.5
    for gap, expected in ((0.95 * critical, False), (1.05 * critical, True)):

        def log_density(z, gap=gap):
            return np.logaddexp(-(z[:, 0] ** 2) / 2, -((z[:, 0] - gap) ** 2) / 2)

        assert valley_between(log_density, np.zeros(1), np.array([gap]), 0.0, (0.25, 0.5)).tolist() == [expected]
