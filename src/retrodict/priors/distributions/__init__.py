"""Distributions, which serve as priors and as noise alike."""
