"""Plumbing that knows nothing of cells, jobs or tests."""
