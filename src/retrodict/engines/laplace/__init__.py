"""Gauss-Newton, the Laplace approximation of low rank, and Hamiltonian Monte Carlo whitened by it."""
