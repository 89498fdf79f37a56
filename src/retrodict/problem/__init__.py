"""What the user states, and the tables that it names."""
