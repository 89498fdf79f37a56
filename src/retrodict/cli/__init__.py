"""The `retrodict` command. Only this layer prints."""
