"""Build cells as virtualenvs."""
