"""The run cache, and the repeats that show whether its runs and failures still hold."""
