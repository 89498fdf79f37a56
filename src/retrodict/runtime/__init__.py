"""What every fit runs in: its context, checkpoints, stored data, devices and compilation."""
