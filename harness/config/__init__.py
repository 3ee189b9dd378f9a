"""Compose files and harness.toml in, frozen records out."""
