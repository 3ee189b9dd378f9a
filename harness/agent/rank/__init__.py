"""What runs in each rank or xdist worker: its keeper, the pytest plugin, and a script's hooks."""
