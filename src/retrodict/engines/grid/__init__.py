"""The adaptive grid, and the fixed grid that bayesim published."""
