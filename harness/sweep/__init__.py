"""Questions that take many cells to answer: what works together, and which pin broke it."""
