"""Metropolis within Gibbs: for groups that share a few unknowns, and for a network that can redraw its weights."""
