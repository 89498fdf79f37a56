"""The default B-PINN: a wide network that is Bayesian in its output layer."""
