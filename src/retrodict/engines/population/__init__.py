"""Populations of Markov chains, for posteriors that no mixture fits well enough for importance weights."""
