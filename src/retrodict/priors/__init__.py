"""Distributions, and the prior over all unknowns."""
