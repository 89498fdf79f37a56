"""Learning a model's outputs from its runs. The emulator engine and table models both stand on it."""
