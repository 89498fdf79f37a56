"""Stored runs, and the repeats that show whether they and their failures still hold."""
