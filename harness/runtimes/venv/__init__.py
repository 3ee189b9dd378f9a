"""Cells as virtualenvs."""
