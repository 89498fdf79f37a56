"""Groups that are independent given a few shared unknowns, sampled side by side."""
