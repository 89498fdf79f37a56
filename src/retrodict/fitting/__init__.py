"""From a problem to a result: choose an engine, run it, check it, and sum it up."""
