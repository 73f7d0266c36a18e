"""Makes sure that each flag acts, or is refused before the weights load."""
