"""What functions and outside programs share: arguments, worker processes, the run store and failures."""
