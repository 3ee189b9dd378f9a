"""Share the machine's cores, memory and GPUs among jobs."""
