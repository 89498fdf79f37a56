"""Ordinary differential equations: initial-value and boundary-value problems."""
