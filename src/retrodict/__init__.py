"""Bayesian inverse problems."""
