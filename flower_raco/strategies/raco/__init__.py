"""RaCO-DP: descent in the parameters and ascent in the constraints' multipliers."""
