"""Where runs are made: in this process, in supervised workers, or on a cluster."""
