"""Carry out a plan: fetch tests, prepare cells, and launch jobs until each test has a result."""
