"""What every numerical method for equations builds on: the equations in solvable form, and batches of solves."""
