"""A model given as runs made elsewhere."""
