"""From a model's outputs to the density of the readings."""
