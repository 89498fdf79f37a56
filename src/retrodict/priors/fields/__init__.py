"""Unknown functions with Gaussian process priors."""
