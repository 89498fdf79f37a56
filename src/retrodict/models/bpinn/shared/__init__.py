"""The front end that both kinds of B-PINN use."""
