"""Which table of conditions a simulator is given."""
