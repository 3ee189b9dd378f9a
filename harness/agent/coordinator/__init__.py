"""The coordinator. It holds the barrier and the timeouts of all ranks, and does no I/O."""
