"""Many groups that share nothing but their noise, sampled side by side."""
