"""Earlier runs: their database, their durations, and what has changed since."""
