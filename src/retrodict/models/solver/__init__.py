"""Classical solvers for well-posed equations, many draws at a time."""
