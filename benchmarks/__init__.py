"""Each row of docs/reference/benchmarks.md, measured beside its baseline."""
