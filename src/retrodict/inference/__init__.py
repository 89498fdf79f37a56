"""The contracts between models and engines."""
