"""Run multi-rank test suites across a matrix of pinned stacks."""
