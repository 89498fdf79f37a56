"""Checks of a posterior against its data and its priors. Each finding names its remedy."""
