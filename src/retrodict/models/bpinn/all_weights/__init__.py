"""The B-PINN in which every weight is an unknown."""
