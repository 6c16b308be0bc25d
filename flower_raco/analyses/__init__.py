"""What the rounds are used for: evaluating a model, training one, and comparing several."""
