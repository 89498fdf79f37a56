"""Numerical methods that know nothing of problems, models or engines."""
