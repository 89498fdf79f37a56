"""The default B-PINN: B-spline collocation, seen as a wide network that is Bayesian in its output layer."""
