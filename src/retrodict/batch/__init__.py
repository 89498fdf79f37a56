"""A separate fit for each well, spectrum or sample."""
