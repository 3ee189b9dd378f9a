"""Cells as containers. BuildKit builds them through the CLI, and the SDK runs them."""
