"""Finite elements with adjoints, as a backend of the solver."""
