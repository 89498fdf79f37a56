"""Unstructured meshes: reading and checking them, finding points in them, and refining them."""
