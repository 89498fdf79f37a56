"""Ways to explore a posterior. An engine asks what a target can do, never what its model is."""
