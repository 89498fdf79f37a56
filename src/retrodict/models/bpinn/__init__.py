"""Bayesian physics-informed neural networks."""
