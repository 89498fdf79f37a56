"""The kinds of model. Each is imported only when a problem needs it."""
