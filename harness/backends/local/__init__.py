"""Run jobs on this machine, sharing out its cores, memory and GPUs."""
