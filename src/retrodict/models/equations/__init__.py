"""Models stated as differential equations, solved on a mesh or by a Bayesian physics-informed network."""
