"""These tests run inside cells, under `harness run`. This file puts `ranks.py` on their path."""
