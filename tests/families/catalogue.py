"""Every family, by name."""

import families
import network_families
import numpy as np

FAMILIES = families.FAMILIES | network_families.FAMILIES


def draw_case(family, seed):
    return FAMILIES[family](np.random.default_rng([seed, *family.encode()]))
