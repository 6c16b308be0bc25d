"""How good a model is, and whether it meets its constraints, from counts or released sums."""
