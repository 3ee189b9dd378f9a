"""The node agent. It owns one node's processes, pipes and clean-up, and obeys the coordinator."""
