"""The normal prior of the output weights, and so of the state."""

from functools import cached_property

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.network import DenseLayer, Network


class StatePrior:
    """States and experiments are independent and alike but for their size. So are a dense layer's weights."""

    def __init__(self, network: Network, lengths: Floats, tuned_cells: Floats, sds: Floats) -> None:
        self._network, self._inverse_variances = network, sds**-2.0
        if isinstance(network.layer, DenseLayer):
            self._precision = sparse.eye_array(network.layer.num_units, format="coo")
        else:
            self._precision = network.layer.precision(lengths, tuned_cells)

    def gradient(self, weights: Floats) -> Floats:
        """Of minus its log density."""
        tables = weights.reshape(-1, self._network.layer.num_units, len(self._inverse_variances)).swapaxes(0, 1)
        products = (self._precision @ tables.reshape(len(tables), -1)).reshape(tables.shape)
        return (products * self._inverse_variances).swapaxes(0, 1).reshape(weights.shape)

    def bands(self, num_draws: int) -> Floats:
        """Its precision, once for each draw."""
        network, (places, entries) = self._network, self._lower
        bands = np.zeros((num_draws, network.size, network.band_width))
        by_experiment = bands.reshape(num_draws * network.num_experiments, -1)
        for state, inverse_variance in enumerate(self._inverse_variances):
            by_experiment[0, state * network.band_width :][places] = inverse_variance * entries
        by_experiment[1:] = by_experiment[0]
        return bands

    @cached_property
    def _lower(self) -> tuple[np.ndarray, Floats]:
        """The first state's entries in the lower triangle, after their places in the flattened band."""
        lower = self._precision.row >= self._precision.col
        rows, columns = (index[lower].astype(np.intp) for index in (self._precision.row, self._precision.col))
        places = len(self._inverse_variances) * (columns * self._network.band_width + rows - columns)
        return places, self._precision.data[lower]
