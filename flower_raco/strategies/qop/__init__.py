"""Quadratic objective perturbation (QOP), which fits a linear model from one noisy release.

`lifted` is the default variant. It uses `scales` to choose the clipping bounds, `least_squares` to
fit the model, `evaluation` to measure it, and `counts` to read noisy histograms.

`published` is the paper's mechanism, and `published_noise` calibrates its noise. Both variants use
`settings` and `solvers`. docs/qop.md describes them.
"""
