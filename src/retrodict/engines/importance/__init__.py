"""Adaptive importance sampling, with tempering and Markov moves where it fails."""
