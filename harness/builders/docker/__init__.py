"""Build cells as Docker images."""
