"""Each row of docs/benchmarks.md, measured beside its baseline."""
