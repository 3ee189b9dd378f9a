"""Read, count and write JUnit XML."""
