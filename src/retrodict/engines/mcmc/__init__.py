"""What the engines with Markov chains share: their diagnostics, and Metropolis steps."""
