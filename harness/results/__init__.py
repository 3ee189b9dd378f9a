"""The stored results of a run, the folder that holds them, and the exit status that they give."""
